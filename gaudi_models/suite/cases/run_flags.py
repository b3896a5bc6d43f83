"""The flags of `generate` with which a user runs a model, and the case that stands for them."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from gaudi_models.base.flags import OPTION_FLAGS, UNFLAGGED, options_of
from gaudi_models.base.fp8_config import read_fp8_config
from gaudi_models.base.options import DTYPES, FUSED_OPS, RunOptions
from gaudi_models.errors import OptionError, spelling_hint
from gaudi_models.inputs.adapters import Adapter
from gaudi_models.suite.cases.case import AXES, Case
from gaudi_models.suite.samples.specs import ModelSpec

_SWITCH = {"action": "store_true"}
RUN_FLAGS: dict[str, dict[str, Any]] = {
    **{f"--{name}": _SWITCH for name, field in OPTION_FLAGS.items() if getattr(UNFLAGGED, field) is False},
    **dict.fromkeys(("--bf16", "--use_flash_attention", "--flash_attention_causal_mask"), _SWITCH),
    **{flag: {"type": int} for flag in ("--bucket_size", "--attn_batch_split", "--decode_attn_batch_split")},
    "--dtype": {"choices": DTYPES},
    "--plain_ops": {"nargs": "+", "choices": FUSED_OPS},
    "--quant_config": {},
    "--peft_model": {},
}


class FlagParser(argparse.ArgumentParser):
    """Reads flags that are not on a command line. It takes their names with underscores or hyphens."""

    def __init__(self, flags: Mapping[str, Mapping[str, Any]]) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self._flags = flags
        for flag, settings in flags.items():
            self.add_argument(flag, **settings)

    def read(self, words: Sequence[str], into: argparse.Namespace | None = None) -> argparse.Namespace:
        for flag in filter(None, map(flag_in, words)):
            if flag not in self._flags:
                raise OptionError(f"{flag} is not a flag that is taken here{spelling_hint(flag, self._flags)}")
        return self.parse_args([(flag := flag_in(word)) + word[len(flag) :] for word in words], into)

    def error(self, message: str) -> NoReturn:
        raise OptionError(message.removeprefix("argument "))


def flag_in(word: str) -> str:
    """Returns the flag that the word names, spelt with underscores. It is empty for a value."""
    return "--" + word[2:].partition("=")[0].replace("-", "_") if word.startswith("--") else ""


@cache
def flagged_options(words: tuple[str, ...], device: str) -> RunOptions:
    flags = FlagParser(RUN_FLAGS).read(words)
    if flags.bf16 and flags.dtype not in (None, "bfloat16"):
        raise OptionError(f"--bf16 contradicts --dtype {flags.dtype}")
    fp8 = read_fp8_config(Path(flags.quant_config).expanduser()) if flags.quant_config else None
    if fp8 and fp8.measures:
        raise OptionError(f"{flags.quant_config} measures for FP8; name the config that quantises")
    return options_of(
        vars(flags),
        device=device,
        dtype=flags.dtype or ("bfloat16" if flags.bf16 else "float32"),
        bucket_size=max(flags.bucket_size or 0, 0),
        plain_ops=tuple(flags.plain_ops or ()),
        fp8=fp8,
        adapter=str(Adapter.find(flags.peft_model, None).folder) if flags.peft_model else "",
    )


def flagged_case(spec: ModelSpec, device: str) -> Case:
    """Returns the nearest cell of the matrix. It gives the id, while the flags themselves give the options."""
    options = flagged_options(spec.run_flags, device)
    graphs = "decode_graphs" if options.limit_graphs else "graphs" if options.graphs else ""
    fp8 = options.fp8.scale_method if options.fp8 and options.fp8.scale_method in AXES["fp8"] else ""
    return Case(
        spec,
        options.attention,
        options.reuse_cache,
        "internal" if options.bucket_internal else "external" if options.bucket_size else "none",
        dtype=options.dtype,
        fast_path=graphs or ("compile" if options.compile else ""),
        trim_logits=options.trim_logits,
        softmax="fast" if options.fast_softmax else "bf16" if options.softmax_bf16 else "",
        recompute=options.recompute and options.attention != "eager",
        fused_ops=not options.plain_ops,
        fp8=fp8,
        flash_fp8=bool(fp8) and options.flash_fp8,
        input_embeds=options.input_embeds,
        batch_split=max(options.batch_split, options.decode_batch_split) > 1,
    )


def options_for(case: Case, device: str) -> RunOptions:
    """Returns the options of the user's flags if the case stands for those, and otherwise the matrix's."""
    usual = case.options(device)
    if not case.spec.run_flags:
        return usual
    anywhere = replace(case, world_size=1, workload="mixed", hpu_mode="", emulated_card="", size=None, eval_rows=0)
    if anywhere != flagged_case(case.spec, usual.device):
        return usual
    flagged = flagged_options(case.spec.run_flags, usual.device)
    return replace(flagged, hpu_mode=usual.hpu_mode, emulated_card=usual.emulated_card)
