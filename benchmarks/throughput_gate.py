"""Tries the throughput gate itself on this machine: healthy runs must never be red, and a slowed one must be.

Run from the repository's root as `python -m benchmarks.throughput_gate`.
"""

import argparse
import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

from gaudi_models.devices.choosing import DEVICES, resolve_device
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.selection import Selection
from gaudi_models.suite.results import Status
from gaudi_models.suite.session import Suite, SuiteSettings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=DEVICES, default="auto")
    parser.add_argument("--runs", type=int, default=10)
    args = parser.parse_args()
    platform = Platform(resolve_device(args.device))
    case = Selection(platform=platform).throughput_cases()[0]
    print(case.id)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copytree("baselines/outputs", folder / "outputs")

        def run(label: str, fault: str | None = None, record: bool = False) -> Status:
            """In new rank processes each time, as a nightly would be."""
            with contextlib.closing(Suite(SuiteSettings(platform, folder, folder, update_thresholds=record))) as suite:
                outcome = suite.with_fault(fault).check_throughput(case)
            print(f"{label:<10} {outcome.status.value:<13} {outcome.summary}", flush=True)
            return outcome.status

        if run("recording", record=True) is not Status.PASS:
            return 2
        healthy = [run(f"healthy {number + 1}") for number in range(args.runs)]
        slowed = run("slowed", "tests.faults:decode_a_third_slower")
    return int(Status.REGRESSION in healthy or slowed is not Status.REGRESSION)


if __name__ == "__main__":
    sys.exit(main())
