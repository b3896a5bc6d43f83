"""Shrink a failure to the smallest set-up that still fails, and name the operation at fault."""

import argparse
import contextlib
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.cli import generate
from gaudi_models.cli.model_flags import run_options
from gaudi_models.cli.parsing import (
    add_baselines,
    add_device,
    add_eval_data,
    add_flag,
    add_gaudi_flags,
    add_switch,
    at_least,
    read_target,
)
from gaudi_models.cli.prompts import Prompts
from gaudi_models.cli.ranks import trusts_remote_code
from gaudi_models.engines.flags import ENGINE_FLAGS, engine_device, engine_words, read_engine
from gaudi_models.engines.protocol import EngineChoice
from gaudi_models.errors import OptionError
from gaudi_models.files import printable
from gaudi_models.gaudi.mode import choose_mode
from gaudi_models.generation.text import load_tokenizer
from gaudi_models.options import Request, RunOptions
from gaudi_models.suite.case import Case, Rig, parse_case
from gaudi_models.suite.evidence import COUNTS, PROMPT, SPEED
from gaudi_models.suite.outcome import Outcome, Status, exit_status
from gaudi_models.suite.plants import PLANT_FLAG, checked_plant
from gaudi_models.suite.selection import EvalCase, recorded_rows
from gaudi_models.suite.subjects import NAMED, Subject, custom_subject
from gaudi_models.suite.target import Target

if TYPE_CHECKING:
    from gaudi_models.suite.session import Suite
    from gaudi_models.triage.bench import Bench, Scenario

GIT_BISECT_SKIP = 125
_GATES = ("outputs", "lm-eval", "throughput")
_OF_CASES = ("model", "hpu_mode", "emulated_card", "emulated_release")
_OPENING_STEPS = 16
_NOT_REPLAYED = ("sdp_on_bf16", "clear_hpu_graphs_cache")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] CASE_ID\n       %(prog)s [options] -- GENERATE_FLAGS"
    parser.add_argument("case", nargs="?", metavar="CASE_ID", help="as pytest or `check` printed it")
    add_switch(parser, "--replay", "only judge it: no shrinking and no locating")
    add_switch(parser, "--bisect", f"for `git bisect run`: as --replay, and {GIT_BISECT_SKIP} if it could not run")
    add_flag(parser, "--gate", choices=_GATES, help="default: outputs, or lm-eval for an id that ends in rowsN")
    add_flag(parser, "--rows", type=at_least(1), metavar="N", help="for lm-eval, the questions of each task")
    add_flag(parser, "--requests", metavar="JSON", help="token ids in place of the prompt flags, as triage prints them")
    add_flag(parser, "--model", metavar="M", help="the checkpoint of a custom case")
    for flag, settings in ENGINE_FLAGS.items():
        add_flag(parser, flag, **settings)
    add_device(parser)
    add_gaudi_flags(parser, default_mode="the case's")
    add_baselines(parser)
    add_eval_data(parser)
    add_flag(parser, "--case_timeout", type=at_least(1), metavar="SECONDS", help="how long a rank may stay silent")
    add_flag(parser, "--plant", **PLANT_FLAG)


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Triage's own words, and generate's."""
    end = words.index("--") if "--" in words else len(words)
    return list(words[:end]), list(words[end + 1 :])


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    args.generate_flags = split(words)[1]
    if bool(args.case) == bool(args.generate_flags):
        raise OptionError("triage needs either a case id, or -- and the flags of generate")
    started, engine, plant = time.perf_counter(), read_engine(args), checked_plant(args.plant)
    start = _FromCase(args, engine) if args.case else _FromFlags(args, engine)
    if start.gate != "outputs" and not start.target.native:
        raise OptionError("other engines are judged by the outputs gate alone")
    if args.rows and start.gate != "lm-eval":
        raise OptionError("--rows needs --gate lm-eval")

    from gaudi_models.suite.session import Suite, SuiteSettings
    from gaudi_models.triage.bench import Bench

    with tempfile.TemporaryDirectory(prefix="gaudi-models-run-") as scratch:
        stored = Path(args.baselines) if Path(args.baselines).is_dir() or args.baselines != "baselines" else None
        settings = SuiteSettings(start.target, Path(scratch), stored, args.eval_data, deadline=args.case_timeout)
        with contextlib.closing(Suite(replace(settings, workloads=start.workloads, plant=plant))) as suite:
            bench = Bench(suite, start.subject)
            outcome = start.judge(bench)
            _print(f"{outcome.status.value}: {outcome.summary}", outcome.details)
            if outcome.status is Status.REGRESSION and not (args.replay or args.bisect):
                _find_the_cause(args, bench, start, outcome)
                print(f"Took {time.perf_counter() - started:.0f} s")
    return exit_status([outcome.status])


def _find_the_cause(
    args: argparse.Namespace, bench: "Bench", start: "_FromCase | _FromFlags", outcome: Outcome
) -> None:
    from gaudi_models.triage.command import replay_command
    from gaudi_models.triage.locate.locator import locate
    from gaudi_models.triage.shrink import shrink

    symptom = outcome.evidence.symptoms[0]
    if symptom == PROMPT:
        print("\nThe prompt is wrong before the model runs, so no flag matters: look at the chat template's use.")
        return
    if start.gate == "throughput" and symptom in (SPEED, COUNTS):
        print("\nA limit on speed holds for this case alone, so nothing can be shrunk; --bisect finds the commit.")
        return
    print("\nShrinking", flush=True)
    shrunk = shrink(start.scenario(bench), outcome, bench.judge, lambda line: _print(f"  {line}"))
    _print(f"\nThe smallest set-up that fails, after {shrunk.runs} runs: {shrunk.outcome.summary}")
    _print(f"Cause:  {shrunk.sentence}")
    _print(f"Where:  {locate(bench, shrunk.roomy, shrunk.roomy_outcome).summary}")
    own = engine_words(start.target.engine) + ["--plant", args.plant] * bool(args.plant)
    own += ["--baselines", args.baselines] * (args.baselines != "baselines")
    own += ["--eval-data", args.eval_data] * bool(args.eval_data and shrunk.scenario.eval_rows)
    spill = Path("reports") / time.strftime("requests-%Y%m%d-%H%M%S.json")
    _print(f"Replay: {replay_command(shrunk.scenario, bench.suite.checkpoint(start.subject), own, spill)}")


def _print(*lines: str) -> None:
    print(printable("\n".join(filter(None, lines))), flush=True)


class _FromCase:
    def __init__(self, args: argparse.Namespace, engine: EngineChoice) -> None:
        if args.requests:
            raise OptionError("--requests goes with generate's flags, not with a case id")
        case_id, _, rows = args.case.partition("-rows")
        if rows and not rows.isdecimal():
            raise OptionError(f"{args.case} is not a case id")
        self.gate, self.target = args.gate or ("lm-eval" if rows else "outputs"), read_target(args, engine)
        subjects = [*([custom_subject(args.model)] if args.model else []), *NAMED.values()]
        self._case: Case = self.target.named(parse_case(case_id, subjects))[0]
        self.subject, self.workloads = self._case.subject, tuple({"mixed": 0, self._case.workload: 0})
        self._rows = (args.rows or int(rows or 0) or recorded_rows(self.subject)) * (self.gate == "lm-eval")

    def judge(self, bench: "Bench") -> Outcome:
        suite: Suite = bench.suite
        print(f"{self._case.id}, gate {self.gate}", flush=True)
        if self._rows:
            return suite.check_scores(EvalCase(self._case, self._rows))
        return (suite.check_throughput if self.gate == "throughput" else suite.check_outputs)(self._case)

    def scenario(self, bench: "Bench") -> "Scenario":
        return bench.scenario_of(self._case, self._rows)


class _FromFlags:
    workloads = ("mixed",)

    def __init__(self, args: argparse.Namespace, engine: EngineChoice) -> None:
        if given := [name for name in _OF_CASES if getattr(args, name)] + ["device"] * (args.device != "auto"):
            raise OptionError(f"--{given[0]} belongs after the --, among generate's flags")
        if args.gate == "throughput":
            raise OptionError("--gate throughput needs a case id, since thresholds are stored by case")
        parser = argparse.ArgumentParser(prog="gaudi-models triage --", allow_abbrev=False)
        generate.add_arguments(parser)
        self._flags = flags = parser.parse_args(args.generate_flags)
        flags.device = engine_device(engine, flags.device)
        options, self._prompts = run_options(flags), Prompts(flags)
        options = replace(options, hpu_mode=choose_mode(options)) if options.on_gaudi else options
        if engine.server and replace(options, dtype="float32") == RunOptions(use_kv_cache=False, trim_logits=False):
            options = RunOptions(attention="flash", dtype=engine.server.dtype)  # a server runs as it is configured
        for name in filter(vars(flags).get, _NOT_REPLAYED):
            print(f"--{name} is left out: the suite's ranks do not take it")
        self.gate, self.subject = args.gate or "outputs", _subject(flags)
        self.target = Target(options.device, options.hpu_mode, options.emulated_card, options.emulated_release, engine)
        self._shrinks = not (args.replay or args.bisect)
        self._rig, self._given = Rig(self.subject, options, flags.world_size or 1), args.requests
        self._rows = (args.rows or recorded_rows(self.subject)) * (self.gate == "lm-eval")

    def judge(self, bench: "Bench") -> Outcome:
        from gaudi_models.triage.bench import Scenario

        requests = self._requests(bench.suite.checkpoint(self.subject))
        whole = Scenario(self._rig, tuple(requests), self._rows)
        # Most faults show at once, and every later run is then short too.
        if self._shrinks and not self._rows and requests[0].max_new_tokens > 2 * _OPENING_STEPS:
            print(f"Trying the first {_OPENING_STEPS} new tokens", flush=True)
            self._judged = replace(whole, requests=(replace(requests[0], max_new_tokens=_OPENING_STEPS),))
            if (outcome := bench.judge(self._judged, shows_texts=True)).status is not Status.PASS:
                return outcome
            print("They pass; trying all", flush=True)
        self._judged = whole
        return bench.judge(whole, shows_texts=True)

    def scenario(self, bench: "Bench") -> "Scenario":
        return self._judged

    def _requests(self, checkpoint: Checkpoint) -> list[Request]:
        from gaudi_models.generation.measure import batch_requests
        from gaudi_models.triage.command import read_requests

        if self._given:
            requests = read_requests(self._given)
        else:
            tokenizer = load_tokenizer(checkpoint, trusts_remote_code(self._flags))
            requests = [request for request, _ in batch_requests(tokenizer, self._prompts.job(tokenizer, checkpoint))]
            # generate prints its last run, which follows others.
            requests *= min(2, self._flags.warmup + self._flags.n_iterations)
        for request in requests:
            request.require_vocabulary(checkpoint.config.vocab_size)
        return requests


def _subject(flags: argparse.Namespace) -> Subject:
    name = flags.model_name_or_path
    if flags.token:
        os.environ["HF_TOKEN"] = flags.token  # so that no command that is printed holds it
    if name in NAMED and not Path(name).exists():
        return NAMED[name]
    return custom_subject(
        name if flags.model_revision == "main" else str(Checkpoint.find(name, flags.model_revision).folder)
    )
