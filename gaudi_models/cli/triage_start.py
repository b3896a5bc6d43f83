"""What `triage` starts from: a case id, or the flags of `generate`."""

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING

from gaudi_models.base.flags import UNFLAGGED
from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.cli import generate
from gaudi_models.cli.model_flags import flagged_spec, run_options
from gaudi_models.cli.parsing import Parser, add_flag, read_platform
from gaudi_models.cli.prompts import Prompts
from gaudi_models.cli.ranks import trusts_remote_code
from gaudi_models.devices.mode import with_its_mode
from gaudi_models.engines.flags import engine_device
from gaudi_models.engines.protocol import EngineChoice
from gaudi_models.errors import OptionError
from gaudi_models.inputs.eval_card import read_card
from gaudi_models.inputs.prompt_file import PromptFile
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.suite.cases.case import Case, parse_case
from gaudi_models.suite.cases.chosen import SPEC_FLAGS, specs_from
from gaudi_models.suite.cases.platform import Platform, refuse_quant_config
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.cases.selection import recorded_rows
from gaudi_models.suite.cases.workloads import WORKLOADS
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.samples.specs import NAMED

if TYPE_CHECKING:
    from gaudi_models.suite.session import Suite

_OF_CASES = ("seed", "model", "hpu_mode", "emulated_card", "emulated_release", "device")
_OPENING_STEPS = 16
_NOT_REPLAYED = ("sdp_on_bf16", "clear_hpu_graphs_cache")


class FromCase:
    def __init__(self, args: argparse.Namespace, engine: EngineChoice) -> None:
        if args.requests:
            raise OptionError("--requests goes with generate's flags, not with a case id")
        refuse_quant_config("triage with a case id")
        case_id, _, rows = args.case.partition("-rows")
        if rows and not rows.isdecimal():
            raise OptionError(f"{args.case} is not a case id")
        self.platform = read_platform(args, engine)
        specs = [*specs_from(args), *NAMED.values()]
        self._case: Case = self.platform.named(parse_case(case_id, specs))[0]
        self.gate, self.generates = args.gate or ("lm-eval" if rows else self._case.gate), self._case.gate == "outputs"
        if not self.generates and self.gate not in (self._case.gate, "throughput"):
            raise OptionError(f"{case_id} is a case of the {self._case.gate} gate")
        self.spec, self.workloads = self._case.spec, sorted({"mixed", self._case.workload} & WORKLOADS.keys())
        self._rows = (
            (args.rows or int(rows or 0) or recorded_rows(self.spec, self.platform.eval_drop))
            if self.gate == "lm-eval"
            else 0
        )

    def judge(self, suite: "Suite") -> Outcome:
        print(f"{self._case.id}, gate {self.gate}", flush=True)
        if self._rows:
            return suite.check_scores(replace(self._case, eval_rows=self._rows))
        return (suite.check_throughput if self.gate == "throughput" else suite.check)(self._case)

    def scenario(self, suite: "Suite") -> Scenario:
        from gaudi_models.suite.gates.outputs.gate import spelt_out

        return spelt_out(suite.scenario(replace(self._case, eval_rows=self._rows)), suite.references, suite.workers)


class FromFlags:
    workloads, generates = ("mixed",), True

    def __init__(self, args: argparse.Namespace, engine: EngineChoice) -> None:
        if given := [name for name in _OF_CASES if getattr(args, name) not in (None, "auto")]:
            raise OptionError(f"--{given[0]} belongs after the --, among generate's flags")
        if args.gate == "throughput":
            raise OptionError("--gate throughput needs a case id, since thresholds are stored by case")
        self._flags = flags = _generate_flags(args)
        flags.device = engine_device(engine, flags.device)
        self._file = _prompt_file(flags)
        options, self._prompts = with_its_mode(run_options(flags)), Prompts(flags)
        if engine.client and replace(options, device="cpu", dtype="float32", hpu_mode="") == UNFLAGGED:
            # A server runs as it is configured.
            dtype = engine.server.dtype if engine.server else options.dtype
            options = RunOptions(options.device, dtype, "flash", hpu_mode=options.hpu_mode)
        options = replace(options, engine_rounds=engine.rounds)
        for name in filter(vars(flags).get, _NOT_REPLAYED):
            print(f"--{name} is left out: the suite's ranks do not take it")
        self.gate, self.spec = args.gate or "outputs", flagged_spec(flags)
        card = read_card(flags.eval_card) if flags.eval_card else None
        tasks = card.tasks if card else flags.tasks or self.spec.tasks
        self.spec = replace(self.spec, tasks=tasks, shots=flags.num_fewshot, card=card)
        self.platform = replace(Platform.of(options, engine), eval_drop=args.eval_drop or 0.0)
        self._shrinks = not (args.replay or args.bisect)
        self._scenario, self._given = Scenario(self.spec, options, flags.world_size or 1), args.requests
        self._rows = (args.rows or recorded_rows(self.spec, self.platform.eval_drop)) if self.gate == "lm-eval" else 0

    def judge(self, suite: "Suite") -> Outcome:
        scenario = _as_the_engine_runs(self._scenario, suite)
        requests = self._requests(scenario, suite)
        whole = scenario.with_workload(
            requests=tuple(requests), eval_rows=self._rows, eval_drop=self.platform.eval_drop
        )
        # Most faults show at once, and every later run is then short too.
        if self._shrinks and not self._rows and requests[0].max_new_tokens > 2 * _OPENING_STEPS:
            print(f"Trying the first {_OPENING_STEPS} new tokens", flush=True)
            self._judged = whole.with_workload(requests=(replace(requests[0], max_new_tokens=_OPENING_STEPS),))
            if (outcome := suite.judge(self._judged)).status is not Status.PASS:
                return outcome
            print("They pass; trying all", flush=True)
        self._judged = whole
        return suite.judge(whole)

    def scenario(self, suite: "Suite") -> Scenario:
        return self._judged

    def _requests(self, scenario: Scenario, suite: "Suite") -> list[Request]:
        from gaudi_models.runtime.generation.measure import batch_requests, batches_of
        from gaudi_models.runtime.generation.strategy import changes_greedy_text
        from gaudi_models.triage.command import read_requests

        checkpoint = suite.references.checkpoint(self.spec)
        if self._given:
            requests = read_requests(self._given)
        else:
            tokenizer = load_tokenizer(checkpoint, trusts_remote_code(self._flags), scenario.options.adapter)
            if (plain := not suite.capabilities(scenario).can_search) and changes_greedy_text(checkpoint):
                print("The checkpoint's own penalties are left out: this engine is not driven with any")
            job = self._prompts.job(tokenizer, checkpoint, plain=plain)
            if self._file:
                encoded = [prompt.token_ids(tokenizer) for prompt in self._file.prompts]
                requests = [request for request, _ in batches_of(encoded, job)]
            else:
                # generate prints its last run, which follows others.
                runs = min(2, self._flags.warmup + self._flags.n_iterations)
                requests = [request for request, _ in batch_requests(tokenizer, job)] * runs
        for request in requests:
            request.require_vocabulary(checkpoint.vocab_size)
        return requests


def _generate_flags(args: argparse.Namespace) -> argparse.Namespace:
    """The flags that describe the model and its prompts count on either side of the --."""
    if args.label:
        raise OptionError("--label goes with a case id, not with generate's flags")
    parser = Parser(prog="gaudi-models triage --", allow_abbrev=False)
    generate.add_arguments(parser)
    for flag in ("--prompts", "--tasks", "--num_fewshot", "--eval_card"):
        add_flag(parser, flag, **SPEC_FLAGS[flag])
    before = {flag[2:]: getattr(args, flag[2:]) for flag in SPEC_FLAGS}
    parser.set_defaults(**{name: value for name, value in before.items() if value is not None and value is not False})
    flags = parser.parse_args(args.generate_flags)
    if flags.prompts is not None:
        others = (args.requests, flags.prompt, flags.prompt_file, flags.dataset_name, flags.chat_template)
        if any(others):
            raise OptionError("--prompts and another flag each give the prompts; keep one")
        if not flags.prompts:
            raise OptionError("--prompts is empty; name a file")
    return flags


def _prompt_file(flags: argparse.Namespace) -> PromptFile | None:
    """Takes the flags that now describe this file out of `flags`."""
    if not flags.prompts:
        return None
    file = PromptFile(flags.prompts, flags.column_name, flags.use_chat_template)
    flags.column_name, flags.use_chat_template = None, False
    assert file.prompts  # A bad file is refused before any model is fetched.
    return file


def _as_the_engine_runs(scenario: Scenario, suite: "Suite") -> Scenario:
    """A bare command line asks for no cache and for all logits, which few other engines can do."""
    if not suite.capabilities(scenario).cannot:
        return scenario
    for names in (["trim_logits"], ["use_kv_cache"], ["use_kv_cache", "trim_logits"]):
        usual = scenario.with_options(**dict.fromkeys(names, True))
        if usual != scenario and not suite.capabilities(usual).cannot:
            print(f"Adding {' and '.join(f'--{name}' for name in names)}, which this engine cannot do without")
            return usual
    return scenario
