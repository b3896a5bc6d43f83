"""Lists of conditions, each with what to say if it does not hold."""

Rule = tuple[bool, str]


def first_broken(*rules: Rule) -> str | None:
    for holds, message in rules:  # a loop, since torch 2.7 cannot compile next() with a default
        if not holds:
            return message
    return None
