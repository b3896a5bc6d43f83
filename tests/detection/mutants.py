"""Runs mutants of our model code against the cases of plain pytest, and lists those that survive.

A mutant meets the cases that run its line. Its ranks import a mutated copy of the package, and the suite does not.
The work folder keeps each result. So a run that is stopped goes on where it was, and several runs share the work.
"""

import argparse
import ast
import contextlib
import importlib
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import filelock
import torch
from tqdm import tqdm

from gaudi_models.inputs import DATA_VARIABLE
from gaudi_models.report.inputs import digest_of_files
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.selection import Selection
from gaudi_models.suite.results import Status
from gaudi_models.suite.session import temporary_suite
from tests.detection import forked, lines
from tests.detection.mutations import RUNTIME, sample
from tests.helpers import ROOT

CAUGHT, STOPPED, SURVIVED, UNREACHED = "caught", "stopped the run", "survived", "not reached"
_VERDICTS = {Status.REGRESSION: CAUGHT, Status.ERROR: STOPPED}
_SLOW_TO_IMPORT = ("torch._dynamo", "torch._inductor.compile_fx", "transformers.models.auto.modeling_auto")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seconds", type=float, default=10, help="what a mutant's cases may take when healthy")
    parser.add_argument("--only", nargs="+", metavar="MUTANT", help="these of the sample, as it lists them")
    parser.add_argument("--cases", default="", metavar="PATTERN", help="only the cases whose ids have this")
    parser.add_argument("--work", type=Path, default=ROOT / "reports" / "mutants")
    args = parser.parse_args()
    mutants = {each.id: each for each in sample(args.seed, args.count) if not args.only or each.id in args.only}
    selection = Selection()
    every = [*selection.output_cases(), *selection.eval_cases(), *selection.training_cases()]
    cases = {case.id: case for case in [*every, *selection.segmentation_cases()] if re.search(args.cases, case.id)}
    work = args.work / digest_of_files([ROOT / RUNTIME], (".py",))
    with _suite_and_copy() as (suite, copy):
        covered = _shared(work / "lines", cases, lambda case, known: known or _coverage(suite, case))
        covered = {name: (set(found["lines"]), found["seconds"]) for name, found in covered.items() if found["lines"]}

        def judge(mutant, known):
            chosen = {cases[name]: covered[name][1] for name in _cases_for(mutant, covered, cases, args.seconds)}
            return _try(suite, mutant, chosen, copy, known or {"verdict": UNREACHED, "passed": []})

        results = _shared(work / "mutants", mutants, judge)
    for name, result in sorted(results.items()):
        if result["verdict"] in (SURVIVED, UNREACHED):
            print(f"{name}: {result['verdict']}, {len(result['passed'])} cases", *mutants[name].diff(), sep="\n    ")
    counts = Counter(result["verdict"] for result in results.values())
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))


@contextlib.contextmanager
def _suite_and_copy():
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    for name in _SLOW_TO_IMPORT:
        importlib.import_module(name)
    settings = {"baselines": ROOT / "baselines", "eval_data": os.environ.get(DATA_VARIABLE)}
    with (
        tempfile.TemporaryDirectory() as copy,
        forked.ranks_from(copy),
        temporary_suite(Platform(), **settings) as suite,
    ):
        shutil.copytree(ROOT / "gaudi_models", Path(copy, "gaudi_models"))
        os.environ[lines.FOLDER_VARIABLE] = tempfile.mkdtemp(dir=copy)
        yield suite, Path(copy)


def _shared(folder, items, advance):
    """Advances each item's stored result. What another run is working on is left until the end."""
    folder.mkdir(parents=True, exist_ok=True)
    results = {}
    for timeout in (0, -1):
        for name in tqdm([name for name in items if name not in results], folder.name.capitalize(), mininterval=5):
            path = folder / name.replace("/", ".")
            with contextlib.suppress(filelock.Timeout), filelock.FileLock(f"{path}.lock", timeout):
                results[name] = advance(items[name], json.loads(path.read_text()) if path.exists() else None)
                path.write_text(json.dumps(results[name]))
    return results


def _judge(suite, case):
    return suite.check_scores(case) if case.eval_rows else suite.check(case)


def _coverage(suite, case):
    """A case that does not pass can catch nothing, and has no lines."""
    start = time.monotonic()
    outcome = _judge(suite.with_fault(f"{lines.__name__}:noted"), case)
    found = lines.collected()
    if outcome.status is not Status.PASS:
        print(f"{case.id} is left out: {outcome.summary}", file=sys.stderr)
    return {"lines": found if outcome.status is Status.PASS else [], "seconds": time.monotonic() - start}


def _cases_for(mutant, covered, cases, seconds):
    """Yields at least three cases, if there are so many. Those with rare words go first, while there is time."""
    file, tree = mutant.file.removeprefix(f"{RUNTIME}/"), ast.parse((ROOT / mutant.file).read_text())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    in_the_file = [name for name, (found, _) in covered.items() if file in found]
    if around := [node for node in functions if node.body[0].lineno <= mutant.line <= node.end_lineno]:
        left = [name for name in in_the_file if f"{file}:{mutant.line}" in covered[name][0]]
        # A line that runs only in a compiled region is not seen to run.
        if not left and "compil" in ast.unparse(around[0]):
            left = [name for name in in_the_file if cases[name].fast_path]
    else:
        left = in_the_file or list(covered)  # A constant or a default may matter to any case that enters its file.
    words = {name: [cases[name].spec.name, *cases[name].words.values()] for name in left}
    rarity = {word: count**-0.5 for word, count in Counter(itertools.chain(*words.values())).items()}
    for count in range(len(left)):
        if seconds <= 0 and count >= 3:
            return
        best = max(left, key=lambda name: sum(map(rarity.get, words[name])) / (covered[name][1] + 1) ** 0.5)
        rarity |= {word: rarity[word] / 4 for word in words[best]}
        left.remove(best)
        seconds -= covered[best][1]
        yield best


def _try(suite, mutant, seconds, copy, result):
    """`seconds` gives each chosen case's time when healthy."""
    left = [case for case in seconds if case.id not in result["passed"]]
    if not left or result["verdict"] in _VERDICTS.values():
        return result
    suite.close()
    with _mutated(copy, mutant):
        for case in sorted(left, key=lambda case: (case.world_size, case.hpu_mode, case.emulated_card, seconds[case])):
            # A changed graph is compiled anew.
            suite.workers = replace(suite.workers, deadline=20 + 5 * seconds[case] + 120 * bool(case.fast_path))
            if (outcome := _judge(suite, case)).status in _VERDICTS:
                return result | {"verdict": _VERDICTS[outcome.status], "by": f"{case.id}: {outcome.summary}"}
            result = {"verdict": SURVIVED, "passed": [*result["passed"], case.id]}
    return result


@contextlib.contextmanager
def _mutated(copy, mutant):
    """Python trusts compiled code whose source has the same size and second, so that is removed."""
    path = copy / mutant.file
    try:
        path.write_text(mutant.source())
        shutil.rmtree(path.with_name("__pycache__"), ignore_errors=True)
        yield
    finally:
        shutil.copy(ROOT / mutant.file, path)
        shutil.rmtree(path.with_name("__pycache__"), ignore_errors=True)


if __name__ == "__main__":
    main()
