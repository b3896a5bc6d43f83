import contextlib
import re
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from gaudi_models.base.request import Request
from gaudi_models.engines.workers.pool import RankPool
from gaudi_models.errors import CheckpointError
from gaudi_models.runtime.models import FAMILIES
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import PROMPTS, edit_json, load_engine

KEY = "model.layers.1.self_attn.k_proj.weight"


def tokens(folder):
    return load_engine(folder).generator.generate(Request(PROMPTS, 8)).token_ids


def edit_weights(folder, edit):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_saved_again_by_transformers_gives_the_same_tokens(family, make_tiny, tmp_path):
    folder = make_tiny(family)
    load_reference(DecoderCheckpoint(folder)).save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    assert tokens(tmp_path / "saved") == tokens(folder)


def test_fused_experts_give_the_same_tokens(make_tiny):
    folder = make_tiny("qwen2_moe")
    expected, checkpoint = tokens(folder), DecoderCheckpoint(folder)
    weights = {name: checkpoint.read(name) for name in checkpoint.tensor_files}
    for prefix in (f"model.layers.{layer}.mlp.experts" for layer in (1, 2)):
        gate, up, down = (
            torch.stack([weights.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in range(8)])
            for part in ("gate", "up", "down")
        )
        weights |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    save_file(weights, folder / "model.safetensors")
    assert tokens(folder) == expected


def test_tied_embeddings_are_held_once(make_tiny):
    model = load_engine(make_tiny("gemma")).model
    assert model.lm_head.weight is model.embed_tokens.weight


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.pop(KEY), f"{KEY} is missing"),
        (lambda weights: weights.update({KEY: weights[KEY][:16]}), rf"{KEY} has shape \[16, 96\].*\[32, 96\]"),
        (lambda weights: weights.update({KEY: weights[KEY].to(torch.int8)}), f"{KEY} is torch.int8"),
    ],
)
def test_a_bad_weight_is_named(make_tiny, edit, message):
    edit_weights(folder := make_tiny("mistral"), edit)
    with pytest.raises(CheckpointError, match=message):
        load_engine(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    ],
)
def test_a_bad_shard_is_named(make_tiny, damage, message):
    damage((folder := make_tiny("llama")) / "model-00002-of-00003.safetensors")
    with pytest.raises(CheckpointError, match=f"00002.*{message}"):
        load_engine(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_reference_refuses_a_config_saved_on_windows(make_tiny, encoding):
    path = make_tiny("qwen2") / "config.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    with pytest.raises(CheckpointError, match=r"config\.json .* save it as plain UTF-8"):
        load_reference(DecoderCheckpoint(path.parent))


def test_the_fingerprint_follows_weights_and_config(make_tiny):
    folder = make_tiny("mistral")
    seen = {DecoderCheckpoint(folder).fingerprint()}
    edit_weights(folder, lambda weights: weights[KEY].mul_(2))
    seen.add(DecoderCheckpoint(folder).fingerprint())
    edit_json(folder / "config.json", rope_theta=1.5)
    assert len(seen | {DecoderCheckpoint(folder).fingerprint()}) == 3


def loading_peak(folder: str, dtype: str) -> tuple[int, int]:
    """Bytes: how far the process grew at its peak, and what the rank then holds."""
    load_engine(TINY["mixtral"].checkpoint().folder)  # so that imports and the group are paid for
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, model = psutil.Process().memory_info().rss, load_engine(folder, dtype=dtype).model
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return peak - before, sum(weight.nbytes for weight in model.parameters())


@pytest.mark.nightly
@pytest.mark.parametrize(("ranks", "dtype"), [(1, "bfloat16"), (1, "float32"), (2, "bfloat16"), (2, "float32")])
def test_loading_peaks_at_a_ranks_share_and_one_tensor(make_tiny, ranks, dtype):
    folder = make_tiny("mixtral", hidden_size=1024, intermediate_size=2048, vocab_size=16000, num_hidden_layers=4)
    largest = 16000 * 1024 * getattr(torch, dtype).itemsize
    with contextlib.closing(RankPool(ranks)) as pool:
        for peak, share in pool.call(loading_peak, str(folder), dtype, seconds=300):
            print(f"peak {peak / 1e6:.0f} MB, share {share / 1e6:.0f} MB, largest tensor {largest / 1e6:.0f} MB")
            assert share / 2 < peak <= share + largest + 2**21  # and Python's own objects
