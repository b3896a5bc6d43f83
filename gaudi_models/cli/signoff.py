"""Check a quantised model's implementation, then print what the quantisation costs."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gaudi_models.base.files import prepare_folder, printable
from gaudi_models.base.options import RunOptions, stated_rounding
from gaudi_models.cli.gating import add_gate_flag, print_verdict, require_baselines
from gaudi_models.cli.model_flags import add_model_flags, check_format_flags, flagged_spec, run_options
from gaudi_models.cli.parsing import add_eval_data, add_flag, add_switch, at_least, positive
from gaudi_models.devices.mode import with_its_mode
from gaudi_models.engines.flags import ENGINE_FLAGS, engine_device, read_engine
from gaudi_models.engines.measures import WINDOW
from gaudi_models.errors import OptionError, first_broken, require_extra
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.cases.selection import EVAL_ROWS, CostLimits
from gaudi_models.suite.results import exit_status
from gaudi_models.suite.samples.specs import named_spec
from gaudi_models.suite.store.folder import BaselineStore, Thresholds

if TYPE_CHECKING:
    from gaudi_models.suite.session import Suite

_DEADLINE = 24 * 3600  # seconds; all of the measuring is one job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sign-off")
    add_flag(group, "--unquantized", metavar="M", help="for a quantised checkpoint, the one that it was made from")
    add_flag(group, "--windows", type=at_least(2), default=32, help=f"of {WINDOW} tokens of WikiText-2 (default: 32)")
    add_flag(group, "--rows", type=at_least(0), default=EVAL_ROWS, help="of each lm-eval task (default: %(default)s)")
    above = "fail above this (default: %(default)g)"
    add_flag(group, "--max_kl", type=positive, default=CostLimits.kl, help=above)
    add_flag(
        group,
        "--max_perplexity_increase",
        type=positive,
        default=CostLimits.perplexity_increase,
        metavar="PERCENT",
        help=above,
    )
    add_switch(group, "--update_baselines", "store this cost; later runs fail if theirs is higher")
    add_gate_flag(group)
    add_eval_data(group)
    group = parser.add_argument_group("engine")
    for flag, settings in ENGINE_FLAGS.items():
        add_flag(group, flag, **settings)
    add_model_flags(parser)
    parser.set_defaults(use_kv_cache=True)


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    require_extra("eval", "signoff")
    engine = read_engine(args)
    args.device = engine_device(engine, args.device)
    if not (args.bf16 or args.dtype):
        args.dtype = engine.server.dtype if engine.server else "bfloat16"
    options, spec = with_its_mode(replace(run_options(args), engine_rounds=engine.rounds)), flagged_spec(args)
    check_format_flags(args, checkpoint := spec.files())
    packed = checkpoint.quantization
    if message := _contradiction(args, options, packed):
        raise OptionError(message)
    if args.update_baselines:
        prepare_folder(Path(args.baselines))
    require_baselines(args)

    from gaudi_models.suite.gates.cost import CostPlan
    from gaudi_models.suite.session import temporary_suite

    store = BaselineStore(Path(args.baselines))
    original = named_spec(args.unquantized, spec.trusts_code) if args.unquantized else spec
    if original.files().quantization:
        raise OptionError(f"--unquantized: {args.unquantized} is quantised too")
    plan = CostPlan(original, args.windows, args.rows, CostLimits(args.max_kl, args.max_perplexity_increase))
    stored = store.folder if store.folder.is_dir() else None
    settings = {"eval_data": args.eval_data, "deadline": _DEADLINE, "workloads": ["mixed"], "computes_missing": True}
    with temporary_suite(Platform.of(options, engine), baselines=stored, **settings) as suite:
        scenario = _servable(suite, Scenario(spec, options, args.world_size or 1))
        print(printable(f"{args.model_name_or_path}: {_how(options, packed)}"))
        print("Checking the implementation, then scoring unquantised and quantised", flush=True)
        missing = f"store one in {args.baselines} with --update_baselines" if args.gated else ""
        outcome = suite.cost(scenario, plan, Thresholds(suite.store, store if args.update_baselines else None, missing))
    print_verdict(outcome, "a prompt, a window of text or a question")
    return exit_status([outcome.status])


def _contradiction(args: argparse.Namespace, options: RunOptions, packed: str) -> str | None:
    return first_broken(
        (not (packed and options.quantizes), f"this checkpoint is quantised already ({packed}); unset QUANT_CONFIG"),
        (
            args.unquantized or not packed,
            f"a quantised checkpoint ({packed}) needs --unquantized, the checkpoint that it was made from",
        ),
        (
            bool(packed or options.quantizes or stated_rounding(options)),
            'signoff needs either a quantised checkpoint, a QUANT_CONFIG with "mode": "QUANTIZE", or --engine-rounds',
        ),
        (
            bool(packed) or not args.unquantized,
            "--unquantized goes with a quantised checkpoint; FP8 is compared with the checkpoint itself",
        ),
    )


def _servable(suite: "Suite", asked: Scenario) -> Scenario:
    """Most engines have no switch for trimming logits or for fused attention, so those need no flag."""
    trimmed = asked.with_options(trim_logits=True)
    fused = trimmed.with_options(attention="flash") if asked.options.attention == "eager" else trimmed
    for scenario in (asked, fused, trimmed):
        if not suite.capabilities(scenario).cannot:
            return scenario
    raise OptionError(f"{suite.workers.engine.name} cannot run this: {suite.capabilities(fused).cannot}")


def _how(options: RunOptions, packed: str) -> str:
    parts = [f"quantised as {packed}"] if packed else []
    if options.quantizes:
        parts.append(f"FP8, {options.quantizes.scale_method}")
    if rounded := stated_rounding(options):
        parts.append(f"the engine rounds its {' and '.join(rounded)}")
    return "; ".join(parts)
