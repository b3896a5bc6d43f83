"""optimum-habana's flags that are not honoured. Each parses, and any value but its default is refused."""

import argparse
from typing import Any, NamedTuple

from gaudi_models.cli.parsing import add_flag
from gaudi_models.errors import OptionError

Settings = dict[str, Any]

_SWITCH: Settings = {"action": "store_true", "default": False}
_TEXT: Settings = {"default": None}
_WORDS: Settings = {"nargs": "+", "default": None}


def _number(default: int | None) -> Settings:
    return {"type": int, "default": default}


class Refusal(NamedTuple):
    reason: str
    flags: dict[str, Settings]


REFUSALS = (
    Refusal("constrained beam search is not implemented", {"force_words": _WORDS}),
    Refusal("assisted decoding is not implemented", {"assistant_model": _TEXT}),
    Refusal("no book is downloaded; give a long text with --prompt_file", {"book_source": _SWITCH}),
    Refusal("that file is a pickle, and pickles are never loaded", {"mlcommons_dataset": _TEXT}),
    Refusal("there is no flex attention; use --use_flash_attention", {"use_flex_attention": _SWITCH}),
    Refusal(
        "the compiler's limits and specialisation are set for these models",
        {
            "cache_size_limit": _number(None),
            "dynamo_specialize_float": _SWITCH,
            "dynamo_allow_unspec_int_on_nn_module": {"action": "store_true", "default": True},
        },
    ),
    Refusal(
        "quantisation is FP8, by QUANT_CONFIG, or a pre-quantised checkpoint",
        {
            "load_quantized_model_with_inc": _SWITCH,
            "local_quantized_inc_model_path": _TEXT,
            "quantize_with_bnb": _SWITCH,
            "save_quantized_model_with_inc": _SWITCH,
            "saved_model_path": {"default": "inc_quantized_model"},
            "pt2e_path": _TEXT,
            "pt2e_save": _SWITCH,
            "pt2e_quant_dtype": {"default": "fp8_143"},
        },
    ),
    Refusal(
        "weights stay on the device; spread a large model with --world-size",
        {"disk_offload": _SWITCH, "const_serialization_path": _TEXT, "csp": _TEXT},
    ),
)


def add_refused(parser: argparse.ArgumentParser) -> None:
    for refusal in REFUSALS:
        for name, settings in refusal.flags.items():
            add_flag(parser, f"--{name}", help=argparse.SUPPRESS, **settings)


def refuse_unsupported(args: argparse.Namespace) -> None:
    for refusal in REFUSALS:
        for name, settings in refusal.flags.items():
            if getattr(args, name) != settings["default"]:
                raise OptionError(f"--{name} is not supported: {refusal.reason}")
