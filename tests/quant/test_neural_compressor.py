"""Measurements in the layout that Neural Compressor saves, under optimum-habana's module names and vLLM's."""

import json
import math

import pytest

from gaudi_models.base.fp8_config import read_fp8_config
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.measurements import read_measurements
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import load_engine

ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"


def node(*inputs, weight=None, outputs=()):
    sizes = {"inputs": [[[each]] for each in inputs], "outputs": [[[each]] for each in outputs]}
    return sizes | ({} if weight is None else {"params": {"weight": [[weight]]}})


@pytest.fixture
def config(quant_config, tmp_path):
    (tmp_path / "hqt").mkdir()
    return read_fp8_config(quant_config(scale_method="maxabs_pow2"))


def save(config, nodes, ending="", mode="DynamicRange"):
    with open(f"{config.stats_path}_hooks_maxabs{ending}.json", "w") as file:
        json.dump({"GlobalRank": None, "LocalRank": None, "Mode": mode, "Nodes": nodes}, file)


def read(config):
    return read_measurements(config, TINY["llama"].checkpoint()).maxabs


def test_a_model_is_quantised_with_their_scales_though_no_query_was_measured(config):
    checkpoint = TINY["llama"].checkpoint()
    weights = [name for name in checkpoint.tensor_files if name.endswith("_proj.weight")]
    nodes = {
        name.removesuffix(".weight"): node(100, weight=checkpoint.read(name).abs().max().item()) for name in weights
    }
    for layer in range(checkpoint.num_layers):
        nodes |= {f"model.layers.{layer}.self_attn.{cache}": node(20) for cache in ("k_cache", "v_cache")}
    save(config, nodes | {"lm_head": node(100, weight=1)})
    save(config, {}, "_MAXABS_POW2", "Scale")
    scales = load_engine(checkpoint.folder, attention="flash", fp8=config).fp8_use().scales
    assert (scales[f"{MLP}.down_proj"], scales["lm_head"], scales[f"{ATTENTION}.keys"]) == (1, 1, 0.25)


def test_vllms_names_are_read_and_each_point_takes_the_largest_of_its_ranks(config):
    for rank in (0, 1):
        nodes = {
            f"{ATTENTION}.qkv_proj": node(1 + rank, weight=1),
            f"{ATTENTION}.attn.impl.fused_scaled_dot_product_attention": node(3, 4, 5 - rank),
            f"{ATTENTION}.attn.impl.matmul_qk": node(99, 6),
            f"{MLP}.experts.moe_op": node(7, outputs=(99, 8, 9 - rank)),
            f"model.layers.1.block_sparse_moe.experts.{rank}.w2": node(10 + rank, weight=1),
        }
        save(config, nodes, f"_{rank}_2")
    attention = {"q_proj": 2, "k_proj": 2, "v_proj": 2, "queries": 3, "keys": 6, "values": 5}
    assert read(config) == {
        **{f"{ATTENTION}.{point}": size for point, size in attention.items()},
        **{f"{MLP}.experts.{point}": size for point, size in {"gate_proj": 7, "up_proj": 7, "down_proj": 9}.items()},
        "model.layers.1.mlp.experts.down_proj": 11,
    }


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"_0_2": {}}, "1 files for 2 ranks"),
        ({"": {}, "_0_2": {}, "_1_2": {}}, "of 1 and of 2 ranks"),
        ({"": {f"{ATTENTION}.o_proj": node(1, weight=77)}}, "measured on another model"),
        ({"": {"lm_head": node(math.nan, weight=1)}}, "gives no scale"),
        ({"": {"lm_head": {"inputs": 3}}}, "Nodes.lm_head.inputs"),
    ],
)
def test_files_that_cannot_serve_are_named(config, files, words):
    for ending, nodes in files.items():
        save(config, nodes, ending)
    with pytest.raises(GaudiModelsError, match=words):
        read(config)
