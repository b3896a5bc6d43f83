"""From `from_pretrained`'s keywords to a loaded model."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaudi_models.base.flags import OPTION_FLAGS, options_of
from gaudi_models.base.fp8_config import read_fp8_config
from gaudi_models.base.options import RunOptions
from gaudi_models.devices.choosing import resolve_device
from gaudi_models.devices.mode import set_mode
from gaudi_models.errors import OptionError, spelling_hint
from gaudi_models.inputs.adapters import Adapter
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint

if TYPE_CHECKING:
    from gaudi_models.api.model import CausalLM

_ATTENTION = ("eager", "sdpa", "flash_attention_2")
_OPTIONS = sorted(OPTION_FLAGS.keys() - {"use_kv_cache", "input_embeds", "plain_ops", "force_static_compile"})
_OWN = (
    *("device", "dtype", "torch_dtype", "attn_implementation", "use_flash_attention", "flash_attention_causal_mask"),
    *("revision", "token", "peft_model", "quant_config", "tensor_parallel"),
)
# Those that a config.json often leaves out.
_CONFIG_KEYS = (
    *("fused_qkv", "use_fused_rope", "use_fused_rms_norm", "attention_dropout", "rope_scaling", "sliding_window"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "use_cache", "pad_token_id"),
    "resid_pdrop",
)


def open_model(name_or_path: str, keywords: dict[str, Any]) -> "CausalLM":
    checkpoint = DecoderCheckpoint.find(name_or_path, keywords.get("revision"), keywords.get("token"))
    changes = {name: value for name, value in keywords.items() if name not in (*_OWN, *_OPTIONS)}
    known = [*_OWN, *_OPTIONS, *_CONFIG_KEYS, *checkpoint.settings]
    for name in sorted(changes.keys() - known):
        raise OptionError(f"from_pretrained takes no keyword {name!r}{spelling_hint(name, known)}")
    checkpoint.override(changes)
    options = _run_options(keywords, checkpoint).with_plain_ops(checkpoint.config.plain_ops)
    if options.on_gaudi:
        set_mode(options)  # before torch is imported, unless the caller has done that

    from gaudi_models.api.model import CausalLM
    from gaudi_models.runtime.opening import open_backend
    from gaudi_models.runtime.parallel.group import RankGroup, join_ranks

    backend = open_backend(options)
    return CausalLM(checkpoint, backend, join_ranks(backend) if keywords.get("tensor_parallel") else RankGroup())


def _run_options(keywords: dict[str, Any], checkpoint: DecoderCheckpoint) -> RunOptions:
    dtype, settings = keywords.get("dtype") or keywords.get("torch_dtype") or "float32", checkpoint.settings
    dtype = settings.get("dtype") or settings.get("torch_dtype") or "float32" if dtype == "auto" else dtype
    if (implementation := keywords.get("attn_implementation") or "eager") not in _ATTENTION:
        raise OptionError(f"attn_implementation {implementation!r} is not one of {', '.join(_ATTENTION)}")
    adapter, quant_config = keywords.get("peft_model"), keywords.get("quant_config")
    fp8 = read_fp8_config(Path(quant_config).expanduser()) if quant_config else None
    if fp8 and fp8.measures:
        raise OptionError(f"{quant_config} measures for FP8, which only `gaudi-models generate` and `eval` do")
    return options_of(
        {name: keywords[name] for name in (*_OWN, *_OPTIONS) if name in keywords},
        device=resolve_device(str(keywords.get("device") or "auto").removesuffix(":0")),
        dtype=str(dtype).removeprefix("torch."),
        adapter=str(Adapter.find(os.fspath(adapter), keywords.get("token")).folder) if adapter else "",
        fp8=fp8,
    )
