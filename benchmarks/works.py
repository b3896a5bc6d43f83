"""What `make bench` measures. Published models stand as their shapes, with random weights."""

from dataclasses import dataclass

_LLAMA = {"model_type": "llama", "vocab_size": 32000, "max_position_embeddings": 4096}
_QWEN = {"vocab_size": 151936, "num_hidden_layers": 24, "max_position_embeddings": 32768, "rope_theta": 1e6}


def _sizes(hidden, inner, heads, kv_heads):
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return dict(zip(names, (hidden, inner, heads, kv_heads), strict=True))


SHAPES = {
    "Llama-2-7B": _LLAMA | _sizes(4096, 11008, 32, 32) | {"num_hidden_layers": 32},
    "Llama-13B": _LLAMA | _sizes(5120, 13824, 40, 40) | {"num_hidden_layers": 40},
    "Llama-2-70B": _LLAMA | _sizes(8192, 28672, 64, 8) | {"num_hidden_layers": 80},
    "Mistral-7B": _sizes(4096, 14336, 32, 8)
    | {"model_type": "mistral", "vocab_size": 32000, "num_hidden_layers": 32, "max_position_embeddings": 32768}
    | {"sliding_window": None, "rope_theta": 1e6},
    "Gemma-2B": _sizes(2048, 16384, 8, 1)
    | {"model_type": "gemma", "vocab_size": 256000, "num_hidden_layers": 18, "max_position_embeddings": 8192}
    | {"head_dim": 256, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True},
    "Qwen2-0.5B": _QWEN | _sizes(896, 4864, 14, 2) | {"model_type": "qwen2", "tie_word_embeddings": True},
    "Qwen1.5-MoE-A2.7B": _QWEN
    | _sizes(2048, 5632, 16, 16)
    | {"model_type": "qwen2_moe", "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
    | {"shared_expert_intermediate_size": 5632},
}


@dataclass(frozen=True)
class Work:
    name: str
    shape: str  # empty: the checkpoint that --model names
    batch_size: int = 1
    prompt_tokens: int = 128
    new_tokens: int = 100  # 1: the prefill alone, whose own tokens are then counted
    dtype: str = "bfloat16"
    quantized: tuple[str, ...] = ()  # "fp8" and "gptq", as further contenders
    alone: bool = False  # with neither transformers nor unquantised weights beside it


WORKS = {
    "cpu": (
        Work("decode-float32", "", 1, 16, 48, "float32"),
        Work("decode-bfloat16", "", 1, 16, 48, quantized=("gptq",)),
        *(Work(f"prefill-{dtype}", "", 1, 512, 1, dtype) for dtype in ("float32", "bfloat16")),
    ),
    "cuda": (
        Work("llama", "Llama-2-7B", quantized=("fp8", "gptq")),
        Work("gemma", "Gemma-2B", 2),
        Work("qwen2", "Qwen2-0.5B", 2),
        Work("qwen2_moe", "Qwen1.5-MoE-A2.7B"),
        Work("llama-prefill", "Llama-2-7B", 1, 2048, 1),
        Work("llama-batch", "Llama-2-7B", 64),
        Work("mistral-32k", "Mistral-7B", 4, 32000, 512, quantized=("fp8",), alone=True),
        Work("llama-13b-pass", "Llama-13B", 1, 1920, 1, quantized=("gptq",), alone=True),
    ),
}
