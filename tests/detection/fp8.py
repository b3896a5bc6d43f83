"""The FP8 verdict on the tiny tier: its false alarms on new weights, and what the numbers alone can see."""

from collections import Counter
from dataclasses import replace

from tqdm import tqdm

from gaudi_models.suite.cases.case import AXES, Case
from gaudi_models.suite.evidence import NUMBERS
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import TINY, ModelSpec
from gaudi_models.suite.samples.tiny import build_tiny
from tests.quant import faults

SEEDS = 10
_METHODS = [method for method in AXES["fp8"] if method]


def score_fp8(suite):
    """Whether no healthy run failed."""
    outcomes = []
    for family, seed in tqdm([(family, seed) for family in TINY for seed in range(1, SEEDS + 1)], "Healthy FP8"):
        (folder := suite.settings.scratch / f"fp8-{family}-{seed}").mkdir()
        build_tiny(family, folder, seed=seed)
        case = Case(ModelSpec(family, "custom", str(folder), str(seed)), "eager", fp8=_METHODS[seed % len(_METHODS)])
        flash = replace(
            case, attention="flash_causal", reuse_cache=False, bucketing="external", flash_fp8=seed % 2 == 0
        )
        outcomes += [(each, suite.check_outputs(each)) for each in (case, flash)]
    alarms = [f"{case.id}: {outcome.summary}" for case, outcome in outcomes if outcome.status is not Status.PASS]
    highest = max(outcome.evidence.accuracy.load for _, outcome in outcomes if outcome.status is Status.PASS)
    print(f"\nFP8: {len(alarms)} false alarms in {len(outcomes)} healthy runs; the closest was at {highest:.0%}")
    print(*alarms, sep="\n")
    for family, spec in TINY.items():
        seen = _seen_in_the_numbers(suite, Case(spec, "eager", fp8="maxabs_hw"))
        print(f"{family}: the numbers alone see {seen[True]} of {seen.total()} halved activations", flush=True)
    return not alarms


def _seen_in_the_numbers(suite, case):
    """Each activation in turn is rounded with twice the scale that it is then read with."""
    scales = suite.references.requests(suite.scenario(case))[1]
    points = [name for name in scales if not name.endswith(".weight")]
    outcomes = {
        point: suite.with_fault(faults.at("twice_when_rounding", point)).check_outputs(case) for point in points
    }
    for point, outcome in outcomes.items():
        if NUMBERS not in outcome.evidence.symptoms:
            print(f"  missed: {point}, {outcome.summary}")
    return Counter(NUMBERS in outcome.evidence.symptoms for outcome in outcomes.values())
