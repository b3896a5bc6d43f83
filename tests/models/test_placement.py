"""Weights that config.json has no place for are refused by every route."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import gaudi_models
from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.samples.specs import TINY, TINY_GPTQ
from tests.helpers import PROMPTS, edit_json, load_engine

ROUTES = {
    "engine": load_engine,
    "api": lambda folder: gaudi_models.from_pretrained(folder, device="cpu"),
    "reference": lambda folder: load_reference(Checkpoint(folder)),
    "reference_by_layer": lambda folder: load_reference(Checkpoint(folder), by_layer=True),
    "stored_baseline": lambda folder: Checkpoint(folder).matches(Checkpoint(folder).fingerprint()),
}


def copied(spec, folder, *extra):
    shutil.copytree(spec.checkpoint().folder, folder, dirs_exist_ok=True)
    path = min(folder.glob("*.safetensors"))
    save_file(load_file(path) | {name: torch.ones(8) for name in extra}, path, metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("spec", [TINY["mistral"], TINY_GPTQ["mistral"]], ids=["plain", "gptq"])
def test_more_layers_than_the_config_has(spec, route, tmp_path):
    edit_json(copied(spec, tmp_path) / "config.json", num_hidden_layers=1)
    with pytest.raises(CheckpointError, match=r"no place .* model\.layers\.1\."):
        ROUTES[route](tmp_path)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("spec", "name"),
    [
        (TINY["mistral"], "model.layers.0.self_attn.q_proj.bias"),
        (TINY["mistral"], "model.layers.0.self_attn.q_norm.weight"),
        (TINY["mistral"], "model.layers.0.self_attn.qkv_proj.weight"),
        (TINY["mixtral"], "model.layers.0.block_sparse_moe.experts.99.w1.weight"),
        (TINY_GPTQ["mistral"], "model.layers.0.mlp.down_proj.bias"),
        (TINY_GPTQ["mistral"], "model.layers.0.mlp.down_proj.weight"),
    ],
)
def test_a_tensor_that_the_config_denies(spec, name, route, tmp_path):
    with pytest.raises(CheckpointError, match=name):
        ROUTES[route](copied(spec, tmp_path, name))


def test_a_keyword_cannot_drop_layers_and_can_bring_them_back(tmp_path):
    whole = TINY["mistral"].checkpoint()
    with pytest.raises(CheckpointError, match="no place"):
        gaudi_models.from_pretrained(whole.folder, device="cpu", num_hidden_layers=1)
    edit_json(copied(TINY["mistral"], tmp_path) / "config.json", num_hidden_layers=1)
    model = gaudi_models.from_pretrained(tmp_path, device="cpu", num_hidden_layers=whole.config.num_layers)
    assert len(model.model.layers) == whole.config.num_layers


@pytest.mark.parametrize("route", ["api", "reference", "reference_by_layer"])
def test_old_rotary_tables_are_harmless(route, tmp_path):
    copied(TINY["mistral"], tmp_path, "model.layers.0.self_attn.rotary_emb.inv_freq")
    models = ROUTES[route](tmp_path), ROUTES[route](TINY["mistral"].checkpoint().folder)
    assert torch.equal(*(model(torch.tensor(PROMPTS[:1])).logits for model in models))


@pytest.mark.parametrize("route", ["reference", "reference_by_layer", "stored_baseline"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [({"num_hidden_layers": 3}, r"model\.layers\.2\..* is missing"), ({"intermediate_size": 64}, "lacks the shape")],
)
def test_weights_that_fall_short_of_the_config(route, changes, message, tmp_path):
    edit_json(copied(TINY["mistral"], tmp_path) / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        ROUTES[route](tmp_path)


@pytest.mark.parametrize("by_layer", [False, True])
def test_the_reference_splits_q_k_and_v_that_were_saved_as_one(by_layer, tmp_path):
    path = copied(TINY["qwen2"], tmp_path) / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(path).items()}
    for name in [name for name in weights if ".q_proj." in name]:
        parts = [weights.pop(name.replace("q_proj", f"{each}_proj")) for each in "qkv"]
        weights[name.replace("q_proj", "qkv_proj")] = torch.cat(parts)
    save_file(weights, path, metadata={"format": "pt"})
    assert ROUTES["stored_baseline"](tmp_path)
    models = load_reference(Checkpoint(tmp_path), by_layer=by_layer), load_reference(TINY["qwen2"].files())
    assert torch.equal(*(model(torch.tensor(PROMPTS[:1])).logits for model in models))
