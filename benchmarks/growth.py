"""Time and memory at the usual size of a job and at ten times that, each in a process of its own."""

import multiprocessing
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

from gaudi_models.suite.samples.specs import SMALL, TINY


def generating(batch_size, prompt_tokens, new_tokens, attention="flash_causal"):
    from gaudi_models.base.options import RunOptions
    from gaudi_models.base.request import Request
    from gaudi_models.engines.native.engine import NativeEngine

    generator = NativeEngine(SMALL["llama"].checkpoint(), RunOptions(dtype="bfloat16", attention=attention)).generator
    generator.generate(Request([[1, 2]], 2))
    return lambda: generator.generate(Request([list(range(prompt_tokens))] * batch_size, new_tokens))


def _cases(count):
    from gaudi_models.suite.cases.matrix import cells, vary

    every = vary(
        cells(TINY.values(), (1, 2, 4, 8)),
        fast_path=["", "graphs", "compile"],
        workload=["mixed", "long", "chat", "beams"],
    )
    return [every[index * 7919 % len(every)] for index in range(count)]


def covering(count):
    from gaudi_models.suite.cases.matrix import cover

    cases = _cases(count)
    return lambda: cover(cases)


def reporting(count):
    """One case in three fails, and there is an earlier run."""
    from gaudi_models.report.writing import write_report
    from gaudi_models.suite.evidence import NUMBERS, Evidence
    from gaudi_models.suite.results import Outcome, Result, Run, Status

    right, wrong = Outcome(Status.PASS, "right"), Outcome(Status.REGRESSION, "wrong", "", Evidence("", [NUMBERS]))
    results = [
        Result.of(case.id, "outputs", wrong if case.attention == "eager" else right, case) for case in _cases(count)
    ]
    run = Run("2026-01-02T00:00:00+00:00", 1, "cpu", "gaudi-models", {}, results)

    def report():
        with tempfile.TemporaryDirectory() as folder:
            write_report(Path(folder), run, replace(run, started="2026-01-01T00:00:00+00:00"))

    return report


JOBS = {
    "a prompt of 256 tokens": lambda times: generating(1, 256 * times, 1),
    "the same with eager attention": lambda times: generating(1, 256 * times, 1, "eager"),
    "a batch of 3, 58 tokens in and 40 out": lambda times: generating(3 * times, 58, 40),
    "40 new tokens": lambda times: generating(1, 58, 40 * times),
    "a cover of 1,000 cases": lambda times: covering(1000 * times),
    "a report of 1,000 cases": lambda times: reporting(1000 * times),
}


def measure(name, times):
    """Seconds, and the megabytes by which the process grew at its peak."""
    job = JOBS[name](times)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    job()
    return time.perf_counter() - started, (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6


def main():
    print("| Job | Usual | Ten times that |\n|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in JOBS:
            figures = (pool.apply(measure, (name, times)) for times in (1, 10))
            print(f"| {name} |", *(f"{seconds:.2f} s, {grown:.0f} MB |" for seconds, grown in figures), flush=True)


if __name__ == "__main__":
    main()
