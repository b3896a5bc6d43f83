"""JUnit XML, in which a regression is a failure and trouble with the host is an error."""

from collections import Counter
from xml.etree import ElementTree

from gaudi_models.files import printable
from gaudi_models.suite.outcome import Status
from gaudi_models.triage.report.run import RED, Run

_ELEMENTS = {
    **dict.fromkeys(RED, "failure"),
    **dict.fromkeys((Status.ERROR, Status.INCONCLUSIVE), "error"),
    **dict.fromkeys((Status.NOT_RUN, Status.UNAVAILABLE, Status.KNOWN), "skipped"),
}


def junit_xml(run: Run) -> str:
    counts = Counter(_ELEMENTS.get(result.status) for result in run.results)
    totals = {
        "tests": len(run.results),
        "failures": counts["failure"],
        "errors": counts["error"],
        "skipped": counts["skipped"],
    }
    facts = {"name": printable(run.title), "timestamp": run.started, "time": f"{run.seconds:.2f}"}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", facts | {name: str(count) for name, count in totals.items()})
    for result in run.results:
        case = ElementTree.SubElement(suite, "testcase", classname=result.gate, name=printable(result.id))
        case.set("time", f"{result.seconds:.2f}")
        if element := _ELEMENTS.get(result.status):
            problem = ElementTree.SubElement(case, element, type=result.status.value, message=printable(result.summary))
            lines = (result.details, result.location.summary if result.location else "", result.rerun, result.triage)
            problem.text = printable("\n".join(filter(None, lines)))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
