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
    Refusal(
        "decoding is greedy or sampled; other searches and word lists are not implemented",
        {
            "num_beams": _number(1),
            "penalty_alpha": {"type": float, "default": None},
            "bad_words": _WORDS,
            "force_words": _WORDS,
            "assistant_model": _TEXT,
        },
    ),
    Refusal("adapters are not loaded; merge the adapter into the weights", {"peft_model": _TEXT}),
    Refusal(
        "prompts come from --prompt or --chat_template",
        {
            "book_source": _SWITCH,
            "input_embeds": _SWITCH,
            "dataset_name": _TEXT,
            "column_name": _TEXT,
            "dataset_max_samples": _number(-1),
            "run_partial_dataset": _SWITCH,
            "simulate_dyn_prompt": _WORDS,
        },
    ),
    Refusal("that file is a pickle, and pickles are never loaded", {"mlcommons_dataset": _TEXT}),
    Refusal("there is no flex attention; use --use_flash_attention", {"use_flex_attention": _SWITCH}),
    Refusal(
        "attention runs on the whole batch", {"attn_batch_split": _number(1), "decode_attn_batch_split": _number(1)}
    ),
    Refusal(
        "the compiler's limits and specialisation are set for these models",
        {
            "cache_size_limit": _number(None),
            "dynamo_specialize_float": _SWITCH,
            "dynamo_allow_unspec_int_on_nn_module": {"action": "store_true", "default": True},
        },
    ),
    Refusal(
        "there is no built-in profiler",
        {
            "profiling_warmup_steps": _number(0),
            "profiling_steps": _number(0),
            "profiling_record_shapes": _SWITCH,
            "profile_whole_sequences": _SWITCH,
        },
    ),
    Refusal(
        "quantisation is FP8, by QUANT_CONFIG, or a GPTQ checkpoint",
        {
            "load_quantized_model_with_autoawq": _SWITCH,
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
