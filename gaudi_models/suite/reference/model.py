"""Loading transformers' own model, whole or one layer at a time."""

import contextlib
import copy
import math
import resource
import sys
from pathlib import Path
from typing import Any

import psutil
import torch

from gaudi_models.base.files import as_libraries_read
from gaudi_models.errors import CheckpointError, require_extra
from gaudi_models.inputs.adapters import CONFIG_FILE, Adapter
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.placement import require_places
from gaudi_models.inputs.transformers_compat import is_version_4, loading_arguments, transformers_config
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.reference.gptq import dequantized
from gaudi_models.suite.results import NotRun
from gaudi_models.suite.samples.specs import ModelSpec
from gaudi_models.suite.store.formats import Origin

_CAPPED = "capped"
_HEADROOM = 1.5  # for loading, activations and logits
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def origin(spec: ModelSpec, checkpoint: Checkpoint, method: str, **software: str) -> Origin:
    import transformers

    versions = {"transformers": transformers.__version__, "torch": str(torch.__version__)}
    return Origin(spec.provenance, checkpoint.fingerprint(), method, versions | software)


def fits_in_memory(checkpoint: Checkpoint) -> bool:
    per_word = 32 // checkpoint.gptq.bits if checkpoint.gptq else 1
    sizes = {name: math.prod(checkpoint.shape(name)) for name in checkpoint.tensor_files}
    values = sum(size * (per_word if name.endswith(".qweight") else 1) for name, size in sizes.items())
    return 4 * values * _HEADROOM < _available_memory()


def _available_memory() -> int:
    used = psutil.Process().memory_info()
    limits = [psutil.virtual_memory().available]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()) - used.rss)
    for kind, taken in ((resource.RLIMIT_DATA, getattr(used, "data", used.rss)), (resource.RLIMIT_AS, used.vms)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(limit - taken)
    return min(limits)


def load_reference(
    checkpoint: Checkpoint,
    dtype: torch.dtype = torch.float32,
    attention: str = "sdpa",
    by_layer: bool = False,
    adapter: str = "",
) -> Any:
    import transformers
    from accelerate import init_empty_weights

    transformers.utils.logging.disable_progress_bar()
    checkpoint = DecoderCheckpoint(checkpoint.folder)
    config = transformers_config(checkpoint)
    if attention == "sdpa" and getattr(config, "attn_logit_softcapping", None):
        transformers.AttentionInterface.register(attention := _CAPPED, _capped_attention)
        transformers.AttentionMaskInterface.register(_CAPPED, transformers.masking_utils.eager_mask)
    if is_version_4() and config.model_type == "qwen2_moe":
        _borrow_mixtrals_router_loss()
    arguments = loading_arguments(dtype, attention)
    if by_layer and adapter:
        raise CheckpointError(f"{checkpoint.folder} does not fit in memory in float32, which PEFT's reference needs")
    with init_empty_weights(include_buffers=False):
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), **arguments)
    _respell(model, checkpoint)
    # transformers would drop a weight that has no place, and only warn.
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    require_places(checkpoint, model.named_parameters(remove_duplicate=False), ignored)
    if by_layer or checkpoint.gptq or checkpoint.stores_fused_qkv:
        _read_weights(model, checkpoint, dtype, by_layer)
        model = _adapted(model, adapter)
    else:
        # transformers would fill a missing weight with random numbers, and only warn.
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.plain_folder, config=config, use_safetensors=True, output_loading_info=True, **arguments
        )
        if missing := sorted(report["missing_keys"]):
            raise CheckpointError(f"{checkpoint.folder}: the weight {missing[0]} is missing")
        _respell(model := _adapted(model, adapter), checkpoint)
    model.generation_config = transformers.GenerationConfig()  # no penalties, sampling or EOS of the checkpoint's
    return model.eval().requires_grad_(False)


def _capped_attention(module: Any, q: Any, k: Any, v: Any, mask: Any, **keywords: Any) -> tuple[torch.Tensor, None]:
    """transformers' SDPA has no soft cap, so the family's eager attention stands in, with fp32 scores."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return eager(module, q.float(), k.float(), v.float(), mask, **keywords)[0].to(q.dtype), None


def _borrow_mixtrals_router_loss() -> None:
    """The same sum. In transformers 4, Qwen2-MoE's own asks for a device's index, which a CPU lacks."""
    from transformers.models.mixtral import modeling_mixtral
    from transformers.models.qwen2_moe import modeling_qwen2_moe

    modeling_qwen2_moe.load_balancing_loss_func = modeling_mixtral.load_balancing_loss_func


def _adapted(model: Any, adapter: str) -> Any:
    import transformers

    if not adapter:
        return model
    require_extra("peft", "the reference for an adapter")
    import peft

    model.generation_config = transformers.GenerationConfig()
    folder = str(as_libraries_read(Path(adapter)))
    adapted = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
    # Only this call reports the tensors that PEFT left out, or left at their first values.
    report = adapted.load_adapter(folder, adapted.active_adapter, torch_device="cpu")
    if adapted.active_peft_config.is_prompt_learning:
        Adapter(Path(adapter)).prefix()
    elif names := sorted([*report.unexpected_keys, *report.missing_keys]):
        raise CheckpointError(f"{adapter}: the tensors and {CONFIG_FILE} do not agree about {names[0]}")
    if not adapted.active_peft_config.is_prompt_learning:
        return adapted.merge_and_unload()
    if is_version_4() and model.config.model_type == "gemma2":
        raise NotRun(
            "PEFT on transformers 4 gets Gemma 2's prefix wrong past the sliding window, so it is no reference"
        )
    return adapted


def _respell(model: Any, checkpoint: DecoderCheckpoint) -> None:
    """Lists each module under its usual name. transformers' code still finds it under the family's own."""
    for module in list(model.modules()):
        for own, usual in checkpoint.config.spellings:
            if own in module._modules:
                vars(module)[own] = module._modules[usual] = module._modules.pop(own)


def _read_weights(model: Any, checkpoint: DecoderCheckpoint, dtype: torch.dtype, by_layer: bool) -> None:
    """With `by_layer`, each decoder layer is read just before it runs, and dropped right after."""

    def load(module: torch.nn.Module, prefix: str) -> None:
        names = [name for name, _ in module.named_parameters()]
        module.load_state_dict({name: _stored(checkpoint, f"{prefix}.{name}", dtype) for name in names}, assign=True)

    def drop(layer: torch.nn.Module, *_: Any) -> None:
        layer.to("meta")

    load(model.model.embed_tokens, "model.embed_tokens")
    load(model.model.norm, "model.norm")
    if {"lm_head.weight", "lm_head.qweight"} & checkpoint.tensor_files.keys() or not model.config.tie_word_embeddings:
        load(model.lm_head, "lm_head")
    else:
        model.lm_head.weight = model.model.embed_tokens.weight
    for index, layer in enumerate(model.model.layers):
        if not by_layer:
            load(layer, f"model.layers.{index}")
            continue
        layer.register_forward_pre_hook(lambda layer, _, index=index: load(layer, f"model.layers.{index}"))
        layer.register_forward_hook(drop)


def _stored(checkpoint: DecoderCheckpoint, name: str, dtype: torch.dtype) -> torch.Tensor:
    """Translates between transformers 4's module per expert and transformers 5's stacked experts."""
    mlp, is_expert, rest = name.partition(".experts.")
    if (linear := name.removesuffix(".weight")) + ".qweight" in checkpoint.tensor_files:
        return dequantized(checkpoint, linear).to(dtype)
    if name in checkpoint.tensor_files or not is_expert:
        return checkpoint.read(name).to(dtype)
    if rest in ("gate_up_proj", "down_proj"):
        parts = ("gate_proj", "up_proj") if rest == "gate_up_proj" else (rest,)
        experts = range(checkpoint.shape(f"{mlp}.gate.weight")[0])
        names = [f"{mlp}.experts.{expert}.{part}.weight" for expert in experts for part in parts]
        rows = [_stored(checkpoint, each, dtype) if checkpoint.gptq else checkpoint.read(each) for each in names]
        return torch.cat(rows).unflatten(0, (len(experts), -1)).to(dtype)
    expert, projection, _ = rest.split(".")
    index = (slice(int(expert), int(expert) + 1),)
    if projection == "down_proj":
        return checkpoint.read(f"{mlp}.experts.down_proj", index)[0].to(dtype)
    return checkpoint.read(f"{mlp}.experts.gate_up_proj", index)[0].chunk(2)[projection == "up_proj"].to(dtype)
