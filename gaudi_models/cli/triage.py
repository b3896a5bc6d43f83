"""Shrink a failure to the smallest set-up that still fails, and name the operation at fault."""

import argparse
import tempfile
import time
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gaudi_models.base.files import printable
from gaudi_models.cli.parsing import (
    add_baselines,
    add_device,
    add_eval_data,
    add_flag,
    add_gaudi_flags,
    add_switch,
    at_least,
)
from gaudi_models.cli.triage_start import FromCase, FromFlags
from gaudi_models.engines.flags import ENGINE_FLAGS, engine_words, read_engine
from gaudi_models.engines.measures import EVAL_TASKS
from gaudi_models.engines.protocol import ServerFailure
from gaudi_models.engines.workers.faults import FAULT_FLAG, checked_fault
from gaudi_models.errors import GaudiModelsError, OptionError
from gaudi_models.suite.cases.chosen import SPEC_FLAGS
from gaudi_models.suite.cases.platform import PLATFORM_FLAGS
from gaudi_models.suite.evidence import COUNTS, MEMORY, PROMPT, SPEED
from gaudi_models.suite.results import Outcome, Status, exit_status

if TYPE_CHECKING:
    from gaudi_models.suite.session import Suite

GIT_BISECT_SKIP = 125
_GATES = ("outputs", "lm-eval", "throughput")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] CASE_ID\n       %(prog)s [options] -- GENERATE_FLAGS"
    parser.add_argument("case", nargs="?", metavar="CASE_ID", help="as pytest or `check` printed it")
    add_switch(parser, "--replay", "only judge it: no shrinking and no locating")
    add_switch(parser, "--bisect", f"for `git bisect run`: as --replay, and {GIT_BISECT_SKIP} if it could not run")
    add_flag(parser, "--gate", choices=_GATES, help="default: by the id; outputs for generate's flags")
    add_flag(parser, "--rows", type=at_least(1), metavar="N", help="for lm-eval, the questions of each task")
    add_flag(parser, "--requests", metavar="JSON", help="token ids in place of the prompt flags, as triage prints them")
    add_flag(parser, "--model", metavar="M", help="the checkpoint of a custom case")
    for flag, settings in (SPEC_FLAGS | ENGINE_FLAGS | PLATFORM_FLAGS).items():
        add_flag(parser, flag, **settings)
    add_device(parser)
    add_gaudi_flags(parser, default_mode="the case's")
    add_baselines(parser)
    add_eval_data(parser)
    add_flag(parser, "--case_timeout", type=at_least(1), metavar="SECONDS", help="how long a rank may stay silent")
    add_flag(parser, "--plant", **FAULT_FLAG)


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Triage's own words, and generate's."""
    end = words.index("--") if "--" in words else len(words)
    return list(words[:end]), list(words[end + 1 :])


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    args.generate_flags = split(words)[1]
    if bool(args.case) == bool(args.generate_flags):
        raise OptionError("triage needs either a case id, or -- and the flags of generate")
    started, engine, fault = time.perf_counter(), read_engine(args), checked_fault(args.plant)
    start = FromCase(args, engine) if args.case else FromFlags(args, engine)
    if args.rows and start.gate != "lm-eval":
        raise OptionError("--rows needs --gate lm-eval")

    from gaudi_models.suite.session import temporary_suite

    stored = Path(args.baselines) if Path(args.baselines).is_dir() or args.baselines != "baselines" else None
    settings = {"eval_data": args.eval_data, "deadline": args.case_timeout, "workloads": start.workloads}
    settings |= {"baselines": stored, "with_shipped": args.baselines == "baselines", "fault": fault}
    with temporary_suite(start.platform, **settings) as suite:
        outcome = start.judge(suite)
        _print(f"{outcome.status.value}: {outcome.summary}", outcome.details)
        if outcome.status is Status.REGRESSION and not (args.replay or args.bisect):
            _find_the_cause(args, suite, start, outcome)
            print(f"Took {time.perf_counter() - started:.0f} s")
    return exit_status([outcome.status])


def _find_the_cause(args: argparse.Namespace, suite: "Suite", start: FromCase | FromFlags, outcome: Outcome) -> None:
    from gaudi_models.triage.command import replay_command, with_fp8_files
    from gaudi_models.triage.locate.locator import in_the_layers, locate
    from gaudi_models.triage.shrink import shrink
    from gaudi_models.triage.ticket.writing import write_ticket

    symptom = outcome.evidence.symptoms[0]
    if not start.generates:
        print("\nOnly generation is shrunk and traced; the findings above name the place, and --bisect the commit.")
        return
    if symptom == PROMPT and not start.platform.engine.client:
        print("\nThe prompt is wrong before the model runs, so no flag matters: look at the chat template's use.")
        return
    if start.gate == "throughput" and symptom in (SPEED, MEMORY, COUNTS):
        print("\nA limit on speed holds for this case alone, so nothing can be shrunk; --bisect finds the commit.")
        return
    if symptom == COUNTS and start.platform.engine.client:
        print("\nA server compiles each graph once, so nothing can be shrunk; the findings name the waves.")
        return
    print("\nShrinking", flush=True)
    if start.platform.engine.client and start.gate != "lm-eval":
        _shrink_traffic(suite, start, outcome)
        return
    shrunk = shrink(
        start.scenario(suite),
        outcome,
        lambda each: suite.judge(each, shows_texts=False),
        lambda line: _print(f"  {line}"),
    )
    _print(f"\nThe smallest set-up that fails, after {shrunk.runs} runs: {shrunk.outcome.summary}")
    _print(f"Cause:  {shrunk.sentence}")
    _print(f"Where:  {locate(suite, shrunk.roomy, shrunk.roomy_outcome).summary}")
    evaluates, card = bool(shrunk.scenario.workload.eval_rows), start.spec.card
    given = {
        "--plant": args.plant,
        "--baselines": args.baselines != "baselines" and args.baselines,
        "--eval-data": evaluates and args.eval_data,
        "--tasks": evaluates and start.spec.tasks != EVAL_TASKS and not card and ",".join(start.spec.tasks),
        "--num-fewshot": evaluates and start.spec.shots is not None and str(start.spec.shots),
        "--eval-card": evaluates and card and card.path,
    }
    own = engine_words(start.platform.engine) + [
        word for flag, value in given.items() if value for word in (flag, value)
    ]
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"  # two runs may end in one second
    spill = Path("reports") / f"requests-{stamp}.json"
    checkpoint, scenario = suite.references.checkpoint(start.spec), suite.references.with_files(shrunk.scenario)
    scenario = with_fp8_files(scenario, checkpoint, spill.with_name(f"fp8-{stamp}"))
    _print(f"Replay: {replay_command(scenario, checkpoint, own, spill)}")
    if shrunk.scenario.options.on_gaudi and not evaluates and in_the_layers(outcome):
        _print(f"Ticket: {write_ticket(suite, shrunk.roomy, spill.with_name(f'ticket-{stamp}'))}")


def _shrink_traffic(suite: "Suite", start: FromCase | FromFlags, outcome: Outcome) -> None:
    from gaudi_models.suite.gates.outputs.gate import spelt_out
    from gaudi_models.triage.locate.locator import in_the_layers, locate
    from gaudi_models.triage.shrink import shrink
    from gaudi_models.triage.traffic import phase_at_fault

    with tempfile.TemporaryDirectory(prefix="gaudi-models-tries-") as folder:
        trying = suite.with_reports(Path(folder))
        try:
            scenario = spelt_out(start.scenario(trying), trying.references, trying.workers)
        except GaudiModelsError as error:
            cause = "it fails before the case's own requests" if isinstance(error, ServerFailure) else str(error)
            _print(f"Nothing was shrunk, so use the script above. The server no longer serves: {cause}")
            return
        judge = partial(trying.judge, shows_texts=False)
        shrunk = shrink(scenario, outcome, judge, lambda line: _print(f"  {line}"))
        phase = phase_at_fault(shrunk.scenario, shrunk.outcome, judge)
        suite.close()  # A started server's log lies in that folder.
    last = suite.judge(shrunk.scenario)  # This run saves the script.
    if last.status is not Status.REGRESSION:
        _print(f"\nThe smallest traffic did not fail again ({last.summary}), so use the script of the whole case.")
        return
    _print(f"\nThe smallest traffic that fails, after {shrunk.runs} runs: {last.summary}")
    _print(f"Cause:  {shrunk.sentence}", f"Where:  {phase}", last.details.rpartition("\n")[2])
    if start.platform.engine.launch and in_the_layers(last):
        _print(f"Layer:  {locate(suite, shrunk.scenario, last).summary}")


def _print(*lines: str) -> None:
    print(printable("\n".join(filter(None, lines))), flush=True)
