from dataclasses import replace

from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.common import read_experts
from gaudi_models.runtime.models.config import Grouping, ModelConfig
from gaudi_models.runtime.models.latent import read_latent_decoder

SAMPLE = {
    "q_lora_rank": None,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 36,
    "topk_method": "group_limited_greedy",
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "rope_theta": 6000.0,
}


def read_config(settings: Settings) -> ModelConfig:
    # transformers ignores these two, and DeepSeek's own code does not.
    settings.refuse("norm_topk_prob", harmless=False)
    settings.refuse("scoring_func", harmless="softmax")
    settings = settings.with_defaults(
        max_position_embeddings=2048, n_routed_experts=64, n_shared_experts=2, moe_intermediate_size=1407
    )
    if settings.choice("topk_method", ["greedy", "group_limited_greedy"], "greedy") == "greedy":
        settings = settings.with_values(n_group=1, topk_group=1)
    config = read_deepseek(settings.with_values(rope_interleave=True), corrected=False)
    return replace(config, mlp_bias=settings.flag("mlp_bias"))


def read_deepseek(settings: Settings, corrected: bool) -> ModelConfig:
    """`corrected` is as in `Grouping`."""
    settings.refuse("moe_layer_freq", harmless=1)
    config, dense = read_latent_decoder(settings), settings.integer("first_k_dense_replace", 0, minimum=0)
    if dense >= config.num_layers:
        return config
    moe = read_experts(settings, "moe_intermediate_size", settings.flag("norm_topk_prob"), "n_routed_experts")
    if moe is None:
        return config
    groups, kept = settings.integer("n_group"), settings.integer("topk_group")
    size, rest = divmod(moe.num_experts, groups)
    if rest or size <= corrected:
        raise settings.error("n_group", f"does not part the {moe.num_experts} experts into equal groups")
    if kept > groups or kept * size < moe.experts_per_token:
        raise settings.error("topk_group", f"must be at most n_group, and keep {moe.experts_per_token} experts")
    grouping = Grouping(groups, kept, settings.number("routed_scaling_factor", 1), corrected)
    shared = moe.expert_size * settings.integer("n_shared_experts")
    layers = frozenset(range(dense, config.num_layers))
    # transformers adds no loss for these routers' balance.
    moe = replace(moe, layers=layers, shared_expert_size=shared, grouping=grouping, balance_weight=0.0)
    return replace(config, moe=moe)
