"""Lists of conditions, each with what to say if it does not hold."""

Rule = tuple[bool, str]


def first_broken(*rules: Rule) -> str | None:
    return next((message for holds, message in rules if not holds), None)
