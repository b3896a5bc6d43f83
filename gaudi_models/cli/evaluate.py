"""Score a model with lm-eval, with the flags of optimum-habana's run_lm_eval.py."""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gaudi_models.base.buckets import EVAL_BUCKETS
from gaudi_models.base.files import prepare_folder, read_json, write_atomically
from gaudi_models.cli.gating import add_gate_flag, print_verdict, require_baselines
from gaudi_models.cli.model_flags import add_model_flags, run_options
from gaudi_models.cli.parsing import add_eval_data, add_flag, add_switch, at_least
from gaudi_models.cli.ranks import Load, run_on_ranks, trusts_remote_code
from gaudi_models.errors import OptionError, require_extra
from gaudi_models.inputs.settings import Settings
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.runtime.generation.settings import stored_settings, without_custom_entries
from gaudi_models.runtime.generation.strategy import changes_greedy_text
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.results import Status, exit_status
from gaudi_models.suite.store.folder import BaselineStore

# Flags that lm-eval takes as they are. Any of them makes the questions differ from a stored reference's.
_PROMPTING = ("num_fewshot", "system_instruction", "apply_chat_template", "fewshot_as_multiturn", "gen_kwargs")
# run_lm_eval.py parses these too, and then ignores them.
_GENERATE_ONLY = (
    *("prompt", "use_chat_template", "chat_template", "max_input_tokens", "max_new_tokens", "ignore_eos"),
    *("no-ignore_eos", "do_sample", "temperature", "top_k", "top_p", "num_return_sequences", "warmup"),
    *("n_iterations", "clear_hpu_graphs_cache", "show_graphs_count", "output_dir", "max_graphs"),
    *("num_beams", "penalty_alpha", "bad_words", "input_embeds", "simulate_dyn_prompt", "dataset_name"),
    *("column_name", "dataset_max_samples", "run_partial_dataset", "profiling_warmup_steps", "profiling_steps"),
    *("profiling_record_shapes", "profile_whole_sequences"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    group = parser.add_argument_group("evaluation")
    add_flag(group, "--tasks", nargs="+", default=["hellaswag", "lambada_openai", "piqa", "winogrande"])
    add_flag(group, "--limit", "-L", type=float, help="questions for each task: a count, or a fraction below 1")
    add_flag(group, "--samples", "-E", metavar="JSON", help='chosen questions, as {"task": [0, 5]} or a file of that')
    add_flag(group, "--buckets", type=at_least(1), nargs="+", default=EVAL_BUCKETS, help="padded input lengths")
    add_eval_data(group)
    add_gate_flag(group)
    add_flag(group, "--num_fewshot", "-f", type=at_least(0))
    add_flag(group, "--system_instruction")
    add_flag(group, "--apply_chat_template", nargs="?", const=True, default=False)
    add_switch(group, "--fewshot_as_multiturn", "examples as turns; needs --apply_chat_template")
    add_flag(group, "--gen_kwargs", help="for generating tasks, as in max_gen_toks=64,do_sample=true")
    add_flag(group, "--metadata", metavar="JSON", help="passed to the tasks; may set max_length")
    add_switch(group, "--confirm_run_unsafe_code", "allow tasks that run the model's code")
    add_flag(group, "--output_file", "-o", required=True, metavar="FILE", help="lm-eval's result JSON")
    add_switch(group, "--log_samples", "keep each question's record in that file")
    add_switch(group, "--show_config", "print that file too")
    for name in _GENERATE_ONLY:
        add_flag(parser, f"--{name}", nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    require_extra("eval", "eval")
    options = run_options(args)
    _check(args)
    require_baselines(args)
    metadata, samples = _json_flag(args, "metadata"), _json_flag(args, "samples")
    prepare_folder(Path(args.output_file).parent)

    def work(checkpoint: DecoderCheckpoint, load: Load) -> int:
        from gaudi_models.engines.evaluation import GaudiModelsLM
        from gaudi_models.inputs.tasks import evaluate, load_tasks
        from gaudi_models.suite.gates.scores import judge_evaluation

        names = [name for word in args.tasks for name in word.split(",")]
        tasks, manager = load_tasks(names, args.eval_data, metadata, needs_examples=bool(args.num_fewshot))
        tokenizer, engine = load_tokenizer(checkpoint, trusts_remote_code(args), options.adapter), load(None)
        max_length = (metadata or {}).get("max_length")
        stored = stored_settings(checkpoint)
        stored = Settings(without_custom_entries(stored.values, stored), stored.source)
        sizes, quiet = (args.batch_size, args.buckets, max_length), engine.group.rank > 0
        model = GaudiModelsLM(engine, checkpoint, tokenizer, *sizes, args.seed, quiet, stored=stored)
        started = time.perf_counter()
        results = evaluate(
            model,
            tasks,
            manager,
            describes_host=True,
            limit=args.limit and (int(args.limit) if args.limit >= 1 else args.limit),
            samples=samples,
            batch_size=args.batch_size,
            device=engine.backend.describe(),
            confirm_run_unsafe_code=args.confirm_run_unsafe_code,
            **({} if engine.group.rank == 0 else {"bootstrap_iters": 0}),
            **{name: getattr(args, name) for name in _PROMPTING},
        )
        if engine.group.rank > 0:
            return 0
        _report(args, results | {"duration": time.perf_counter() - started})
        searches = stored.integer("num_beams", 1) > 1 or stored.has("penalty_alpha")
        store, is_steered = BaselineStore(Path(args.baselines)), searches or changes_greedy_text(checkpoint)
        outcome = judge_evaluation(store, checkpoint, options, results["samples"], args.eval_data, is_steered)
        if args.gated and outcome.status is not Status.REGRESSION and (left := outcome.evidence.judged.rows_left):
            summary = f"--baselines {args.baselines} cannot judge {left} of the questions"
            outcome = replace(outcome, status=Status.ERROR, summary=summary)
        print_verdict(outcome, "a question, and a step one of its choices")
        return 0 if outcome.status is Status.NOT_RUN and not args.gated else exit_status([outcome.status])

    return run_on_ranks(args, words, options, work)


def _check(args: argparse.Namespace) -> None:
    for name in _GENERATE_ONLY:
        if hasattr(args, name.replace("-", "_")):
            raise OptionError(f"--{name} does not apply to eval: the tasks, --buckets and --gen_kwargs decide that")
    if args.limit is not None and not 0 < args.limit < float("inf"):
        raise OptionError("--limit must be positive")
    if args.limit and args.samples:
        raise OptionError("--limit and --samples contradict each other")
    if args.fewshot_as_multiturn and not args.apply_chat_template:
        raise OptionError("--fewshot_as_multiturn needs --apply_chat_template")
    if isinstance(args.apply_chat_template, str):
        raise OptionError("--apply_chat_template takes no name: the tokenizer's default template is used")
    if Path(args.output_file).is_dir():
        raise OptionError(f"--output_file {args.output_file} is a folder")


def _json_flag(args: argparse.Namespace, name: str) -> dict[str, Any] | None:
    text = getattr(args, name)
    if text is None:
        return None
    try:
        value = json.loads(text) if text.lstrip().startswith(("{", "[")) else read_json(Path(text))
    except json.JSONDecodeError as error:
        raise OptionError(f"--{name} is not valid JSON ({error.msg})") from error
    if not isinstance(value, dict):
        raise OptionError(f"--{name} must be a JSON object")
    return value


def _report(args: argparse.Namespace, results: dict[str, Any]) -> None:
    from lm_eval.utils import handle_non_serializable, make_table

    kept = {key: value for key, value in results.items() if key != "samples" or args.log_samples}
    kept["args"] = {name: value for name, value in vars(args).items() if name != "token"}
    text = json.dumps(kept, indent=2, default=handle_non_serializable, ensure_ascii=False)
    write_atomically(Path(args.output_file), text + "\n")
    print(text if args.show_config else "", make_table(results), sep="\n")
