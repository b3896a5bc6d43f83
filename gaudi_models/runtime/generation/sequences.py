"""A batch in progress: give it the next tokens, and it returns the next logits."""

import torch.nn.functional as F
from torch import Tensor

from gaudi_models.base.buckets import ShapePlan
from gaudi_models.base.request import ContrastiveSearch, Request
from gaudi_models.runtime.generation.rereading import Rereader
from gaudi_models.runtime.generation.runner import Outputs, StepRunner
from gaudi_models.runtime.layers.step import StepInputs


class Sequences:
    def __init__(self, request: Request, plan: ShapePlan, runner: StepRunner, embeddings: Tensor | None = None) -> None:
        """`embeddings` [B, T, H] take the place of the last T slots of the left-padded prompts."""
        self._runner, self.plan, prompts = runner, plan, request.running_prompts
        self._with_hidden = isinstance(request.search, ContrastiveSearch)
        self._used = width = request.prompt_width
        self._cache = None
        filled = plan.span(width)
        if runner.options.use_kv_cache:
            self._cache = runner.empty_cache(len(prompts), plan.capacity(width))
            filled = plan.prefill_width
        pad, upload = [request.pad_token_id], runner.backend.upload
        text = upload([pad * (width - len(row)) + row + pad * (filled - width) for row in prompts])
        if embeddings is not None:
            copies = embeddings.repeat_interleave(len(prompts) // len(embeddings), 0)
            text = F.pad(copies, (0, 0, width - copies.shape[1], filled - width))
        elif runner.options.input_embeds:
            text = runner.model.embed_tokens(text)
        if text.is_floating_point():
            runner.backend.flush()  # or this would be compiled together with whatever came before it
        padding, rope = [width - len(row) for row in prompts], runner.model.config.rope
        self.inputs = StepInputs(text, upload(padding), last=upload([width - 1]))
        rereads = self._cache is not None and rope.kind == "longrope"
        self._rereader = Rereader(runner, self.inputs, padding, rope.trained_positions + 1) if rereads else None

    def start(self) -> Outputs:
        return self._runner.prefill(self.inputs, self._cache, self._with_hidden)

    def extend(self, tokens: Tensor) -> Outputs:
        self._used += 1
        previous, span = self.inputs, self.plan.span(self._used)
        if self._cache is None:  # every step runs the whole text again
            last, text, new = previous.last + 1, previous.tokens, tokens[:, None]
            text = F.pad(text, (0, 0) * (text.dim() - 2) + (0, span - text.shape[1]))
            new = self._runner.model.embed_tokens(new) if text.is_floating_point() else new
            self.inputs = StepInputs(text.index_copy(1, last.long(), new), previous.padding, last)
            logits, *hidden = self.start()
            return logits, *(each.index_select(1, last) for each in hidden)
        if self._used > self._cache.capacity:
            larger = self._runner.empty_cache(self._cache.batch_size, self.plan.capacity(self._used))
            larger.copy_from(self._cache)
            self._cache = larger
        self.inputs = StepInputs(tokens[:, None], previous.padding, previous.last + 1)
        if self._rereader:
            self._rereader.note(self.inputs, self._used, self._cache)
        return self._runner.decode(self.inputs, self._cache, span, self._with_hidden)

    def reorder(self, rows: Tensor) -> None:
        """Row i goes on from what was row `rows[i]`, which is one of the same prompt."""
        if self._cache is None:
            self.inputs = self.inputs._replace(tokens=self.inputs.tokens.index_select(0, rows))
            self._runner.backend.flush()
        else:
            self._cache.reorder(rows)
        if self._rereader:
            self._rereader.reorder(rows)
