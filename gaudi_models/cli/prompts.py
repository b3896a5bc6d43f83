"""The prompt and decoding flags of `generate`, which `trace` and `triage` read too."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.cli.parsing import add_flag, add_switch, at_least
from gaudi_models.errors import OptionError
from gaudi_models.generation.text import pad_token_id, read_conversation, render_chat, stop_token_ids
from gaudi_models.options import Sampling

if TYPE_CHECKING:
    from gaudi_models.generation.measure import TextJob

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

    group = parser.add_argument_group("decoding")
    add_flag(group, "--max_new_tokens", type=at_least(1), default=max_new_tokens, help="default: %(default)s")
    add_flag(group, "--ignore_eos", action=argparse.BooleanOptionalAction, default=True, help="run past EOS")
    add_switch(group, "--do_sample", "sample, in place of greedy decoding")
    add_flag(group, "--temperature", type=float, default=1.0)
    add_flag(group, "--top_k", type=int)
    add_flag(group, "--top_p", type=float, default=1.0)
    add_flag(group, "--num_return_sequences", type=at_least(1), default=1, help="samples for each prompt")


class Prompts:
    """Refuses bad flags when it is made, which is before any model is fetched."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._sampling = args, _sampling(args)
        if args.chat_template and (args.prompt or args.use_chat_template):
            raise OptionError("--chat_template holds the whole prompt; leave out --prompt and --use_chat_template")
        if args.prompt and not all(args.prompt):
            raise OptionError("--prompt is empty: there is nothing to continue")
        self._conversation = read_conversation(Path(args.chat_template)) if args.chat_template else None

    def job(self, tokenizer: Any, checkpoint: Checkpoint, drop_graphs: bool = False) -> "TextJob":
        from gaudi_models.generation.measure import TextJob

        args = self._args
        return TextJob(
            prompts=self._texts(tokenizer),
            templated=bool(self._conversation or args.use_chat_template),
            batch_size=args.batch_size,
            copies=args.num_return_sequences,
            max_input_tokens=max(args.max_input_tokens, 0),
            max_new_tokens=args.max_new_tokens,
            pad_token_id=pad_token_id(tokenizer, checkpoint),
            stop_token_ids=() if args.ignore_eos else stop_token_ids(tokenizer, checkpoint),
            sampling=self._sampling,
            drop_graphs=drop_graphs,
        )

    def _texts(self, tokenizer: Any) -> list[str]:
        args = self._args
        texts = args.prompt or list(DEFAULT_PROMPTS[: args.batch_size])
        if self._conversation:
            texts = [render_chat(tokenizer, self._conversation)]
        elif args.use_chat_template:
            texts = [render_chat(tokenizer, [{"role": "user", "content": text}]) for text in texts]
        return [texts[index % len(texts)] for index in range(max(args.batch_size, len(texts)))]


def _sampling(args: argparse.Namespace) -> Sampling | None:
    if args.do_sample:
        return Sampling(args.temperature, args.top_k, args.top_p, args.seed)
    for name, default in (("temperature", 1.0), ("top_k", None), ("top_p", 1.0), ("num_return_sequences", 1)):
        if getattr(args, name) != default:
            raise OptionError(f"--{name} needs --do_sample")
    return None
