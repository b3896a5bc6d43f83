"""Check a quantised model's implementation, then print what the quantisation costs against bf16."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from gaudi_models.base.files import prepare_folder, printable
from gaudi_models.cli.gating import add_gate_flag, print_verdict, require_baselines
from gaudi_models.cli.model_flags import add_model_flags, check_gptq_flag, flagged_spec, run_options
from gaudi_models.cli.parsing import add_eval_data, add_flag, add_switch, at_least, positive
from gaudi_models.devices.mode import with_its_mode
from gaudi_models.engines.measures import WINDOW
from gaudi_models.errors import OptionError, require_extra
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.cases.selection import EVAL_ROWS
from gaudi_models.suite.gates.cost import CostLimits, CostPlan
from gaudi_models.suite.results import exit_status
from gaudi_models.suite.samples.specs import named_spec
from gaudi_models.suite.store.folder import BaselineStore, Thresholds

_DEADLINE = 24 * 3600  # seconds; all of the measuring is one job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sign-off")
    add_flag(group, "--unquantized", metavar="M", help="for a GPTQ checkpoint, the one that it was made from")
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
    add_model_flags(parser)
    parser.set_defaults(use_kv_cache=True)


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    require_extra("eval", "signoff")
    args.bf16 = args.bf16 or not args.dtype
    options, spec = with_its_mode(run_options(args)), flagged_spec(args)
    checkpoint = spec.checkpoint()
    check_gptq_flag(args, checkpoint)
    if checkpoint.gptq and not args.unquantized:
        raise OptionError("a GPTQ checkpoint needs --unquantized, the checkpoint that it was made from")
    if bool(checkpoint.gptq) == bool(options.quantizes):
        raise OptionError('signoff needs either a GPTQ checkpoint, or a QUANT_CONFIG with "mode": "QUANTIZE"')
    if args.unquantized and not checkpoint.gptq:
        raise OptionError("--unquantized goes with a GPTQ checkpoint; FP8 is compared with the checkpoint itself")
    if args.update_baselines:
        prepare_folder(Path(args.baselines))
    require_baselines(args)

    from gaudi_models.suite.session import temporary_suite

    scenario, store = Scenario(spec, options, args.world_size or 1), BaselineStore(Path(args.baselines))
    original = named_spec(args.unquantized) if args.unquantized else spec
    plan = CostPlan(original, args.windows, args.rows, CostLimits(args.max_kl, args.max_perplexity_increase))
    how = checkpoint.gptq or f"FP8, {options.fp8 and options.fp8.scale_method}"
    print(
        printable(f"{args.model_name_or_path}: {how}\nChecking the implementation, then scoring in bf16 and quantised"),
        flush=True,
    )
    stored = store.folder if store.folder.is_dir() else None
    settings = {"eval_data": args.eval_data, "deadline": _DEADLINE, "workloads": ["mixed"], "computes_missing": True}
    with temporary_suite(Platform.of(options), baselines=stored, **settings) as suite:
        missing = f"store one in {args.baselines} with --update_baselines" if args.gated else ""
        outcome = suite.cost(scenario, plan, Thresholds(suite.store, store if args.update_baselines else None, missing))
    print_verdict(outcome, "a prompt, a window of text or a question")
    return exit_status([outcome.status])
