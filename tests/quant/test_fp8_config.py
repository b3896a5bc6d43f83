import json

import pytest
import torch

from gaudi_models.base.fp8_config import read_fp8_config
from gaudi_models.errors import OptionError
from gaudi_models.runtime.quant.lists import check_lists
from gaudi_models.runtime.quant.scales import scale_of
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import ROOT, load_engine

DOWN = "model.layers.3.mlp.down_proj"


def test_the_shipped_configs_share_their_measurements():
    configs = [read_fp8_config(path) for path in (ROOT / "examples" / "quantization_config").glob("*.json")]
    assert {config.stats_path for config in configs} == {"./hqt_output/measure"}
    assert sum(config.measures for config in configs) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_with_the_old_names_and_other_capitals(tmp_path, encoding):
    settings = {"mode": "QUANTIZE", "scale_method": "MAXABS_POW2", "blacklist": {"types": [], "names": ["lm_head"]}}
    (path := tmp_path / "a b.json").write_bytes(json.dumps(settings, indent=1).replace("\n", "\r\n").encode(encoding))
    config = read_fp8_config(path)
    assert (config.scale_method, config.measures, config.blocked.names) == ("maxabs_pow2", False, ("lm_head",))


@pytest.mark.parametrize(
    ("lists", "admitted"),
    [
        ({}, True),
        ({"allowlist": {"types": [], "names": []}}, True),
        ({"allowlist": {"names": [r"layers\.[0-3]\."]}}, True),
        ({"allowlist": {"names": ["self_attn"]}}, False),
        ({"allowlist": {"types": ["Matmul"]}}, False),
        ({"allowlist": {"types": ["LinearAllreduce"]}}, True),
        ({"allowlist": {"names": ["mlp"]}, "blocklist": {"names": ["down"]}}, False),
        ({"blocklist": {"types": ["Linear"]}}, False),
    ],
)
def test_lists(quant_config, lists, admitted):
    assert read_fp8_config(quant_config(**lists)).admits("Linear", DOWN) == admitted


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"mode": "SHAPE"}, "mode = 'SHAPE'"),
        ({"scale_method": "maxabs_hw_opt_weight"}, "maxabs_hw_opt_weight.*supported: maxabs_hw"),
        ({"fp8_config": "E5M2"}, "E5M2"),
        ({"blocklst": {}}, "is it blocklist"),
        ({"blocklist": ["lm_head"]}, "blocklist must be like"),
        ({"blocklist": {"names": "lm_head"}}, "blocklist must be like"),
        ({"allowlist": {"names": ["(mlp"]}}, "no regular expression"),
        ({"allowlist": {}, "whitelist": {}}, "keep one"),
        ({"dump_stats_path": 3}, "dump_stats_path"),
        ({"dump_stats_path": ""}, "dump_stats_path"),
        ({"blocklist": {"types": ["KvCache"]}}, "blocklist has the type 'KvCache'.*is it KVCache"),
        ({"blacklist": {"types": ["lm_head"]}}, "the type 'lm_head'"),
        ({"allowlist": {"types": ["Linear", "Softmax"]}}, "allowlist has the type 'Softmax'"),
        ({"blocklist": {"name": ["lm_head"]}}, "blocklist has the key 'name'"),
    ],
)
def test_a_bad_setting_is_named(quant_config, settings, named):
    with pytest.raises(OptionError, match=named):
        read_fp8_config(quant_config(**settings))


@pytest.mark.parametrize(
    ("family", "key", "name", "named"),
    [
        ("llama", "blocklist", "lm_haed", "'lm_haed', which matches no module.*is it lm_head"),
        ("llama", "blocklist", r"layers\.2\.", "matches no module"),
        ("llama", "blocklist", "self_attn$", "matches no module"),
        ("llama", "blocklist", "KVCache", "matches no module"),
        ("llama", "allowlist", "experts", "allowlist has the name 'experts'"),
        ("llama", "allowlist", "embed_tokens", "matches no module"),
        ("mixtral", "blocklist", "w2", "experts.0.w2 is called model.layers.0.mlp.experts.0.down_proj here"),
    ],
)
def test_a_name_that_would_be_ignored_is_an_error(quant_config, family, key, name, named):
    config = read_fp8_config(quant_config(scale_method="unit_scale", **{key: {"names": ["q_proj", name]}}))
    with pytest.raises(OptionError, match=named):
        load_engine(TINY[family].checkpoint().folder, fp8=config)


@pytest.mark.parametrize("family", ["llama", "gemma", "mixtral"])
def test_the_blocklists_that_optimum_habana_and_vllm_gaudi_ship_are_taken(quant_config, family):
    names = ["lm_head", "self_attn", "matmul_qk", "matmul_av", "k_cache", "v_cache", "k_b_proj", "kv_b_proj"]
    names += ["mamba", "visual", "gate", r"mlp\.gate\b", "embed_tokens", "norm"]
    blocklist = {"types": ["Matmul", "B2BMatmul", "VLLMKVCache", "Softmax"], "names": names}
    config = read_fp8_config(quant_config(scale_method="unit_scale", dump_stats_path="", blocklist=blocklist))
    check_lists(config, TINY[family].checkpoint().config)
    assert not config.admits("KVCache", "cache")


@pytest.mark.parametrize(
    ("maxabs", "rounding", "generation", "scale"),
    [
        (60, "hw", "gaudi2", 1),
        (61, "hw", "gaudi2", 16),
        (3.75, "hw", "gaudi2", 2**-4),
        (1e-6, "hw", "gaudi2", 2**-8),
        (23000, "hw", "gaudi2", 16),
        (61, "hw", "gaudi3", 1),
        (23000, "hw", "gaudi3", 128),
        (23000, "pow2", "gaudi3", 256),
        (30, "none", "gaudi2", 0.5),
        (0, "pow2", "gaudi3", 1),
        (999, "unit", "gaudi2", 1),
    ],
)
def test_an_activations_scale(maxabs, rounding, generation, scale):
    assert scale_of(torch.tensor(float(maxabs)), 0.25, rounding, generation).item() == scale
