"""Loading transformers' model so that each stored tensor has a place, and each place a tensor.

Left to itself, transformers drops a stray weight and draws a missing one at random, with only a warning.
"""

import atexit
import contextlib
import json
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from gaudi_models.errors import CheckpointError, first_line, is_out_of_memory
from gaudi_models.inputs.architecture import largest_setting, quietly
from gaudi_models.inputs.hub import cache_folder

if TYPE_CHECKING:
    from torch import Tensor

    from gaudi_models.inputs.checkpoint import Checkpoint

RECOMPUTED = re.compile(r"(^|\.)rotary_emb\.")  # Old checkpoints hold tables that follow from the config.
_OF_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_QKV = ("q_proj", "k_proj", "v_proj")
_views: dict[tuple[Path, str], Path] = {}  # by folder and fingerprint


def no_place(checkpoint: "Checkpoint", strays: Sequence[str]) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint.folder}: config.json has no place for {len(strays)} of the stored tensors, such as "
        f"{strays[0]}; correct config.json, or remove them from the weights"
    )


def load_model(checkpoint: "Checkpoint", config: Any = None, **arguments: Any) -> Any:
    """Returns transformers' model of a checkpoint. `arguments` are those of `from_pretrained`."""
    _require_numbered_experts(checkpoint, checkpoint.tensor_files)
    return _loaded(checkpoint, _view(checkpoint), config, use_safetensors=True, **arguments)


def require_agreement(checkpoint: "Checkpoint", digest: str) -> None:
    """Raises as `load_model` would, and reads no weight. `digest` covers the config and the tensors' shapes."""

    mark = cache_folder() / "agreements-1" / digest  # It saves the seconds that importing a model takes.
    # A reference for another format has always been made from the decoded weights, which were checked then.
    if mark.exists() or (checkpoint.quantization and not checkpoint.gptq):
        return
    import torch

    tensors = {name: torch.empty(shape, device="meta") for name, shape in _plain_shapes(checkpoint).items()}
    _require_numbered_experts(checkpoint, tensors)
    tensors = _unfused(tensors, _fused(checkpoint, tensors))
    # Some models of transformers 4 cannot draw first values for weights that hold no data.
    with patch.object(checkpoint.architecture.model_class, "_initialize_missing_keys", create=True):
        _loaded(checkpoint, None, None, state_dict=tensors, device_map={"": "meta"})
    with contextlib.suppress(OSError):
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def _loaded(checkpoint: "Checkpoint", folder: Path | None, config: Any, **arguments: Any) -> Any:
    import transformers

    architecture = checkpoint.architecture
    model_class, config = architecture.model_class, config or architecture.config()
    # No penalty, sampling or EOS of the checkpoint's applies.
    arguments |= {"generation_config": transformers.GenerationConfig(), "ignore_mismatched_sizes": True}
    arguments["use_kernels"] = False  # transformers would fetch code from the hub to stand in for its own.
    try:
        with quietly():
            model, report = model_class.from_pretrained(folder, config=config, output_loading_info=True, **arguments)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise CheckpointError(f"{checkpoint.folder}: transformers cannot load it ({first_line(error)})") from error
    if strays := sorted(name for name in report["unexpected_keys"] if not _is_harmless(name, model)):
        raise no_place(checkpoint, strays)
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"{checkpoint.folder}: the weight {missing[0]} is missing")
    if mismatched := sorted(each if isinstance(each, str) else each[0] for each in report["mismatched_keys"]):
        shape = list(model.state_dict()[mismatched[0]].shape)
        raise CheckpointError(f"{checkpoint.folder}: {mismatched[0]} lacks the shape {shape} that config.json implies")
    model.generation_config = transformers.GenerationConfig()
    return model.eval()


def _is_harmless(name: str, model: Any) -> bool:
    """Whether the tensor follows from the config, or belongs to the layers that only draft further tokens."""
    config, layer = model.config.get_text_config(), re.search(r"\blayers\.(\d+)\.", name)
    drafting = largest_setting(config, "num_nextn_predict_layers")
    if layer and drafting and 0 <= int(layer[1]) - config.num_hidden_layers < drafting:
        return True
    is_tied_head = name == "lm_head.weight" and getattr(config, "tie_word_embeddings", False)
    return is_tied_head or bool(RECOMPUTED.search(name)) or name in dict(model.named_buffers())


def _require_numbered_experts(checkpoint: "Checkpoint", names: Iterable[str]) -> None:
    """transformers 5 stacks a layer's experts in order, whatever their numbers."""
    numbers = defaultdict(list)
    for match in filter(None, map(_OF_ONE_EXPERT.fullmatch, names)):
        numbers[match[1], match[3]].append(int(match[2]))
    for (experts, part), found in numbers.items():
        if part.endswith("weight") and (gaps := set(range(max(found))) - set(found)):
            raise CheckpointError(
                f"{checkpoint.folder}: {experts}.{max(found)}.{part} is stored, "
                f"but the weight {experts}.{min(gaps)}.{part} is missing"
            )


def _plain_shapes(checkpoint: "Checkpoint") -> dict[str, tuple[int, ...]]:
    """Returns the stored shapes, with each of GPTQ's packed linears as the weight that it stands for."""
    shapes = {name: checkpoint.shape(name) for name in checkpoint.tensor_files}
    if not checkpoint.gptq:
        return shapes
    places = checkpoint.architecture.skeleton.state_dict()
    for linear in [name.removesuffix(".qweight") for name in shapes if name.endswith(".qweight")]:
        if f"{linear}.weight" in shapes:
            raise no_place(checkpoint, [f"{linear}.weight"])
        words, outputs = shapes[f"{linear}.qweight"]
        shapes[f"{linear}.weight"] = outputs, words * 32 // checkpoint.gptq.bits
        for part in ("qweight", "qzeros", "scales", "g_idx"):
            shapes.pop(f"{linear}.{part}", None)
        is_idle = (bias := f"{linear}.bias") in shapes and not checkpoint.read(bias).any()  # Old packers add zeros.
        if is_idle and bias not in places:
            del shapes[bias]
    return shapes


def _fused(checkpoint: "Checkpoint", names: Collection[str]) -> dict[str, dict[str, int]]:
    """Returns each tensor in which optimum-habana saved q, k and v as one, with its parts' names and rows."""
    if not (candidates := [name for name in names if ".qkv_proj." in name]) or _converts_qkv(checkpoint):
        return {}
    places, fused = checkpoint.architecture.skeleton.state_dict(), {}
    for name in candidates:
        parts = [name.replace("qkv_proj", each) for each in _QKV]
        if all(part in places and part not in names for part in parts):
            fused[name] = {part: len(places[part]) for part in parts}
    return fused


def _converts_qkv(checkpoint: "Checkpoint") -> bool:
    """Whether the architecture is published with such tensors, in a layout that transformers knows."""
    with contextlib.suppress(ImportError):  # Version 4 converts nothing.
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = get_model_conversion_mapping(checkpoint.architecture.skeleton)
        return any("qkv_proj" in pattern for rule in rules for pattern in rule.source_patterns)
    return False


def _unfused(tensors: dict[str, "Tensor"], fused: Mapping[str, dict[str, int]]) -> dict[str, "Tensor"]:
    for name in fused.keys() & tensors.keys():
        if len(tensors[name]) == sum(rows := list(fused[name].values())):  # If not, it is reported as a stray.
            tensors |= {
                part: each.clone() for part, each in zip(fused[name], tensors.pop(name).split(rows), strict=True)
            }
    return tensors


def _view(checkpoint: "Checkpoint") -> Path:
    """Returns the folder, or a temporary one with the same weights as transformers expects them."""
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    folder, files = checkpoint.plain_folder, checkpoint.tensor_files
    fused = _fused(checkpoint, files)
    if not fused and ((folder / _WHOLE).is_file() or (folder / _INDEX).is_file()):
        return folder
    if (key := (folder, checkpoint.fingerprint())) not in _views:
        view, index = Path(tempfile.mkdtemp(prefix="gaudi-models-weights-")), dict[str, str]()
        atexit.register(shutil.rmtree, view, ignore_errors=True)
        for number, path in enumerate(sorted(set(files.values()))):
            shard = view / f"{number}.safetensors"
            if any(files[name] == path for name in fused):
                save_file(_unfused(load_file(path), fused), shard, metadata={"format": "pt"})
            else:
                shard.symlink_to(path.absolute())
            index |= dict.fromkeys(safe_open(shard, framework="pt").keys(), shard.name)
        (view / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}))
        _views[key] = view
    return _views[key]
