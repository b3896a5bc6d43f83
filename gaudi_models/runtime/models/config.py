"""What a checkpoint's config.json says, in the one form that the layers read."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class RopeConfig:
    kind: str  # default, linear, dynamic, llama3, yarn or longrope
    theta: float
    trained_positions: int  # the context length that the scaling starts from
    width: int  # how many of a head's values turn
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0
    short_factors: tuple[float, ...] = ()  # LongRoPE slows each pair by its own, up to the trained length
    long_factors: tuple[float, ...] = ()  # and beyond it


@dataclass(frozen=True)
class LatentConfig:
    query_rank: int  # 0: the queries come straight from the input
    rank: int
    value_dim: int
    interleaved: bool  # Neighbours turn as a pair, in place of a head's two halves.


@dataclass(frozen=True)
class Clamp:
    """gpt-oss's activation."""

    limit: float
    alpha: float  # the slope inside the sigmoid


@dataclass(frozen=True)
class Grouping:
    groups: int
    kept: int  # the groups that a token's experts come from
    scale: float  # of the routing weights
    corrected: bool  # Scores are sigmoids, a bias steers the choice, and a group counts by its two best experts.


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
    clamp: Clamp | None = None
    grouping: Grouping | None = None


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
    input_scale: float = 1.0  # Unlike the embedding's scale, it applies to a caller's embeddings too.
    residual_scale: float = 1.0  # of what each block adds
    logit_scale: float = 1.0
    local_rope: RopeConfig | None = None  # of the sliding layers, if they have their own
    latent: LatentConfig | None = None
    sinks: bool = False
    moe: MoeConfig | None = None
    attention_scale: float | None = None  # None: one over the root of the head size
    attention_cap: float | None = None  # scores are squashed into this range by a tanh
    logit_cap: float | None = None
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    head_norms: bool = False  # on each head's queries and keys
    sandwich_norms: bool = False  # after attention and the MLP, as well as before them
    pad_token_id: int | None = None  # its embedding gets no gradient
    fused_qkv: bool = False  # q, k and v are joined once they are loaded
    fused_weights: bool = False  # They are stored as one, and so are the MLP's gate and up.
    plain_ops: tuple[str, ...] = ()  # the fused ops that the config switches off
    spellings: tuple[tuple[str, str], ...] = ()  # where a weight's name has a word of its own: that word, and ours
    text_prefix: str = ""  # the module that holds the text model, if the checkpoint has other parts
    unused: str = ""  # a pattern for the start of the stored names that generation does without

    @property
    def plain_attention(self) -> str:
        """What no fused attention kernel can be trusted with, if this model has any."""
        return "a soft cap" if self.attention_cap else "sinks" if self.sinks else ""

    def is_unused(self, stored: str) -> bool:
        return bool(self.unused and re.match(self.unused, stored))

    def usual_name(self, stored: str) -> str:
        if self.text_prefix:  # Releases of transformers put it before or after "model".
            stored = stored.removeprefix(f"{self.text_prefix}.").replace(f"model.{self.text_prefix}.", "model.", 1)
        return _respelt(stored, dict(self.spellings))

    def own_name(self, usual: str) -> str:
        """As this family's published checkpoints have it."""
        name = _respelt(usual, {ours: own for own, ours in self.spellings})
        return f"{self.text_prefix}.{name}" if self.text_prefix else name


def _respelt(name: str, words: dict[str, str]) -> str:
    return ".".join(words.get(word, word) for word in name.split("."))
