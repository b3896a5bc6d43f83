"""What a checkpoint's config.json says, in the one form that the layers read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RopeConfig:
    kind: str  # default, linear, dynamic, llama3 or yarn
    theta: float
    trained_positions: int  # the context length that the scaling starts from
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0


@dataclass(frozen=True)
class MoeConfig:
    layers: frozenset[int]  # the others have a plain MLP
    num_experts: int
    experts_per_token: int
    expert_size: int
    shared_expert_size: int
    normalize_weights: bool


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    activation: str  # silu, gelu, gelu_tanh or relu
    norm_eps: float
    rope: RopeConfig
    windows: tuple[int | None, ...]  # per layer: how many keys a query sees, itself included
    tie_embeddings: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    norm_offset: float = 0.0  # added to the norm weights
    embedding_scale: float = 1.0
    moe: MoeConfig | None = None
