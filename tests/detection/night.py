"""Counts the known faults that the cases of one finished night would catch, such as one that had a budget."""

import argparse
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

from gaudi_models.inputs import DATA_VARIABLE
from gaudi_models.report.run_file import read_run
from gaudi_models.suite.cases.case import parse_case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import NAMED
from gaudi_models.suite.session import temporary_suite
from tests.detection.catalogue import FAULTS
from tests.helpers import ROOT

_TRIES = 8


def passed_cases(run):
    for result in run.results:
        if result.status is Status.PASS and result.gate in ("outputs", "lm-eval"):
            case_id, _, rows = result.id.partition("-rows")
            yield replace(parse_case(case_id, NAMED.values()), eval_rows=int(rows or 0)), result.seconds


def likeliest(fault, cases):
    """A fault's trigger names cases of plain `pytest`. Those that lack only its family or its last word come next."""
    loose = re.sub(r"^\w+-", "", fault.trigger).removesuffix("$")
    patterns = fault.trigger, fault.trigger.removesuffix("$"), loose
    ranked = []
    for case, seconds in cases:
        ids = case.id, replace(case, hpu_mode="", emulated_card="").id
        if matches := [rank for rank, pattern in enumerate(patterns) if any(re.search(pattern, each) for each in ids)]:
            ranked.append(((matches[0], seconds), case))
    return [case for _, case in sorted(ranked, key=lambda each: each[0])[:_TRIES]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the night's accuracy report")
    parser.add_argument("--only", nargs="+", metavar="FAULT")
    args = parser.parse_args()
    run = read_run(args.run)
    cases, faults, caught = list(passed_cases(run)), [each for each in FAULTS if each.id in (args.only or [each.id])], 0
    settings = {"baselines": ROOT / "baselines", "eval_data": os.environ.get(DATA_VARIABLE)}
    with temporary_suite(Platform(run.device), **settings) as suite:
        for fault in faults:
            tried = likeliest(fault, cases)
            red = next((case for case in tried if fault.caught_by(fault.judge(suite, case))), None)
            caught += bool(red)
            print(f"{fault.id:<5} {red.id if red else f'MISSED by {len(tried)} cases'}", flush=True)
    print(f"{caught} of {len(faults)} faults, by {len(cases)} cases")
    return int(caught < len(faults))


if __name__ == "__main__":
    sys.exit(main())
