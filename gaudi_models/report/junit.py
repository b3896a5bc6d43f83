"""JUnit XML, in which a regression is a failure and trouble with the host is an error."""

from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from gaudi_models.base.files import printable
from gaudi_models.report.folder import MARK
from gaudi_models.report.judged import closing_lines
from gaudi_models.suite.results import RED, TROUBLED, Result, Run, Status

_ELEMENTS = {
    **dict.fromkeys(RED, "failure"),
    **dict.fromkeys(TROUBLED, "error"),
    **dict.fromkeys((Status.NOT_RUN, Status.UNAVAILABLE, Status.KNOWN), "skipped"),
}


def junit_xml(run: Run) -> str:
    root = ElementTree.Element("testsuites")
    ElementTree.SubElement(
        root, "testsuite", name=printable(run.title), timestamp=run.started, time=f"{run.seconds:.2f}"
    )
    return closed_xml(root, run, run.results)


def closed_xml(root: ElementTree.Element, run: Run, results: Sequence[Result]) -> str:
    """Adds `results` to the suite in `root`, then an error if the run as a whole cannot pass, then what it judged."""
    suite = root[0]
    whole = [Result("the whole run", "run", "ERROR", " ".join(run.problems))] if run.problems else []
    counts = Counter(_ELEMENTS.get(result.status) for result in (*results, *whole))
    totals = {
        "tests": counts.total(),
        "failures": counts["failure"],
        "errors": counts["error"],
        "skipped": counts["skipped"],
    }
    for name, count in totals.items():
        suite.set(name, str(int(suite.get(name, 0)) + count))
    for result in (*results, *whole):
        case = ElementTree.SubElement(suite, "testcase", classname=result.gate, name=printable(result.id))
        case.set("time", f"{result.seconds:.2f}")
        if element := _ELEMENTS.get(result.status):
            problem = ElementTree.SubElement(case, element, type=result.status.value, message=printable(result.summary))
            lines = (result.details, result.location.summary if result.location else "", result.rerun, result.triage)
            problem.text = printable("\n".join(filter(None, lines)))
    ElementTree.SubElement(suite, "system-out").text = printable("\n".join(closing_lines(run)))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{MARK}\n{ElementTree.tostring(root, encoding="unicode")}\n'
