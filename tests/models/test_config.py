import pytest

from gaudi_models.errors import CheckpointError
from gaudi_models.runtime.models import read_config

BASE = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def read(**changes):
    return read_config(BASE | changes, "config.json")


def test_rope_reads_the_same_in_both_spellings():
    old = read(rope_theta=5e5, rope_scaling={"type": "linear", "factor": 2})
    assert old == read(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 500000})
    assert (old.rope.kind, old.rope.theta, old.rope.factor) == ("linear", 5e5, 2)


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"model_type": "mistral", "sliding_window": 8}, (8, 8, 8, 8)),
        ({"model_type": "mistral", "sliding_window": None}, (None,) * 4),
        ({"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 0}, (None,) * 4),
        (
            {"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 3, "use_sliding_window": True},
            (None, None, None, 8),
        ),
        (
            {
                "model_type": "qwen2",
                "sliding_window": 8,
                "use_sliding_window": True,
                "layer_types": ["sliding_attention", *["full_attention"] * 3],
            },
            (8, None, None, None),
        ),
    ],
)
def test_windows(changes, windows):
    assert read(**changes).windows == windows


def test_which_layers_have_experts():
    assert read(model_type="qwen2_moe", decoder_sparse_step=2, mlp_only_layers=[3]).moe.layers == {1}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "model_type = 'gpt2'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "hidden_size = '64'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads = 3"),
        ({"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ({"rope_scaling": {"rope_type": "proportional"}}, "proportional"),
        ({"rope_scaling": {"rope_type": "longrope", "short_factor": [1]}}, "short_factor .* a list of 8"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config: quant_method"),
        ({"model_type": "deepseek_v3"}, "num_key_value_heads = 2 must equal"),
        ({"model_type": "deepseek_v3", "num_key_value_heads": 4, "n_group": 7}, "n_group = 7"),
        ({"model_type": "deepseek_v2", "norm_topk_prob": True}, "norm_topk_prob"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "qwen2_moe", "num_experts": 2, "num_experts_per_tok": 3}, "num_experts = 2"),
    ],
)
def test_a_bad_setting_is_named(changes, named):
    with pytest.raises(CheckpointError, match=named):
        read(**changes)
