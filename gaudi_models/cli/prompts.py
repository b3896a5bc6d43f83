"""The prompt flags of `generate`, which `trace` and `triage` read too."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaudi_models.cli.decoding_flags import add_decoding_flags, check_decoding_flags, flagged_strategy
from gaudi_models.cli.parsing import add_flag, add_switch, at_least
from gaudi_models.errors import OptionError, first_broken
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.prompt_sources import prompts_from_dataset, prompts_from_file
from gaudi_models.inputs.text import pad_token_id, read_conversation, render_chat, stop_token_ids

if TYPE_CHECKING:
    from gaudi_models.runtime.generation.measure import TextJob

DEFAULT_PROMPTS = (
    "DeepSpeed is a machine learning framework",
    "The quickest way to learn a language is",
    "Once the rain had stopped, the village",
    "A good test fails when",
    "Three things to see in Lisbon are",
    "Photosynthesis is the process by which",
    "The old map showed",
    "To bake bread at home, you need",
)


def add_prompt_flags(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    group = parser.add_argument_group("prompts")
    add_flag(group, "--prompt", nargs="+", help="repeated to fill a batch; more than a batch run in turn")
    add_switch(group, "--use_chat_template", "wrap each prompt as a user's turn")
    add_flag(group, "--chat_template", metavar="FILE", help='a JSON list of {"role", "content"} messages')
    add_flag(group, "--max_input_tokens", type=int, default=0, help="if positive, pad or cut prompts to this")
    add_flag(group, "--simulate_dyn_prompt", type=at_least(1), nargs="+", metavar="N", help="such lengths, in turn")
    add_switch(group, "--input_embeds", "give the model the prompts' embeddings, and not their ids")
    add_flag(group, "--prompt_file", metavar="FILE", help="a prompt a line, or .jsonl, .json, .csv, .tsv or .parquet")
    add_flag(group, "--dataset_name", metavar="NAME", help="a hub dataset, a folder or such a file")
    add_flag(group, "--column_name", help="default: the only one that can hold the prompts")
    add_flag(group, "--dataset_max_samples", type=at_least(-1), default=-1, metavar="N", help="default: all")
    add_switch(group, "--run_partial_dataset", "stop after --n_iterations batches")
    add_decoding_flags(parser, max_new_tokens)


class Prompts:
    """Refuses bad flags when it is made, which is before any model is fetched."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        _check(args)
        check_decoding_flags(args)
        self._conversation = read_conversation(Path(args.chat_template)) if args.chat_template else None
        self._listed = _listed_prompts(args)

    def job(self, tokenizer: Any, checkpoint: Checkpoint, drop_graphs: bool = False, plain: bool = False) -> "TextJob":
        from gaudi_models.runtime.generation.measure import TextJob
        from gaudi_models.runtime.generation.processors import ends_with_one_of

        args = self._args
        strategy = flagged_strategy(args, tokenizer, checkpoint, plain)
        return TextJob(
            prompts=self._texts(tokenizer),
            templated=bool(self._conversation or args.use_chat_template),
            batch_size=args.batch_size,
            widths=tuple(args.simulate_dyn_prompt or [max(args.max_input_tokens, 0)]),
            max_new_tokens=args.max_new_tokens,
            pad_token_id=pad_token_id(tokenizer, checkpoint),
            stop_token_ids=() if args.ignore_eos else stop_token_ids(tokenizer, checkpoint),
            strategy=strategy,
            drop_graphs=drop_graphs,
            one_pass=bool(self._listed),
            stop_at=ends_with_one_of(strategy.stop_strings, tokenizer),
        )

    def _texts(self, tokenizer: Any) -> list[str]:
        args = self._args
        texts = self._listed or args.prompt or list(DEFAULT_PROMPTS[: args.batch_size])
        if self._conversation:
            texts = [render_chat(tokenizer, self._conversation)]
        elif args.use_chat_template:
            texts = [render_chat(tokenizer, [{"role": "user", "content": text}]) for text in texts]
        count = len(texts) if self._listed else max(args.batch_size, len(texts))
        return [texts[index % len(texts)] for index in range(count)]


def _check(args: argparse.Namespace) -> None:
    sources = [
        f"--{name}" for name in ("chat_template", "prompt", "prompt_file", "dataset_name") if getattr(args, name)
    ]
    listed, lengths = bool(args.prompt_file or args.dataset_name), args.simulate_dyn_prompt
    of_a_list = args.column_name or args.dataset_max_samples != -1 or args.run_partial_dataset
    rules = (
        (len(sources) <= 1, f"{' and '.join(sources)} each give the prompts; keep one"),
        (not (args.chat_template and args.use_chat_template), "--chat_template needs no --use_chat_template"),
        (all(args.prompt or ()), "--prompt is empty: there is nothing to continue"),
        ("" not in (args.prompt_file, args.dataset_name), "--prompt_file or --dataset_name is empty"),
        (listed or not of_a_list, "the dataset flags need --dataset_name or --prompt_file"),
        (args.dataset_max_samples != 0, "--dataset_max_samples 0 leaves no prompt"),
        (not (lengths and listed), "--simulate_dyn_prompt goes with neither a dataset nor a file"),
        (
            not (lengths and args.max_input_tokens > 0),
            "--simulate_dyn_prompt and --max_input_tokens both set the length",
        ),
    )
    if message := first_broken(*rules):
        raise OptionError(message)


def _listed_prompts(args: argparse.Namespace) -> list[str]:
    partial = getattr(args, "n_iterations", 1) * args.batch_size if args.run_partial_dataset else 0
    most = min((limit for limit in (args.dataset_max_samples, partial) if limit > 0), default=None)
    if args.prompt_file:
        return prompts_from_file(Path(args.prompt_file).expanduser(), args.column_name, most)
    return prompts_from_dataset(args.dataset_name, args.column_name, most, args.token) if args.dataset_name else []
