"""Between `RunOptions` and the flags of `generate`, whose names `from_pretrained` takes as keywords."""

from collections.abc import Mapping
from typing import Any

from gaudi_models.base.options import EMULATED, RunOptions
from gaudi_models.errors import OptionError

# Each of these flags holds the value of one field.
OPTION_FLAGS = {
    **{name: name for name in ("hpu_mode", "emulated_card", "emulated_release", "plain_ops", "input_embeds")},
    **{name: name for name in ("use_kv_cache", "reuse_cache", "bucket_size", "bucket_internal", "trim_logits")},
    "use_hpu_graphs": "graphs",
    "limit_hpu_graphs": "limit_graphs",
    "torch_compile": "compile",
    "force_static_compile": "static_compile",
    "attn_softmax_bf16": "softmax_bf16",
    "flash_attention_recompute": "recompute",
    "flash_attention_fast_softmax": "fast_softmax",
    "flash_attention_fp8": "flash_fp8",
    "attn_batch_split": "batch_split",
    "decode_attn_batch_split": "decode_batch_split",
}
UNFLAGGED = RunOptions(use_kv_cache=False, trim_logits=False)  # A bare command line gives these options.


def options_of(flags: Mapping[str, Any], **fields: Any) -> RunOptions:
    """`fields` are those that the caller has worked out itself, such as the device and the files."""
    flash = flags.get("use_flash_attention") or flags.get("attn_implementation") not in (None, "", "eager")
    if (causal := flags.get("flash_attention_causal_mask")) and not flash:
        raise OptionError("--flash_attention_causal_mask needs --use_flash_attention")
    given = {field: flags[name] for name, field in OPTION_FLAGS.items() if flags.get(name) is not None}
    return RunOptions(attention="flash_causal" if causal else "flash" if flash else "eager", **given | fields)


def flags_of(options: RunOptions) -> dict[str, Any]:
    """Returns each flag's value, which is false where the flag is to be left out."""
    values = {name: getattr(options, field) for name, field in OPTION_FLAGS.items()}
    changed = {name: value for name, value in values.items() if value != getattr(UNFLAGGED, OPTION_FLAGS[name])}
    return {
        "device": options.device,
        "bf16": options.dtype == "bfloat16",
        "dtype": options.dtype == "float16" and options.dtype,
        "quant_config": options.fp8 and options.fp8.source,
        "peft_model": options.adapter,
        "use_flash_attention": options.attention != "eager",
        "flash_attention_causal_mask": options.attention == "flash_causal",
        **{name: value for name, value in changed.items() if options.device == EMULATED or "emulated" not in name},
    }
