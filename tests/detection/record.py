"""Prints the detection record: each check against each known fault, and against healthy runs."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from tqdm import tqdm

from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs import DATA_VARIABLE
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.selection import EVAL_ROWS
from gaudi_models.suite.cases.workloads import SEARCHES
from gaudi_models.suite.gates.outputs.gate import output_case
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import SMALL
from gaudi_models.suite.session import Suite, SuiteSettings
from tests.detection import healthy
from tests.detection.catalogue import FAULTS, PLACES
from tests.detection.fp8 import score_fp8
from tests.detection.sensitivity import score_sensitivity
from tests.detection.usual_checks import CHECKS, lm_eval_alarm, run_once, search_once
from tests.helpers import ROOT

PARTS = ("faults", "healthy", "sensitivity", "fp8")
_LOCATED_SHARE = 0.9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, help="default: all")
    parser.add_argument("--eval-rows", type=int, default=EVAL_ROWS, help="for the lm-eval column; 0 leaves it out")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these faults, or the healthy runs of these families")
    parser.add_argument(
        "--seeds", nargs=2, type=int, default=(2000, 3000), metavar=("FIRST", "END"), help="of the draws"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gaudi-models-run-") as scratch:
        data = os.environ.get(DATA_VARIABLE)
        settings = SuiteSettings(Platform(), Path(scratch), baselines=ROOT / "baselines", eval_data=data)
        with contextlib.closing(Suite(settings)) as suite:
            parts = {
                "faults": score_faults,
                "healthy": partial(score_healthy, seeds=range(*args.seeds)),
                "sensitivity": lambda suite, *_: score_sensitivity(
                    suite, _passages(suite.settings.eval_data), args.seeds[0]
                ),
                "fp8": lambda suite, *_: score_fp8(suite),
            }
            passed = [parts[part](suite, args.eval_rows, args.only) for part in PARTS if args.part in (None, part)]
    return 0 if all(passed) else 1


def score_faults(suite, eval_rows, only):
    faults = [fault for fault in FAULTS if not only or fault.id in only]
    places = [fault for fault in faults if fault.id in PLACES]
    _row("Fault", "", *CHECKS, "Triage names", "First ordinary case to go red")
    totals = Counter()
    for fault in faults:
        caught, red = _checks_that_see(suite, fault)
        place = red and fault.locate(suite, *red)
        if eval_rows and not fault.of_quantization:  # the stored scores are of unquantised weights
            caught["lm-eval"] = lm_eval_alarm(suite, _on_real_weights(fault), eval_rows, fault.plant)
        totals.update(check for check, seen in caught.items() if seen)
        right = place == PLACES.get(fault.id)
        totals["located"] += bool(place and right)
        named = ("layer {}, {}, {}".format(*place) if place else "no layer") + ("" if right else " (wrong)")
        marks = ({True: "yes", False: "no"}.get(caught.get(each), "") for each in CHECKS)
        _row(fault.id, fault.what, *marks, named, f"`{red[0].id}`" if red else "")
    counts = (totals[check] if eval_rows or check != "lm-eval" else "" for check in CHECKS)
    _row("", f"caught, of {len(faults)}", *counts, f"{totals['located']} of {len(places)} inside a layer", "")
    return totals["suite"] == len(faults) and totals["located"] >= _LOCATED_SHARE * len(places)


def _checks_that_see(suite, fault):
    """A check has seen a fault if it passes a case without it, and fails that case with it.

    Also returns the first case that the suite failed, with its outcome.
    """
    caught, red = dict.fromkeys(CHECKS[:-1], False), None
    for case in fault.cases():
        if case.eval_rows:  # nothing is generated, so the other checks have nothing to read
            before, after = (suite.with_fault(plant).check_scores(case) for plant in (None, fault.plant))
        elif case.workload in SEARCHES:
            before, after = (suite.with_fault(plant).check_outputs(case) for plant in (None, fault.plant))
            clean, faulty = (search_once(_output_case(suite, case, plant)) for plant in (None, fault.plant))
            for check in CHECKS[1:-1]:
                caught[check] |= faulty.alarms(clean.tokens_per_second)[check] and not clean.alarms(None)[check]
        else:
            clean, faulty = (run_once(_output_case(suite, case, plant)) for plant in (None, fault.plant))
            before, after, speed = clean.outcome, faulty.outcome, clean.tokens_per_second
            for check in CHECKS[1:-1]:
                caught[check] |= faulty.alarms(speed)[check] and not clean.alarms(speed)[check]
        if before.status is Status.PASS and fault.caught_by(after):
            caught["suite"], red = True, red or (case, after)
    return caught, red


def _output_case(suite, case, plant):
    return output_case(suite.scenario(case), suite.references, suite.with_fault(plant).workers)


def _on_real_weights(fault):
    """Scores on random weights mean nothing. fp32 is quicker, and hides only a fault of rounding."""
    case, dtype = fault.cases()[0], "bfloat16" if fault.of_rounding else "float32"
    kept = replace(case, spec=SMALL[case.spec.family], dtype=dtype, eval_rows=0)
    return replace(kept, fast_path="", softmax="", hpu_mode="", emulated_card="")


def score_healthy(suite, eval_rows, only, seeds):
    passages, draws = _passages(suite.settings.eval_data), map(healthy.Draw.of, seeds)
    draws = sorted(
        (each for each in draws if not only or each.spec.family in only), key=lambda each: each.variant.world_size
    )
    alarms, judged, shares, speeds = Counter(), Counter(), defaultdict(list), {}
    for draw in tqdm(draws, "Healthy runs"):
        with tempfile.TemporaryDirectory(dir=suite.settings.scratch) as folder:
            run = run_once(draw.output_case(suite, passages, Path(folder)))
        # The first run of a shape stores the throughput that later ones are held to.
        found = run.alarms(speeds.get(shape := (draw.spec, draw.variant, draw.rounding)))
        speeds.setdefault(shape, run.tokens_per_second)
        judged.update(check for check, alarm in found.items() if alarm is not None)
        alarms.update(check for check, alarm in found.items() if alarm)
        if found["suite"]:
            tqdm.write(f"false alarm: {draw}: {run.outcome.summary}")
        if accuracy := run.outcome.evidence.accuracy:
            shares[draw.rounding].append(accuracy.load)
    for variant in (healthy.VARIANTS[index] for index in (0, 2, 6, 8) if eval_rows):
        judged["lm-eval"] += 1
        alarms["lm-eval"] += lm_eval_alarm(suite, variant.case(SMALL["llama"]), eval_rows)
    _row("Rounding", "Runs", "Median share of the limit", "Largest")
    for rounding, found in shares.items():
        _row(healthy.ROUNDINGS[rounding], len(found), f"{median(found):.0%}", f"{max(found):.0%}")
    print()
    _row("", *CHECKS)
    _row("false alarms", *(f"{alarms[check]} of {judged[check]}" for check in CHECKS))
    return not alarms["suite"]


def _passages(data_folder):
    from gaudi_models.inputs.tasks import load_tasks

    [task], _ = load_tasks(["lambada_openai"], data_folder)
    return [row["text"] for row in task.eval_docs]


def _row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except GaudiModelsError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
