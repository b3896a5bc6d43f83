"""Judge an engine on one model or a file of them, or judge a recording, against a reference computed on the spot."""

import argparse
import contextlib
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gaudi_models.base.files import printable
from gaudi_models.cli.check_recorded import check_recorded, record_traffic
from gaudi_models.cli.parsing import add_device, add_eval_data, add_flag, add_gaudi_flags, at_least, read_platform
from gaudi_models.engines.flags import ENGINE_FLAGS, read_engine
from gaudi_models.errors import GaudiModelsError, OptionError, first_line
from gaudi_models.report.folder import PAGE
from gaudi_models.report.judged import closing_lines
from gaudi_models.report.results import Declarations, case_result, repeated_words, unopened_result
from gaudi_models.report.writing import finish_report, new_run, opened_report, save_progress
from gaudi_models.suite.cases.case import WORLD_SIZES
from gaudi_models.suite.cases.chosen import SPEC_FLAGS, asked_spec, carded_model
from gaudi_models.suite.cases.listed import ListedModel, cause_of
from gaudi_models.suite.cases.models_file import read_models
from gaudi_models.suite.cases.platform import Platform, refuse_quant_config
from gaudi_models.suite.cases.workloads import WORKLOADS
from gaudi_models.suite.results import Result, Run

if TYPE_CHECKING:
    from gaudi_models.suite.session import Suite


_CHECKS = {
    "outputs": "check_outputs",
    "lm-eval": "check_scores",
    "throughput": "check_throughput",
    "cost": "check_cost",
    "training": "check_training",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    add_flag(which, "--model", "--model_name_or_path", metavar="M", help="a hub name or a folder")
    add_flag(which, "--models", metavar="FILE", help="a YAML file that lists models, with their engines and gates")
    add_flag(parser, "--recorded", metavar="FILE", help="judge this recording of the model, and run no engine")
    add_flag(parser, "--record", metavar="FILE", help="keep a server's traffic there, for --recorded to judge")
    for flag, settings in (SPEC_FLAGS | ENGINE_FLAGS).items():
        add_flag(parser, flag, **settings)
    add_device(parser)
    add_gaudi_flags(parser, default_mode="both, in turns")
    add_flag(parser, "--world_size", type=int, choices=WORLD_SIZES, help="ranks of the sharded case (default: 2)")
    add_flag(parser, "--case_timeout", type=at_least(1), metavar="SECONDS", help="how long a rank may stay silent")
    add_flag(parser, "--baselines", metavar="DIR", help="the folder that declares known failures (default: baselines)")
    add_eval_data(parser)
    add_flag(parser, "--report_dir", metavar="DIR", help="write a report there, as pytest does")


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    if args.models is None and not (model := args.model or carded_model(args)):
        raise OptionError("one of the arguments --model --models is required")
    args.model = None if args.models is not None else model
    if args.recorded is not None:
        return check_recorded(args)
    if args.record is not None:
        if args.models:
            raise OptionError("--record keeps the traffic of one server, so it needs --model")
        [listed] = _models(args, None, read_platform(args, read_engine(args)))
        return record_traffic(args, listed)
    reports = Path(args.report_dir) if args.report_dir else None
    with opened_report(reports) if reports else contextlib.nullcontext() as folder:
        started, listing = time.time(), None if args.models is None else Path(args.models).expanduser()
        platform = read_platform(args, read_engine(args))
        refuse_quant_config("check")
        known = Declarations.read(Path(args.baselines or "baselines"), bool(args.baselines), reports)
        models, so_far = _models(args, listing, platform), new_run(platform, Path.cwd(), listing)
        try:
            for so_far in _judge(args, models, known, so_far):  # noqa: B020
                if folder:
                    save_progress(folder, so_far)
        except (Exception, KeyboardInterrupt) as error:
            so_far = replace(so_far, troubles=[first_line(error)])
            if _conclude(so_far, started, folder) == 1:  # a regression outranks what came after it
                return 1
            raise
        return _conclude(replace(so_far, interrupted=False), started, folder)


def _models(args: argparse.Namespace, listing: Path | None, platform: Platform) -> list[ListedModel]:
    if listing:
        if args.world_size:
            raise OptionError(f"--world-size is for one --model; with --models, write `ranks` in {listing}")
        return read_models(listing, args, platform)
    asked = asked_spec(args.model, args)
    platform.require_run_flags(asked.run_flags)
    gates = ("outputs", "lm-eval") if args.tasks or asked.card else ("outputs",)
    model = ListedModel(asked, platform, gates, sharded=args.world_size)
    return [model] if model.cases else []  # With one model, what stops it is the command's own error.


def _judge(args: argparse.Namespace, models: list[ListedModel], known: Declarations, run: Run) -> Iterator[Run]:
    """Yields the run as it grows."""
    from gaudi_models.suite.session import Suite, SuiteSettings

    def count(model: ListedModel) -> int:
        return 1 if model.trouble else sum(map(len, model.cases.values()))

    asked = {case.workload for model in models if not model.trouble for case in model.cases.get("outputs", ())}
    yield (run := replace(run, unreached=sum(map(count, models))))
    with tempfile.TemporaryDirectory(prefix="gaudi-models-run-") as scratch:
        for model in models:
            settings = SuiteSettings(
                model.platform,
                Path(scratch),
                baselines=Path(args.baselines or "baselines") if args.models or args.tasks else None,
                eval_data=args.eval_data,
                deadline=args.case_timeout,
                reports=known.reports,
                workloads=[name for name in WORKLOADS if name in (*asked, "mixed")],
            )
            with contextlib.closing(Suite(settings)) as suite:
                try:
                    _open(model, suite)
                except Exception as error:  # A library may raise anything of one folder.
                    if not args.models:
                        raise
                    result = unopened_result(model, cause_of(error))
                    yield (run := replace(run, results=[*run.results, result], unreached=run.unreached - count(model)))
                    print(f"{result.status.value}: {result.summary}", flush=True)
                else:
                    for result in _results(args, model, suite, known):
                        yield (run := replace(run, results=[*run.results, result], unreached=run.unreached - 1))
            if model is not models[-1]:
                print()


def _open(model: ListedModel, suite: "Suite") -> None:
    """Raises for whatever would stop every case, so that it is said once."""
    from gaudi_models.suite.gates.outputs.prompts import prompt_requests

    if model.trouble:
        raise GaudiModelsError(model.trouble)
    spec, engine = model.spec, model.platform.engine
    checkpoint, cases = suite.references.checkpoint(spec), [case for each in model.cases.values() for case in each]
    if all(reasons := [suite.capabilities(suite.scenario(case)).cannot for case in cases]):
        plainest = reasons[cases.index(cases[0].plain())] if cases[0].plain() in cases else reasons[0]
        raise OptionError(f"{engine.name} can serve none of the cases: {plainest}")
    if spec.prompts:
        prompt_requests(spec.prompts, checkpoint)
    where = f"of {engine.name} on {engine.server.base_url if engine.server else model.platform.device}"
    name = spec.label if model.place else spec.source
    print(f"{name} ({spec.family}): {len(cases)} cases {where}, against transformers in fp32", flush=True)
    served = (case for case, reason in zip(cases, reasons, strict=True) if not reason)
    first = next((case for case in served if case in model.cases.get("outputs", ())), None)
    if first and not engine.client:  # A server's rows are its own, so no reference can be made ahead.
        suite.references.requests(suite.scenario(first))


def _results(args: argparse.Namespace, model: ListedModel, suite: "Suite", known: Declarations) -> Iterator[Result]:
    """Each row is printed as it runs, so the table is the progress too."""
    rows = [(gate, case) for gate, cases in model.cases.items() for case in cases]
    names = [Result(case.id.removeprefix(f"{case.spec.name}-"), gate, "PASS", "").name for gate, case in rows]
    width = max(map(len, names))
    print(f"\n{'':5}  {'case':<{width}}  {'verdict':<13}  figure")
    for number, (name, (gate, case)) in enumerate(zip(names, rows, strict=True), 1):
        print(start := f"{f'{number}/{len(rows)}':>5}  {name:<{width}}  ", end="", flush=True)
        words = repeated_words(gate, args.baselines, args.eval_data)
        yield (result := case_result(case, gate, getattr(suite, _CHECKS[gate])(case), model.platform, known, words))
        again = f"\r{start}" if sys.stdout.isatty() else ""  # A progress bar may have wiped the line.
        print(f"{again}{result.status.value:<13}  {result.summary}", flush=True)


def _conclude(run: Run, started: float, folder: Path | None) -> int:
    run = replace(run, seconds=round(time.time() - started, 1))
    run = finish_report(folder, run) if folder else run
    for result in run.results:
        if result.triage:
            print(f"\n{result.id}: {result.summary}\n{result.details}\nFind the cause: {result.triage}")
    if folder and not run.troubles:
        print(f"\nReport: {folder / PAGE}")
    if counts := Counter(result.status.value for result in run.results):
        print(f"\n{', '.join(f'{count} {status}' for status, count in counts.items())} in {run.seconds:.0f} s")
    if run.results or run.unreached:
        print(printable("\n".join(closing_lines(run))))
    return run.exit_status
