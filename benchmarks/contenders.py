"""The ways to serve one request. Each is a function that returns the new tokens, and so has waited for the device."""

import torch

from benchmarks.random_weights import RandomCheckpoint
from gaudi_models.inputs.transformers_compat import dtype_argument, transformers_config
from gaudi_models.runtime.quant.base import held_tensors


class Ours:
    def __init__(self, engine, request):
        self.engine, self._request, self.last = engine, request, None

    def __call__(self):
        self.last = self.engine.generator.generate(self._request)
        return self.last.token_ids

    @property
    def bytes_a_step(self):
        """The weights that one decode step must read. Rows are taken to choose different experts."""
        config, rows, total = self.engine.model.config, len(self._request.prompts), 0
        for name, tensor in held_tensors(self.engine.model).items():
            if ".experts." in name:
                total += tensor.nbytes * min(1, rows * config.moe.experts_per_token / config.moe.num_experts)
            elif "embed_tokens" not in name or tensor is getattr(self.engine.model.lm_head, "weight", None):
                total += tensor.nbytes
        return total


def load_transformers(checkpoint, device, dtype):
    """With its own choice of attention and of experts."""
    import transformers

    arguments, loader = dtype_argument(getattr(torch, dtype)), transformers.AutoModelForCausalLM
    if isinstance(checkpoint, RandomCheckpoint):
        with torch.device(device):
            model = loader.from_config(transformers_config(checkpoint), **arguments)
    else:
        model = loader.from_pretrained(checkpoint.folder, use_safetensors=True, **arguments).to(device)
    model.generation_config = transformers.GenerationConfig()
    return model.eval()


def theirs(checkpoint, device, dtype, request, compiled):
    model, tokens = load_transformers(checkpoint, device, dtype), torch.tensor(request.prompts, device=device)
    settings = {"max_new_tokens": request.max_new_tokens, "do_sample": False, "pad_token_id": 0}
    if compiled:
        settings["cache_implementation"] = "static"
        if device == "cpu":  # on a GPU, a static cache makes transformers compile by itself
            model.forward = torch.compile(model.forward, dynamic=False)

    def generate():
        output = model.generate(tokens, attention_mask=torch.ones_like(tokens), **settings)
        return output[:, tokens.shape[1] :].tolist()

    return generate
