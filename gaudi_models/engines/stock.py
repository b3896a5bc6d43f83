"""transformers' own models; on several ranks, under DeepSpeed's AutoTP."""

import inspect
import re
from typing import Any

from torch import Tensor, nn

from gaudi_models.engines.huggingface import GenerateEngine
from gaudi_models.engines.protocol import Setup
from gaudi_models.errors import first_broken, first_line
from gaudi_models.inputs.architecture import blocks_of, is_recurrent, quietly
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.placement import load_model
from gaudi_models.inputs.quantization import declared_rounding
from gaudi_models.inputs.transformers_compat import is_version_4, lay_out_as_linears, loading_arguments
from gaudi_models.runtime.opening import open_backend

# AutoTP splits every linear of a layer, and knows how only for these.
_SPLIT_RIGHTLY = re.compile(
    r"self_attn\.[qkvo]_proj|(mlp|block_sparse_moe)\.(.*\.)?((gate|up|down)_proj|w[123]|.*gate)"
)


class StockEngine(GenerateEngine):
    package = "transformers"

    @classmethod
    def cannot(cls, setup: Setup) -> str | None:
        options = setup.options
        return first_broken(
            (not options.on_gaudi, "on a Gaudi, use --engine optimum-habana"),
            (options.attention != "flash_causal", "it has no causal flag"),
            (not options.bucket_size, "it has no buckets"),
            (not (options.graphs or options.compile), "its graphs and compiled path are not driven"),
            (options.use_kv_cache, "it always uses a KV cache"),
            (options.trim_logits, "it always trims logits"),
            (not options.softmax_bf16, "it has no choice of softmax"),
            (setup.world_size == 1 or not options.reuse_cache, "its static cache does not know of AutoTP's shards"),
        ) or _lacks_for_this_model(setup)

    @classmethod
    def open(cls, setup: Setup) -> "StockEngine":
        return cls(setup, open_backend(setup.options))

    def load(self, checkpoint: Checkpoint) -> Any:
        config = checkpoint.architecture.config()
        if checkpoint.quantization:
            config.quantization_config = _stated_quantization(checkpoint)
        attention = "eager" if self.options.attention == "eager" else "sdpa"
        model = load_model(checkpoint, config, **loading_arguments(self.backend.dtype, attention))
        if self.options.device == "cpu" and self.options.dtype != "float32" and self.group.size == 1:
            lay_out_as_linears(model)
        self.takes_padding = _takes_padding(checkpoint)
        return self.sharded(model) if self.group.size > 1 else model.to(self.backend.device)

    def run(self, inputs: dict[str, Any], settings: dict[str, Any]) -> Tensor:
        cache = {"cache_implementation": "static", "disable_compile": True} if self.options.reuse_cache else {}
        with quietly():
            return self.model.generate(**inputs, **settings, **cache)


def _lacks_for_this_model(setup: Setup) -> str | None:
    options, checkpoint = setup.options, setup.checkpoint()
    if (method := checkpoint.quantization) and (reason := _lacks_a_quantizer(setup, checkpoint)):
        return f"its {method.upper()} kernels are not driven: {reason}"
    model, is_eager = checkpoint.architecture.skeleton, options.attention == "eager"
    # Version 4 drops the cap unasked, which is a fault to report.
    refuses_cap = getattr(checkpoint.architecture.text_config, "attn_logit_softcapping", None) and not is_version_4()
    rounds_unasked = method == "compressed-tensors" and declared_rounding(checkpoint) and not options.engine_rounds
    return first_broken(
        (
            options.dtype != "float32" or not rounds_unasked,
            "it rounds as the checkpoint declares, which float32's limits do not allow for; pass --engine-rounds",
        ),
        (model.can_generate(), f"its {type(model).__name__} has no generate"),
        (is_eager or model._supports_sdpa, "it has no SDPA for this model"),
        (is_eager or not refuses_cap, "its SDPA has no soft cap"),
        (not options.reuse_cache or _has_a_static_cache(model), "it has no static cache for this model"),
        (setup.world_size == 1 or _can_be_split(checkpoint), "AutoTP has no plan for this model"),
    )


def _stated_quantization(checkpoint: Checkpoint) -> dict[str, Any] | None:
    settings = checkpoint.settings
    return settings.get("quantization_config") or (settings.get("text_config") or {}).get("quantization_config")


def _lacks_a_quantizer(setup: Setup, checkpoint: Checkpoint) -> str | None:
    from transformers.quantizers import AutoHfQuantizer

    if setup.world_size > 1:
        return "AutoTP does not split quantised weights"
    try:
        with quietly():
            if not (stated := _stated_quantization(checkpoint)) or not AutoHfQuantizer.supports_quant_method(stated):
                return "transformers has no quantizer for this config.json"
            quantizer = AutoHfQuantizer.from_config(stated, pre_quantized=True)
            quantizer.validate_environment(device_map=None, weights_only=True)
    except Exception as error:  # Each quantizer refuses a missing library or device in its own way.
        return first_line(error)
    return None


def _takes_padding(checkpoint: Checkpoint) -> bool:
    """Padding on the left needs a mask, and would move learned positions unless the model can be told its own."""
    takes = inspect.signature(checkpoint.architecture.skeleton.forward).parameters
    is_masked = "attention_mask" in takes and "state" not in takes  # RWKV's kind takes a mask, and ignores it.
    return is_masked and ("position_ids" in takes or not checkpoint.max_positions)


def _has_a_static_cache(model: Any) -> bool:
    takes = inspect.signature(model.forward).parameters.keys()
    is_declared = model._can_compile_fullgraph or any(".experts" in name for name, _ in model.named_modules())
    return bool(is_declared and not is_recurrent(model) and {"cache", "past_key_values"} & takes)


def _can_be_split(checkpoint: Checkpoint) -> bool:
    """Whether the layers are of the usual kind, in which nothing but the linears is as wide as all the heads."""

    def is_usual(name: str, module: nn.Module) -> bool:
        if isinstance(module, nn.Linear):
            return bool(_SPLIT_RIGHTLY.fullmatch(name))
        sizes = [each.numel() for each in module.parameters(recurse=False)]
        is_a_norm = "norm" in name and ("." not in name or sizes == [checkpoint.head_dim])
        return not sizes or is_a_norm or name.startswith("mlp.")

    model = checkpoint.architecture.skeleton
    modules = (each for block in blocks_of(model).values() for each in block.named_modules())
    return model.config.get_text_config() is model.config and all(is_usual(*each) for each in modules)
