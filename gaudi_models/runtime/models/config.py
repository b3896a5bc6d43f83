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
    normalize_weights: bool
    shared_expert_size: int = 0  # 0: there is none
    balance_weight: float = 0.001  # of the router's auxiliary loss
    jitter: float = 0.0  # in training, the block's input is scaled at random by up to this share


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
    attention_scale: float | None = None  # None: one over the root of the head size
    attention_cap: float | None = None  # scores are squashed into this range by a tanh
    logit_cap: float | None = None
    attention_dropout: float = 0.0
    head_norms: bool = False  # on each head's queries and keys
    sandwich_norms: bool = False  # after attention and the MLP, as well as before them
    pad_token_id: int | None = None  # its embedding gets no gradient
    fused_qkv: bool = False
    plain_ops: tuple[str, ...] = ()  # the fused ops that the config switches off
    spellings: tuple[tuple[str, str], ...] = ()  # where a weight's name has a word of its own: that word, and ours

    def usual_name(self, stored: str) -> str:
        return _respelt(stored, dict(self.spellings))

    def own_name(self, usual: str) -> str:
        """As this family's published checkpoints have it."""
        return _respelt(usual, {ours: own for own, ours in self.spellings})


def _respelt(name: str, words: dict[str, str]) -> str:
    return ".".join(words.get(word, word) for word in name.split("."))
