"""The flags that say how tokens are chosen. What they leave open, the checkpoint's generation_config.json decides."""

import argparse
import json
from typing import Any

from gaudi_models.base import limits
from gaudi_models.base.request import BeamSearch, ContrastiveSearch, Penalties, Sampling
from gaudi_models.cli.parsing import add_flag, add_switch, at_least
from gaudi_models.errors import OptionError, first_broken
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.generation.settings import (
    EXTRA_OUTPUTS,
    LENGTHS,
    OF_THE_API,
    TOKEN_IDS,
    WAYS,
    stored_settings,
    without_custom_entries,
)
from gaudi_models.runtime.generation.strategy import Strategy, read_strategy

_OF_SAMPLING = ("temperature", "top_k", "top_p")
_OR_OF_THE_CHECKPOINT = (*_OF_SAMPLING, "repetition_penalty", "length_penalty")


def add_decoding_flags(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    group, stored = parser.add_argument_group("decoding"), "default: the checkpoint's"
    add_flag(
        group, "--max_new_tokens", type=at_least(1, limits.TOKENS), default=max_new_tokens, help="default: %(default)s"
    )
    add_flag(group, "--ignore_eos", action=argparse.BooleanOptionalAction, default=True, help="run past EOS")
    add_switch(group, "--do_sample", "sample, in place of greedy decoding")
    add_flag(group, "--temperature", type=float, help=stored)
    add_flag(group, "--top_k", type=int, help=f"for sampling or contrastive search; {stored}")
    add_flag(group, "--top_p", type=float, help=stored)
    add_flag(group, "--num_beams", type=at_least(1), default=1, help="above 1: beam search")
    add_flag(group, "--length_penalty", type=float, help=f"for beam search; {stored}")
    add_flag(group, "--penalty_alpha", type=float, help="with --top_k: contrastive search")
    add_flag(group, "--num_return_sequences", type=at_least(1), default=1, help="samples or beams for each prompt")
    add_flag(group, "--repetition_penalty", type=float, help=f"1 for none; {stored}")
    add_flag(group, "--bad_words", nargs="+", metavar="TEXT", help="never written, with a space before them or without")
    add_flag(
        group, "--generation_config", metavar="JSON", help="other settings of transformers'; null switches one off"
    )


def check_decoding_flags(args: argparse.Namespace) -> None:
    samples, beams, contrasts = args.do_sample, args.num_beams > 1, bool(args.penalty_alpha)
    rules = (
        (samples + beams + contrasts <= 1, "--do_sample, --num_beams and --penalty_alpha exclude each other"),
        (samples or args.temperature in (None, 1), "--temperature needs --do_sample"),
        (samples or args.top_p in (None, 1), "--top_p needs --do_sample"),
        (samples or contrasts or args.top_k is None, "--top_k needs --do_sample or --penalty_alpha"),
        (samples or beams or args.num_return_sequences == 1, "--num_return_sequences needs --do_sample or --num_beams"),
        (beams or args.length_penalty is None, "--length_penalty needs --num_beams"),
        (all(map(str.strip, args.bad_words or ())), "one of the --bad_words is empty"),
    )
    if message := first_broken(*rules):
        raise OptionError(message)
    _given_settings(args)

    def given(value: Any) -> Any:
        return 1.0 if value is None else value

    # Each record refuses its own bad values.
    Sampling(given(args.temperature), args.top_k, given(args.top_p))
    Penalties(given(args.repetition_penalty))
    if beams:
        BeamSearch(args.num_beams, args.num_return_sequences, given(args.length_penalty))
    if contrasts:
        ContrastiveSearch(args.top_k or 0, args.penalty_alpha)


def flagged_strategy(args: argparse.Namespace, tokenizer: Any, checkpoint: Checkpoint, plain: bool = False) -> Strategy:
    """With `plain`, only the checkpoint's settings for sampling count, and none of its penalties."""
    stored, given = stored_settings(checkpoint), _given_settings(args)
    if plain:
        stored = Settings({name: stored.values[name] for name in _OF_SAMPLING if stored.has(name)}, stored.source)
    values = without_custom_entries(stored.values, stored) | given | {name: getattr(args, name) for name in WAYS}
    values |= {name: value for name in _OR_OF_THE_CHECKPOINT if (value := getattr(args, name)) is not None}
    if args.bad_words:
        texts = [space + word for word in args.bad_words for space in ("", " ")]
        values["bad_words_ids"] = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    source = f"{stored.source} with --generation_config" if given else stored.source
    return read_strategy(Settings(values, source), args.seed)


def _given_settings(args: argparse.Namespace) -> dict[str, Any]:
    try:
        values = {} if args.generation_config is None else json.loads(args.generation_config)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise OptionError("""--generation_config must be a JSON object, such as '{"no_repeat_ngram_size": 3}'""")
    for name in sorted(values.keys() & {*WAYS, *LENGTHS, *TOKEN_IDS, *OF_THE_API, *EXTRA_OUTPUTS}):
        advice = f"; use --{name}" if hasattr(args, name) else ""
        raise OptionError(f"--generation_config cannot set {name}{advice}")
    return values
