"""Made-up runs, for the report's tests."""

from dataclasses import replace

from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.matrix import cells
from gaudi_models.suite.evidence import NUMBERS, SPEED, Accuracy, BadRow, Evidence, MarkedText, Score, ShownRow, Speed
from gaudi_models.suite.results import Outcome, Result, Run, Status
from gaudi_models.suite.samples.specs import TINY

CASES = cells(list(TINY.values())[:5], (1, 2))
TIMED = Case(TINY["llama"], fast_path="graphs")
MARKUP = '<script>document.title="run"</script><img src=x>*[a](b)`|\x1b[31m'


def result(case, status=Status.PASS, gate="outputs", summary="fine", **evidence):
    return Result.of(case.id, gate, Outcome(status, summary, evidence=Evidence("a device", **evidence)), case)


def passed(case):
    return result(case, accuracy=Accuracy("KL", 1e-3, 0.4))


def wrong(case, padded=False, step=0):
    texts = MarkedText("The ", "sea", " is calm"), MarkedText("The ", MARKUP, " is")
    shown = ShownRow("row 1", MARKUP, *texts, [1e-3, 0.5, 1e30, 0.0], 0.01)
    figures = {"accuracy": Accuracy("KL", 0.2, 50), "bad_rows": [BadRow(0, 0, step)], "shown_rows": [shown]}
    found = result(case, Status.REGRESSION, summary=MARKUP, symptoms=[NUMBERS], only_padded_rows=padded, **figures)
    return replace(found, details=MARKUP, triage=f"gaudi-models triage {case.id}")


def timed(decode, status=Status.PASS, case=TIMED, rounds=(1.0,), **more):
    seconds = {
        phase: [[base * slow * jitter for jitter in (0.98, 1, 1.02)] for slow in rounds]
        for phase, base in (("first_token", 0.1), ("decode", decode), ("probe", 0.05))
    }
    fingerprint = case.spec.checkpoint().fingerprint()
    speed = Speed("a_device", {"torch": "2"}, fingerprint, 3, seconds, {"decode": 0.01}, **more)
    return result(case, status, "throughput", speed=speed, symptoms=[SPEED] * (status is Status.REGRESSION))


def scored(right, case=TIMED):
    return result(case, gate="lm-eval", scores=[Score("piqa", "acc", 200, right, 130)])


def run_of(results, day=1, device="cpu", **software):
    return Run(f"2026-01-{day:02}T01:00:00.000+00:00", 60, device, "gaudi-models", {"torch": "2.0"} | software, results)
