"""A case's options as optimum-habana's, in the steps that its text-generation example takes."""

import importlib.util
import os
import sys
from typing import Any

import torch
from torch import Tensor

from gaudi_models.engines.huggingface import GenerateEngine
from gaudi_models.engines.optimum_habana.adaptations import import_optimum_habana
from gaudi_models.engines.protocol import Setup
from gaudi_models.errors import OptionError, first_broken
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.transformers_compat import transformers_config
from gaudi_models.runtime.opening import open_backend

_TENSOR_CACHE_VARIABLE = "PT_HPUGRAPH_DISABLE_TENSOR_CACHE"
_SCOPED_ALL_REDUCE = ("llama", "qwen2", "gemma")  # their layers call the sum themselves


class OptimumHabanaEngine(GenerateEngine):
    package = "optimum-habana"

    @classmethod
    def cannot(cls, setup: Setup) -> str | None:
        if not (importlib.util.find_spec("optimum") and importlib.util.find_spec("optimum.habana")):
            raise OptionError(
                f"optimum-habana is not installed for {sys.executable}; install it beside gaudi-models "
                "in an environment of its own, and name that interpreter with --engine-python"
            )
        options, method = setup.options, setup.checkpoint().quantization
        return first_broken(
            (options.on_gaudi, "it needs --device hpu or hpu-emulated"),
            (not options.plain_ops, "it has no switch for all its fused ops"),
            (not method, f"its {method.upper()} kernels are not driven"),
        )

    @classmethod
    def open(cls, setup: Setup) -> "OptimumHabanaEngine":
        options = setup.options
        os.environ.pop(_TENSOR_CACHE_VARIABLE, None)
        if options.limit_graphs and options.bucket_internal and not options.reuse_cache:
            os.environ[_TENSOR_CACHE_VARIABLE] = "1"
        backend = open_backend(options, guest=True)
        import_optimum_habana(options.emulated_release if backend.emulated else None)
        return cls(setup, backend)

    def load(self, checkpoint: Checkpoint) -> Any:
        import transformers
        from optimum.habana.transformers.generation import GaudiGenerationConfig

        model = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.plain_folder,
            config=transformers_config(checkpoint),
            trust_remote_code=checkpoint.trusts_code,
            torch_dtype=self.backend.dtype,
            use_safetensors=True,
        ).eval()
        model.generation_config = GaudiGenerationConfig()  # no penalties or sampling of the checkpoint's
        model = self._on_several_cards(model) if self.group.size > 1 else model.to("hpu")
        if self.options.graphs:
            model = torch.hpu.wrap_in_hpu_graph(model)  # type: ignore[attr-defined]
        if self.options.compile:
            torch.compiler.reset()  # or earlier cases use up the limit on recompiles
            settings: dict[str, Any] = {"keep_input_mutations": True, "force_static_compile": False}
            model.model = torch.compile(model.model, backend="hpu_backend", options=settings)
        return model

    def run(self, inputs: dict[str, Any], settings: dict[str, Any]) -> Tensor:
        from optimum.habana.transformers.generation import GaudiGenerationConfig

        options = self.options
        config = GaudiGenerationConfig(
            **settings,
            use_cache=options.use_kv_cache,
            static_shapes=True,
            bucket_size=options.bucket_size or -1,
            bucket_internal=options.bucket_internal,
            reuse_cache=options.reuse_cache,
            trim_logits=options.trim_logits,
            attn_softmax_bf16=options.softmax_bf16,
            limit_hpu_graphs=options.limit_graphs,
            use_flash_attention=options.attention != "eager",
            flash_attention_causal_mask=options.attention == "flash_causal",
            flash_attention_recompute=options.recompute,
            flash_attention_fast_softmax=options.fast_softmax,
        )
        config.valid_sequence_lengths = inputs["attention_mask"].sum(1).int()  # as under --max_input_tokens
        return self.model.generate(
            **inputs,
            generation_config=config,
            use_model_defaults=False,  # or one request's settings reach the next
            lazy_mode=options.hpu_mode == "lazy",
            hpu_graphs=options.graphs,
            ignore_eos=settings["eos_token_id"] is None,
        )

    def _on_several_cards(self, model: Any) -> Any:
        from deepspeed.module_inject.layers import LinearAllreduce
        from optimum.habana.checkpoint_utils import get_ds_injection_policy
        from optimum.habana.transformers.models.modeling_all_models import ScopedLinearAllReduce

        model = self.sharded(model, injection_policy=get_ds_injection_policy(model.config))
        if model.config.model_type in _SCOPED_ALL_REDUCE:
            for name in [name for name, module in model.named_modules() if type(module) is LinearAllreduce]:
                model.set_submodule(name, ScopedLinearAllReduce(model.get_submodule(name)))
        return model
