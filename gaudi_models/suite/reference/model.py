"""Loading transformers' own model, whole or one layer at a time."""

import contextlib
import logging
import resource
import shutil
import sys
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator
from itertools import filterfalse
from pathlib import Path
from typing import Any

import psutil
import torch

from gaudi_models.base.files import require_plain_utf8
from gaudi_models.errors import CheckpointError, require_extra
from gaudi_models.inputs.adapters import CONFIG_FILE, IDLE_COPY, Adapter
from gaudi_models.inputs.architecture import blocks_of
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.placement import load_model
from gaudi_models.inputs.transformers_compat import is_version_4, lay_out_as_linears, loading_arguments
from gaudi_models.suite.reference.formats import decoded
from gaudi_models.suite.results import NotRun
from gaudi_models.suite.samples.specs import ModelSpec
from gaudi_models.suite.store.formats import Origin

_CAPPED = "capped"
# transformers 4 calls Mixtral's modules so. FP8's points, gradients and traces go by the usual names.
_MIXTRAL_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_HEADROOM = 1.5  # for loading, activations and logits
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def origin(spec: ModelSpec, checkpoint: Checkpoint, method: str, **software: str) -> Origin:
    import transformers

    versions = {"transformers": transformers.__version__, "torch": str(torch.__version__)}
    return Origin(spec.provenance, checkpoint.fingerprint(), method, versions | software)


def fits_in_memory(checkpoint: Checkpoint) -> bool:
    return 4 * checkpoint.architecture.weight_count * _HEADROOM < _available_memory()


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
    """`by_layer` leaves the layers on disk. A model that has no SDPA runs its eager attention."""
    import transformers

    if by_layer and adapter:
        raise CheckpointError(f"{checkpoint.folder} does not fit in memory in float32, which PEFT's reference needs")
    # Our own models' view of a checkpoint renames its tensors.
    plain = decoded(checkpoint if type(checkpoint) is Checkpoint else Checkpoint(checkpoint.folder))
    config, chosen = plain.architecture.text_config, None if attention == "sdpa" else attention
    if attention == "sdpa" and getattr(config, "attn_logit_softcapping", None):
        transformers.AttentionInterface.register(chosen := _CAPPED, _capped_attention)
        transformers.AttentionMaskInterface.register(_CAPPED, transformers.masking_utils.eager_mask)
    if is_version_4() and config.model_type == "qwen2_moe":
        _borrow_mixtrals_router_loss()
    model = _adapted((_offloaded if by_layer else load_model)(plain, **loading_arguments(dtype, chosen)), adapter)
    if config.model_type == "mixtral":
        _respell(model)
    if dtype != torch.float32 and not by_layer:
        lay_out_as_linears(model)
    model.generation_config = transformers.GenerationConfig()
    model.max_positions = plain.max_positions
    return model.eval().requires_grad_(False)


def _offloaded(checkpoint: Checkpoint, **arguments: Any) -> Any:
    """Each layer is read just before it runs, and dropped right after."""
    checkpoint.require_places()  # transformers does not check the shape of a weight that stays on disk.
    skeleton = checkpoint.architecture.skeleton
    places = dict(_places(skeleton, "", blocks_of(skeleton)))
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)  # It warns of what is asked for here.
    folder = tempfile.mkdtemp(prefix="gaudi-models-offload-")  # for the weights that transformers converts
    try:
        model = load_model(checkpoint, device_map=places, offload_folder=folder, **arguments)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(model, shutil.rmtree, folder, ignore_errors=True)
    _unmap(weight for weight in model.parameters() if not weight.is_meta)
    for block in blocks_of(model).values():
        _read_as_one(block)
    return model


def _places(module: torch.nn.Module, prefix: str, layers: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields a device map that has the layers on disk, and all else in memory."""
    yield from ((prefix + name, "cpu") for name in module.state_dict() if "." not in name)
    for name, child in module.named_children():
        if any(layer.startswith(f"{prefix}{name}.") for layer in layers):
            yield from _places(child, f"{prefix}{name}.", layers)
        else:
            yield prefix + name, "disk" if prefix + name in layers else "cpu"


def _read_as_one(block: torch.nn.Module) -> None:
    """accelerate reads a weight when its own module is called, but layers and our hooks use weights directly too."""
    from accelerate.hooks import remove_hook_from_module
    from accelerate.utils import has_offloaded_params

    hooks: dict[Any, Any] = {module: module._hf_hook for module in block.modules() if has_offloaded_params(module)}
    remove_hook_from_module(block, recurse=True)
    for hook in hooks.values():
        hook.tied_params_map = {}  # It knows tied weights by their address, which another weight may come to have.

    def read(*_: Any) -> None:
        for module, hook in hooks.items():
            hook.pre_forward(module)
            _unmap(module.parameters(recurse=False))

    def drop(*_: Any) -> None:
        for module, hook in hooks.items():
            hook.post_forward(module, None)

    block.register_forward_pre_hook(read)
    block.register_forward_hook(drop)


def _unmap(weights: Iterable[torch.nn.Parameter]) -> None:
    """A weight that needs no conversion is a view, which keeps its whole file mapped."""
    for weight in weights:
        weight.data = weight.data.clone()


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
    require_plain_utf8([Path(adapter, CONFIG_FILE)])
    rows = model.get_input_embeddings().num_embeddings
    if (resized := Adapter(Path(adapter)).vocab_size(rows)) != rows:
        model.resize_token_embeddings(resized, mean_resizing=False)
    adapted = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    # Only this call reports the tensors that PEFT left out, or left at their first values.
    report = adapted.load_adapter(adapter, adapted.active_adapter, torch_device="cpu")
    if adapted.active_peft_config.is_prompt_learning:
        Adapter(Path(adapter)).prefix()
    elif names := sorted([*filterfalse(IDLE_COPY.search, report.unexpected_keys), *report.missing_keys]):
        raise CheckpointError(f"{adapter}: the tensors and {CONFIG_FILE} do not agree about {names[0]}")
    if not adapted.active_peft_config.is_prompt_learning:
        return adapted.merge_and_unload()
    if is_version_4() and model.config.model_type == "gemma2":
        raise NotRun(
            "PEFT on transformers 4 gets Gemma 2's prefix wrong past the sliding window, so it is no reference"
        )
    return adapted


def _respell(model: Any) -> None:
    """Lists each module under its usual name. transformers' code still finds it under the family's own."""
    for module in list(model.modules()):
        for own, usual in _MIXTRAL_NAMES.items():
            if own in module._modules:
                vars(module)[own] = module._modules[usual] = module._modules.pop(own)
