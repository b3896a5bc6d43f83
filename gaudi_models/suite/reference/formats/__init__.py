"""Decoding pre-quantised checkpoints for the reference. No decoder here is shared with our runtime."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from gaudi_models.base.progress import progress
from gaudi_models.errors import CheckpointError, GaudiModelsError, first_line
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.format_variants import refuse_other_variants
from gaudi_models.inputs.quantization import (
    CONFIG_KEYS,
    RUN_TIME_SCALE,
    SIDE_FILES,
    UNKNOWN,
    declarations,
    is_quantized_part,
    nested_configs,
    stored_dtypes,
)
from gaudi_models.suite.reference.formats import awq, compressed, gptq, mxfp4, scaled
from gaudi_models.suite.reference.formats.encoded import Encoded, whole
from gaudi_models.suite.reference.formats.experts import stacked_for_llama4
from gaudi_models.suite.reference.formats.folder import held_folder, make_room

_DECODERS: dict[str, Callable[[Checkpoint], Iterable[Encoded]]] = {
    "awq": awq.weights,
    "compressed-tensors": compressed.weights,
    "fp8": scaled.fp8_weights,
    "gptq": gptq.weights,
    "modelopt": scaled.fp8_weights,
    "mxfp4": mxfp4.weights,
}
_SHARD_BYTES = 2**30  # One shard is in memory at a time.
_NOT_LINKED = (".safetensors", ".index.json", ".bin", *SIDE_FILES)


def decoded(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the same model with plain weights under their stored names, in a folder that transformers opens.

    A plain checkpoint is returned as it is. Ask again for each load, since a full disk removes earlier folders.
    """
    if not (method := checkpoint.quantization):
        return checkpoint
    source = Checkpoint(checkpoint.folder.absolute(), checkpoint.trusts_code)
    if method not in _DECODERS:
        raise CheckpointError(f"{_evidence(source, method)}; the reference decodes {', '.join(_DECODERS)}")
    refuse_other_variants(source)
    identity = [str(source.folder), source.fingerprint(), [each.values for each in declarations(source)]]
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
    return Checkpoint(held_folder(key, partial(_write, source, method)), checkpoint.trusts_code)


def _evidence(source: Checkpoint, method: str) -> str:
    if declared := declarations(source):
        return f"{declared[0].source} names " + ("no quant_method" if method == UNKNOWN else f"the format {method!r}")
    name = next(name for name, dtype in stored_dtypes(source).items() if is_quantized_part(name, dtype))
    return f"{source.folder}: {name} belongs to a quantised checkpoint, and no config names its format"


def _plan(source: Checkpoint, method: str) -> list[Encoded]:
    """Returns every tensor to write. Nothing that only a decoder could read may be left over."""
    weights, dtypes = list(_DECODERS[method](source)), stored_dtypes(source)
    used = {part for weight in weights for part in weight.parts}
    plain = {name: dtype for name, dtype in dtypes.items() if name not in used and not RUN_TIME_SCALE.search(name)}
    if left := [name for name, dtype in plain.items() if is_quantized_part(name, dtype)]:
        raise CheckpointError(
            f"{source.folder}: {len(left)} of the tensors cannot be decoded as {method}, "
            f"such as {left[0]} ({plain[left[0]]})"
        )
    if twice := sorted(plain.keys() & {weight.name for weight in weights}):
        raise CheckpointError(f"{source.folder}: {twice[0]} is stored both plain and quantised; keep one")
    for name, dtype in plain.items():
        size = math.prod(source.shape(name)) * int(re.sub(r"\D", "", dtype) or 8) // 8
        weights.append(Encoded(name, (name,), size, partial(whole, source, name)))
    if source.family.startswith("llama4"):
        weights = stacked_for_llama4(weights)
    return sorted(weights, key=lambda weight: weight.name)


def _write(source: Checkpoint, method: str, folder: Path) -> None:
    weights = _plan(source, method)
    total = sum(weight.size for weight in weights)
    make_room(folder, total, source.folder)
    shards: list[list[Encoded]] = [[]]
    for weight in weights:
        if shards[-1] and sum(each.size for each in shards[-1]) + weight.size > _SHARD_BYTES:
            shards.append([])
        shards[-1].append(weight)
    files = {f"model-{number:05}.safetensors": shard for number, shard in enumerate(shards, 1)}
    index = {"metadata": {}, "weight_map": {each.name: file for file, shard in files.items() for each in shard}}
    settings = source.settings
    for config in nested_configs(settings):
        for key in CONFIG_KEYS:
            config.pop(key, None)
        if any(each.name.endswith("lm_head.weight") and len(each.parts) > 1 for each in weights):
            config["tie_word_embeddings"] = False  # A quantised head no longer equals the embedding.
    try:
        with progress(None, f"Decoding {method}", total=total, unit="B", unit_scale=True, delay=2) as bar:
            for file, shard in files.items():
                save_file({each.name: each.decode().contiguous() for each in shard}, folder / file, {"format": "pt"})
                bar.update(sum(each.size for each in shard))
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        (folder / "config.json").write_text(json.dumps(settings))
        for path in source.folder.iterdir():
            if path.name != "config.json" and not path.name.endswith(_NOT_LINKED):
                (folder / path.name).symlink_to(path)
    except (OSError, SafetensorError) as error:
        raise GaudiModelsError(f"cannot write the decoded weights in {folder.parent}: {first_line(error)}") from error
