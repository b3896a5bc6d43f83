"""Each family's second tiny checkpoint, in which no setting has transformers' default.

Between them they hold the least values, and as many tokens, experts, layers and heads as a published model has.
"""

from typing import Any

_SHARED: dict[str, Any] = {
    "vocab_size": 331,
    "hidden_size": 54,
    "intermediate_size": 101,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 5000,
    "hidden_act": "gelu",
    "rms_norm_eps": 4e-3,
    "rope_theta": 900.0,
    "rope_scaling": {"rope_type": "linear", "factor": 1.5},
    "tie_word_embeddings": True,
    "attention_dropout": 0.3,  # which inference must ignore
    "eos_token_id": [2, 0],
    "pad_token_id": 330,
}
_YARN = {"rope_type": "yarn", "factor": 5.0, "original_max_position_embeddings": 1000}
_LLAMA3 = {"rope_type": "llama3", "factor": 3.0, "low_freq_factor": 2.0, "high_freq_factor": 7.0}
_ROUTED = {"router_aux_loss_coef": 0.3, "moe_intermediate_size": 9, "decoder_sparse_step": 2, "norm_topk_prob": True}
_LATENT = {
    **{"num_key_value_heads": 6, "kv_lora_rank": 14, "qk_nope_head_dim": 2, "qk_rope_head_dim": 10, "v_head_dim": 13},
    **{"num_hidden_layers": 2, "moe_intermediate_size": 9, "n_shared_experts": 3, "attention_bias": True},
}
_BY_FAMILY: dict[str, dict[str, Any]] = {
    "llama": {
        "vocab_size": 151_937,
        "hidden_size": 24,
        "num_hidden_layers": 2,
        "hidden_act": "relu",
        "rope_scaling": _YARN | {"beta_fast": 20.0, "beta_slow": 2.0, "mscale": 1.4, "mscale_all_dim": 0.6},
    },
    "mistral": {
        "num_hidden_layers": 33,
        "sliding_window": 2,
        "num_key_value_heads": 6,
        "head_dim": 2,
        "fused_qkv": True,
    },
    "qwen2": {
        "sliding_window": 64,
        "max_window_layers": 0,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_theta": 1e8,  # Its large scores need a rotary pair that barely turns.
        "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 800},
        "hidden_act": "gelu_new",
    },
    "qwen2_moe": _ROUTED
    | {
        "num_hidden_layers": 4,
        "num_experts": 3,
        "num_experts_per_tok": 3,
        "shared_expert_intermediate_size": 13,
        "mlp_only_layers": [1],
        "qkv_bias": False,
        "use_sliding_window": True,
        "sliding_window": 33,
        "max_window_layers": 2,
    },
    "gemma": {
        "num_attention_heads": 66,
        "num_key_value_heads": 22,
        "head_dim": 4,
        "hidden_act": "silu",
        "attention_bias": True,
        "tie_word_embeddings": False,
        "max_position_embeddings": 300,
        "rope_scaling": {"rope_type": "dynamic", "factor": 3.0},
    },
    "qwen3": {
        "num_hidden_layers": 1,
        "num_key_value_heads": 1,
        "head_dim": 130,
        "sliding_window": 129,
        "max_window_layers": 0,
        "rope_scaling": _YARN | {"attention_factor": 0.8, "truncate": False},
    },
    "qwen3_moe": _ROUTED
    | {
        "num_hidden_layers": 2,
        "num_experts": 130,
        "num_experts_per_tok": 7,
        "mlp_only_layers": [0],
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 255,
    },
    "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 32, "router_jitter_noise": 0.2},
    "gemma2": {
        "num_hidden_layers": 5,
        "hidden_activation": "relu",
        "attention_bias": True,
        "tie_word_embeddings": False,
        "attn_logit_softcapping": 2.5,
        "final_logit_softcapping": None,
        "sliding_window": 31,
        "fused_qkv": True,
    },
    "gemma3_text": {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
        "hidden_activation": "silu",
        "attention_bias": True,
        "tie_word_embeddings": False,
        "final_logit_softcapping": 9.0,
        "sliding_window": 65,
    },
    "phi3": {
        "num_hidden_layers": 2,
        "hidden_size": 60,
        "partial_rotary_factor": 0.4,
        "original_max_position_embeddings": 33,
        "rope_scaling": {"type": "su", "short_factor": [1.1, 2.0], "long_factor": [4.0, 7.0], "attention_factor": 0.9},
        "sliding_window": 127,
        "resid_pdrop": 0.2,
        "embd_pdrop": 0.2,
    },
    "granite": {"num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True, "logits_scaling": 1.5},
    "gpt_oss": {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
        "num_local_experts": 5,
        "num_experts_per_tok": 1,
        "swiglu_alpha": 0.9,
        "attention_bias": False,
        "sliding_window": 63,
    },
    "deepseek_v2": _LATENT
    | {"q_lora_rank": 11, "mlp_bias": True, "rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "deepseek_v3": _LATENT
    | {"q_lora_rank": None, "first_k_dense_replace": 0, "norm_topk_prob": False, "rope_interleave": False}
    | {"num_nextn_predict_layers": 2},
}


def odd_settings(family: str) -> dict[str, Any]:
    """Returns what to lay over the family's usual sample."""
    return _SHARED | _BY_FAMILY.get(family, {})
