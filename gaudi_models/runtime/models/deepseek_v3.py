"""DeepSeek-V3 and R1."""

from dataclasses import replace

from gaudi_models.base import limits
from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.config import ModelConfig
from gaudi_models.runtime.models.deepseek_v2 import read_deepseek

SAMPLE = {
    "num_key_value_heads": 8,
    "q_lora_rank": 56,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 28,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.75,
    "rope_theta": 9000.0,
    "rope_scaling": {"type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.7},
}


def read_config(settings: Settings) -> ModelConfig:
    # transformers ignores these two, and DeepSeek's own code does not.
    settings.refuse("scoring_func", harmless="sigmoid")
    settings.refuse("topk_method", harmless="noaux_tc")
    settings = settings.with_defaults(
        num_key_value_heads=128,
        max_position_embeddings=4096,
        first_k_dense_replace=3,
        n_routed_experts=256,
        n_shared_experts=1,
        num_experts_per_tok=8,
        moe_intermediate_size=2048,
        n_group=8,
        topk_group=4,
        norm_topk_prob=True,
        routed_scaling_factor=2.5,
        rope_interleave=True,
    )
    config = read_deepseek(settings, corrected=True)
    drafting = settings.integer("num_nextn_predict_layers", 1, minimum=0, limit=limits.LAYERS)
    layers = "|".join(str(config.num_layers + each) for each in range(drafting))  # They only draft further tokens.
    return replace(config, unused=layers and rf"model\.layers\.({layers})\.")
