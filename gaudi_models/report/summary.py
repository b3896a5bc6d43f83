"""The Markdown summary for a CI page. It stays short, however much has failed."""

from collections import Counter
from collections.abc import Iterator

from gaudi_models.report import figures
from gaudi_models.report.changes import Changes
from gaudi_models.report.groups import group_failures
from gaudi_models.report.judged import closing_lines
from gaudi_models.report.markup import code_block, table, text
from gaudi_models.suite.evidence import Speed
from gaudi_models.suite.results import Result, Run

_SHOWN = 20


def summary_markdown(run: Run, earlier: Run | None, changes: Changes) -> str:
    lines = [f"## {text(run.title)}: {run.verdict}"]
    lines += table(list(changes.by_name), [list(map(len, changes.by_name.values()))])
    if earlier:
        lines.append(
            f"Against the run of {text(earlier.started)}. "
            + ("Changed:" if changes.versions else "No version changed.")
        )
        lines += ["", *_some([text(each) for each in changes.versions])]
    else:
        lines.append("There is no earlier run, so every failure that is not declared counts as new.")
    for name in ("new", "known"):
        if failures := changes.by_name[name]:
            lines += ["", f"### {name.capitalize()} failures", *_groups(failures, run)]
    if changes.fixed:
        lines += ["", "### Fixed", "", *_some([text(each.name) for each in changes.fixed])]
    for name in ("infrastructure", "not run"):
        if reasons := Counter(each.summary for each in changes.by_name[name]):
            lines += [
                "",
                f"### {name.capitalize()}",
                "",
                *_some([f"{n}: {text(why)}" for why, n in reasons.most_common()]),
            ]
    body = "\n".join([*lines, *_speeds(run), *_scores(run)]).rstrip()
    return "\n".join([body, "", *judged_section("What was judged", run)]) + "\n"


def judged_section(title: str, run: Run) -> list[str]:
    lines = [f"### {title}"]
    for line in map(text, closing_lines(run)):
        lines += [line] if line.startswith("- ") else ["", line]
    return lines


def _groups(failures: list[Result], run: Run) -> Iterator[str]:
    groups = group_failures(failures, run.results)
    for group in groups[:_SHOWN]:
        first = group.example
        yield from (
            "",
            f"**{text(group.label)}**: {text(group.symptom)} in {len(group.failures)}, such as {text(first.name)}",
            "",
        )
        yield f"- {text(first.summary)}"
        yield from [f"- {text(first.location.summary)}"] if first.location else []
        yield from ["", *code_block(first.triage)] if first.triage else []
    if len(groups) > _SHOWN:
        yield from ("", f"The page has {len(groups) - _SHOWN} more groups.")


def _speeds(run: Run) -> list[str]:
    rows = [
        (each.id, figures.first_token_ms(speed).text(), figures.tokens_per_second(speed).text(), _verdict(each, speed))
        for each in run.results
        if (speed := each.evidence.speed)
    ]
    return (
        ["", "### Throughput", *table(("Case", "First token, ms", "Decode, tokens/s", "Verdict"), rows)] if rows else []
    )


def _verdict(result: Result, speed: Speed) -> str:
    notes = {"stale baseline": speed.stale, "imported threshold": speed.imported, "proposed": speed.proposed}
    return ", ".join([result.status.value, *filter(notes.get, notes)])


def _scores(run: Run) -> list[str]:
    rows = [
        (
            each.id,
            f"{score.task} {score.metric}",
            figures.percent(score).text(),
            f"{figures.reference_percent(score):.1f}",
        )
        for each in run.results
        for score in each.evidence.scores
    ]
    return ["", "### lm-eval", *table(("Case", "Task", "Score (95% interval)", "Reference"), rows)] if rows else []


def _some(items: list[str]) -> list[str]:
    more = [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return [f"- {item}" for item in items[:_SHOWN] + more]
