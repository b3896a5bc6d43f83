"""A batch in progress: give it the next tokens, and it returns the next logits."""

import torch.nn.functional as F
from torch import Tensor

from gaudi_models.buckets import ShapePlan
from gaudi_models.generation.runner import StepRunner
from gaudi_models.layers.step import StepInputs
from gaudi_models.options import Request


class Sequences:
    def __init__(self, request: Request, plan: ShapePlan, runner: StepRunner) -> None:
        self._runner, self._plan = runner, plan
        self._used = width = request.prompt_width
        self._cache = None
        filled = plan.span(width)
        if runner.options.use_kv_cache:
            self._cache = runner.empty_cache(len(request.prompts), plan.capacity(width))
            filled = plan.prefill_width
        pad, upload = [request.pad_token_id], runner.backend.upload
        self._inputs = StepInputs(
            tokens=upload([pad * (width - len(row)) + row + pad * (filled - width) for row in request.prompts]),
            padding=upload([width - len(row) for row in request.prompts]),
            last=upload([width - 1]),
        )

    def start(self) -> Tensor:
        return self._runner.prefill(self._inputs, self._cache)

    def extend(self, tokens: Tensor) -> Tensor:
        self._used += 1
        previous, span = self._inputs, self._plan.span(self._used)
        if self._cache is None:  # every step runs the whole text again
            last = previous.last + 1
            text = F.pad(previous.tokens, (0, span - previous.tokens.shape[1]))
            self._inputs = StepInputs(text.index_copy(1, last.long(), tokens[:, None]), previous.padding, last)
            return self.start()
        if self._used > self._cache.capacity:
            larger = self._runner.empty_cache(self._cache.batch_size, self._plan.capacity(self._used))
            larger.copy_from(self._cache)
            self._cache = larger
        self._inputs = StepInputs(tokens[:, None], previous.padding, previous.last + 1)
        return self._runner.decode(self._inputs, self._cache, span)
