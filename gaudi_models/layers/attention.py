from torch import Tensor, nn

from gaudi_models.cache import LayerCache
from gaudi_models.config import ModelConfig
from gaudi_models.layers.attention_core import AttentionCore
from gaudi_models.layers.basic import Combine, Linear, whole_already
from gaudi_models.layers.step import Step


class Attention(nn.Module):
    """Head counts come from the weights, so the same code runs any rank's share."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden, self.head_dim = config.hidden_size, config.head_dim
        self.scale = self.head_dim**-0.5
        self.q_proj = Linear(hidden, config.num_heads * self.head_dim, config.qkv_bias)
        self.k_proj = Linear(hidden, config.num_kv_heads * self.head_dim, config.qkv_bias)
        self.v_proj = Linear(hidden, config.num_kv_heads * self.head_dim, config.qkv_bias)
        self.core = AttentionCore()
        self.o_proj = Linear(config.num_heads * self.head_dim, hidden, config.output_bias)
        self.combine: Combine = whole_already

    def forward(self, x: Tensor, step: Step, cache: LayerCache | None) -> Tensor:
        backend = step.backend
        q = backend.rotate(self._heads(self.q_proj(x, backend)), step.cos, step.sin)
        k = backend.rotate(self._heads(self.k_proj(x, backend)), step.cos, step.sin)
        k, v = self.core.to_stored(k, self._heads(self.v_proj(x, backend)), backend)
        if cache is not None:
            cache.write(step.slots, k, v)
            if not step.prefill:
                span = step.visibility.span
                k, v = cache.gather(span) if step.visibility.gathered else cache.read(span.shape[0])
        out = self.core(q, k, v, step.visibility, self.scale, backend)
        return self.combine(self.o_proj(out.transpose(1, 2).flatten(2), backend))

    def _heads(self, x: Tensor) -> Tensor:
        """[B, T, H * D] to [B, H, T, D]."""
        return x.view(x.shape[0], x.shape[1], -1, self.head_dim).transpose(1, 2)
