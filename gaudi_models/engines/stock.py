"""transformers' own models; on several ranks, under DeepSpeed's AutoTP."""

from pathlib import Path
from typing import Any

from torch import Tensor

from gaudi_models.base.files import as_libraries_read
from gaudi_models.engines.huggingface import GenerateEngine, is_gptq
from gaudi_models.engines.protocol import Setup
from gaudi_models.errors import first_broken
from gaudi_models.inputs.transformers_compat import is_version_4, loading_arguments
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.opening import open_backend


class StockEngine(GenerateEngine):
    package = "transformers"

    @classmethod
    def cannot(cls, setup: Setup) -> str | None:
        options = setup.options
        # Version 4 drops the cap unasked, which is a fault to report.
        refuses_cap = DecoderCheckpoint(Path(setup.folder)).config.attention_cap and not is_version_4()
        return first_broken(
            (not options.on_gaudi, "on a Gaudi, use --engine optimum-habana"),
            (options.attention != "flash_causal", "it has no causal flag"),
            (not options.bucket_size, "it has no buckets"),
            (not (options.graphs or options.compile), "its graphs and compiled path are not driven"),
            (not is_gptq(setup), "its GPTQ kernels are not driven"),
            (options.attention == "eager" or not refuses_cap, "its SDPA has no soft cap"),
            (options.use_kv_cache, "it always uses a KV cache"),
            (options.trim_logits, "it always trims logits"),
            (not options.softmax_bf16, "it has no choice of softmax"),
            (setup.world_size == 1 or not options.reuse_cache, "its static cache does not know of AutoTP's shards"),
        )

    @classmethod
    def open(cls, setup: Setup) -> "StockEngine":
        return cls(setup, open_backend(setup.options))

    def load(self, config: Any) -> Any:
        import transformers

        attention = "eager" if self.options.attention == "eager" else "sdpa"
        model = transformers.AutoModelForCausalLM.from_pretrained(
            as_libraries_read(Path(self.setup.folder)),
            config=config,
            use_safetensors=True,
            **loading_arguments(self.backend.dtype, attention),
        )
        model.generation_config = transformers.GenerationConfig()  # no penalties or sampling of the checkpoint's
        return self.sharded(model.eval()) if self.group.size > 1 else model.eval().to(self.backend.device)

    def run(self, inputs: dict[str, Any], settings: dict[str, Any]) -> Tensor:
        cache = {"cache_implementation": "static", "disable_compile": True} if self.options.reuse_cache else {}
        return self.model.generate(**inputs, **settings, **cache)
