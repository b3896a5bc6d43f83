"""A script for the `serve` fixture that answers as vLLM does, from any model."""

import re
import threading

import torch

from gaudi_models.inputs.transformers_compat import dtype_argument
from gaudi_models.runtime.generation.scoring import continuation_logprobs
from tests.helpers import load_engine

EOS = 2


def transformers_model(folder, rounds_activations=False):
    """Returns a function from T tokens to the log-probabilities [T, V] after each."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **dtype_argument(torch.float32))
    for name, module in model.named_modules() if rounds_activations else ():
        if re.search(r"\.\d+\.", name) and getattr(module, "weight", torch.zeros(0)).dim() == 2:
            module.register_forward_pre_hook(lambda _, inputs: _in_fp8(inputs[0]))
    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens])).logits[0].log_softmax(-1))


def _in_fp8(x):
    scale = x.abs().amax(-1, keepdim=True) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def our_model(folder):
    runner = load_engine(folder).generator.runner
    return lambda tokens: continuation_logprobs(runner, (tokens[:1], [*tokens[1:], 0]))


class StandIn:
    """It decodes greedily. Set `prompt_temperature` for a fault that only the scoring of a prompt shows."""

    def __init__(self, model):
        self.model, self.prompt_temperature, self._lock = model, 1.0, threading.Lock()
        self._answers = {}  # Most requests come again, and a model with no cache is slow.

    def __call__(self, body):
        key = self.model, self.prompt_temperature if body.get("echo") else 0, repr(body)
        with self._lock:
            if key not in self._answers:
                self._answers[key] = self._answer(body)
            return 200, self._answers[key]

    def _answer(self, body):
        text, start = list(body["prompt"]), 0 if body.get("echo") else len(body["prompt"])
        logprobs = self.model(text)
        steps = [None, *(logprobs[:-1] / self.prompt_temperature).log_softmax(-1)]
        for number in range(body["max_tokens"]):
            steps.append((self.model(text) if number else logprobs)[-1])
            text.append(int(steps[-1].argmax()))
            if text[-1] == EOS:
                break
        tokens, tops = [f"token_id:{token}" for token in text[start:]], []
        for token, step in zip(text[start:], steps[start:], strict=True):
            ids = [] if step is None else [token, *step.topk(body["logprobs"]).indices.tolist()]
            tops.append({f"token_id:{each}": step[each].item() for each in ids} or None)
        own = [top and top[token] for token, top in zip(tokens, tops, strict=True)]
        listed = {"tokens": tokens, "token_logprobs": own, "top_logprobs": tops}
        return {"choices": [{"finish_reason": "stop" if text[-1] == EOS else "length", "logprobs": listed}]}
