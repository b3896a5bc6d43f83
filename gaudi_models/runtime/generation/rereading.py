"""LongRoPE turns a whole row by other angles once it outgrows the trained length, so its cache is then made anew."""

import torch
from torch import Tensor

from gaudi_models.runtime.cache import KVCache
from gaudi_models.runtime.generation.runner import StepRunner
from gaudi_models.runtime.layers.step import StepInputs


class Rereader:
    """Each row is read alone and at one length, so one shape serves them all and no row depends on another."""

    def __init__(self, runner: StepRunner, prompts: StepInputs, padding: list[int], length: int) -> None:
        """`length` is the first that takes the long angles."""
        self._runner, self._padding, self._length = runner, padding, length
        text, self._is_first = prompts.tokens, True
        slots = (torch.arange(length, device=text.device) + prompts.padding[:, None]).clamp(max=text.shape[1] - 1)
        self._text = text.gather(1, _spread(slots, text))  # [B, length], or its embeddings, with no padding
        runner.backend.flush()

    def note(self, inputs: StepInputs, used: int, cache: KVCache) -> None:
        """Call it before each decode step, whose token is the last of `used` slots."""
        runner, text = self._runner, self._text
        new = runner.model.embed_tokens(inputs.tokens) if text.is_floating_point() else inputs.tokens
        positions = (inputs.last - inputs.padding).clamp(max=self._length - 1)[:, None]
        self._text = text.scatter(1, _spread(positions, text), new.to(text.dtype))
        rows = {row: padding for row, padding in enumerate(self._padding) if used - padding == self._length}
        if runner.rehearsed is not None and used >= self._length and cache.capacity not in runner.rehearsed:
            runner.rehearsed.add(cache.capacity)  # A padded row gets here later, and so in a larger cache.
            rows = {0: 0}
        # Before a graph, a lazy device launches the scatter with the step's inputs. A warm-up meets it both ways.
        if rows or not runner.backend.records_graphs or (runner.rehearsed is not None and self._is_first):
            runner.backend.flush()
        self._is_first = False
        for row, padding in rows.items():
            runner.reread(self._text, row, padding, cache)

    def reorder(self, rows: Tensor) -> None:
        self._text = self._text.index_select(0, rows)
        self._runner.backend.flush()


def _spread(index: Tensor, text: Tensor) -> Tensor:
    return index.long() if text.dim() == 2 else index.long()[..., None].expand(-1, -1, text.shape[2])
