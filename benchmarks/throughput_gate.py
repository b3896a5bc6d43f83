"""Tries the throughput gate itself on this machine: healthy runs must never be red, and slowed ones must be.

Run from the repository's root as `python -m benchmarks.throughput_gate`.
"""

import argparse
import contextlib
import functools
import itertools
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

from gaudi_models.devices.choosing import DEVICES, resolve_device
from gaudi_models.runtime.generation.generator import Generator
from gaudi_models.runtime.segmentation.model import Segmenter
from gaudi_models.suite.cases.case import parse_case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.timing import TimingPlan, duration
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import NAMED
from gaudi_models.suite.session import Suite, SuiteSettings

_ADDED_TIME = 0.07
_USUAL_CASE = "llama-tiny-flash-reuse-bucket_internal-tp1-bf16-batch1_in16_out32"


@functools.cache
def slowed() -> contextlib.AbstractContextManager[None]:
    """The first token, the decode and each call of CLIPSeg are busy for 7% longer.

    It is planted once for the life of a rank. Patching a class for each job would cost time of its own.
    """

    def stretch(started: float) -> None:
        end = started + (time.perf_counter() - started) * (1 + _ADDED_TIME)
        while time.perf_counter() < end:
            pass

    def generate(self: Generator, request: Any, hook: Any = None, **more: Any) -> Any:
        started, steps = time.perf_counter(), itertools.count(1)

        def after_a_step(logits: Any, chosen: Any) -> Any:
            nonlocal started
            if next(steps) in (1, request.max_new_tokens):  # A pause after every step would also slow the next one.
                stretch(started)
                started = time.perf_counter()
            return hook(logits, chosen) if hook else chosen

        return usual_generate(self, request, after_a_step, **more)

    def logits(*arguments: Any) -> Any:
        started, found = time.perf_counter(), usual_logits(*arguments)
        stretch(started)
        return found

    usual_generate, usual_logits = Generator.generate, Segmenter.logits
    patch.object(Generator, "generate", generate).start()
    patch.object(Segmenter, "logits", logits).start()
    return contextlib.nullcontext()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=DEVICES, default="auto")
    parser.add_argument("--case", default=_USUAL_CASE)
    parser.add_argument("--runs", type=int, default=20, help="of each kind")
    parser.add_argument("--stored", action="store_true", help="record thresholds, in place of timing in pairs")
    parser.add_argument("--timing-limit", type=duration, default=TimingPlan.timing_limit)
    args = parser.parse_args()
    plan = TimingPlan(against="" if args.stored else sys.executable, timing_limit=args.timing_limit)
    platform = Platform(resolve_device(args.device), timing=plan)
    case = platform.named(parse_case(args.case, NAMED.values()))[0]

    with tempfile.TemporaryDirectory() as scratch:

        def run(label: str, fault: str | None = None, record: bool = False) -> Status:
            """In new rank processes each time, as a nightly would be."""
            settings = SuiteSettings(
                platform,
                Path(scratch),
                baselines=Path(scratch),
                with_shipped=True,
                update_thresholds=record,
                fault=fault,
            )
            started = time.monotonic()
            with contextlib.closing(Suite(settings)) as suite:
                outcome = suite.check_throughput(case)
            print(
                f"{label:<10} {time.monotonic() - started:4.0f} s  {outcome.status.value:<13} {outcome.summary}",
                flush=True,
            )
            return outcome.status

        if args.stored and run("recording", record=True) is not Status.PASS:
            return 2
        pairs = [(run("healthy"), run("slowed", "benchmarks.throughput_gate:slowed")) for _ in range(args.runs)]
    healthy, slow = map(Counter, zip(*pairs, strict=True))
    for label, found in (("healthy", healthy), ("slowed", slow)):
        print(f"{label}: {', '.join(f'{count} {status.value}' for status, count in found.items())}")
    is_quiet = not healthy[Status.REGRESSION] and healthy[Status.PASS] >= 0.9 * args.runs
    return int(not is_quiet or slow[Status.REGRESSION] < 0.9 * args.runs)


if __name__ == "__main__":
    sys.exit(main())
