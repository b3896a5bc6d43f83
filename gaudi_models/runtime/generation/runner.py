"""Runs a decoder's steps, and owns what outlives one: caches and graphs."""

from collections.abc import Callable, Hashable

import torch.nn.functional as F
from torch import Tensor

from gaudi_models.runtime.backends.attention import LONGEST_UNTILED
from gaudi_models.runtime.backends.base import Backend, StepFunction
from gaudi_models.runtime.cache import KVCache
from gaudi_models.runtime.layers.step import Branches, StepInputs
from gaudi_models.runtime.models.decoder import Decoder, RunRegion, run_directly

Outputs = tuple[Tensor, ...]


class StepRunner:
    def __init__(self, model: Decoder, backend: Backend) -> None:
        self.model, self.backend, self.options = model, backend, backend.options
        self.cache_allocations = 0
        self.positions = 0  # of one row, through the model
        self.rereads = 0
        self.rehearsed: set[int] | None = None  # during a warm-up: the capacities at which a row was read anew
        self._kept: dict[tuple[int, int], KVCache] = {}
        self._graphs: dict[Hashable, StepFunction] = {}
        self._captures_prefill = backend.compiles_prefill and not self.options.limit_graphs
        # With no buckets, each length of request is a shape, and keeping them all would fill the memory.
        self._keeps_one_shape = backend.records_quickly and not self.options.bucket_size

    @property
    def kept_caches(self) -> list[KVCache]:
        return list(self._kept.values())

    def empty_cache(self, batch_size: int, capacity: int) -> KVCache:
        """A cache of at least this capacity.

        reuse_cache keeps one, and replaces it when it is too small. Without that flag a cache dies with
        its request, unless graphs were recorded: they hold its address, so one is kept for each shape.
        """
        reuse = self.options.reuse_cache
        for (rows, slots), cache in self._kept.items():
            if rows == batch_size and (slots == capacity or (reuse and slots > capacity)):
                cache.clear()
                return cache
        if reuse or self._keeps_one_shape:
            self._kept.clear()
            self._graphs.clear()
        cache = self.model.allocate_cache(batch_size, capacity, self.backend)
        self.cache_allocations += 1
        if reuse or self.backend.records_graphs:
            self._kept[batch_size, capacity] = cache
        return cache

    def drop_graphs(self) -> None:
        self._graphs.clear()
        if not self.options.reuse_cache:
            self._kept.clear()

    def prefill(self, inputs: StepInputs, cache: KVCache | None, with_hidden: bool = False) -> Outputs:
        """Logits [B, V] at slot `inputs.last`, and if wanted what the head reads at every slot, [B, T, H]."""

        def step(inputs: StepInputs, run: RunRegion) -> Outputs:
            hidden = self.model(inputs, self.backend, cache, None, run)
            if self.options.trim_logits:
                logits = self.model.logits(hidden.index_select(1, inputs.last), self.backend, run)
            else:
                logits = self.model.logits(hidden, self.backend, run).index_select(1, inputs.last)
            return self._outputs(logits, hidden if with_hidden else None)

        return self._run(step, inputs, ("prefill", cache, with_hidden), capture=self._captures_prefill)

    def decode(self, inputs: StepInputs, cache: KVCache, span: int, with_hidden: bool = False) -> Outputs:
        """As `prefill`, after one more token per row."""

        def step(inputs: StepInputs, run: RunRegion) -> Outputs:
            hidden = self.model(inputs, self.backend, cache, span, run)
            return self._outputs(self.model.logits(hidden, self.backend, run), hidden if with_hidden else None)

        return self._run(step, inputs, ("decode", cache, span, with_hidden), capture=True)

    def reread(self, texts: Tensor, row: int, padding: int, cache: KVCache) -> None:
        """Replaces what the cache holds of one row of `texts` [B, T], which have no padding. No graph is made."""
        self.rereads += 1
        backend, length = self.backend, texts.shape[1]
        index, single = backend.upload([row]).long(), self.model.allocate_cache(1, length, backend)
        inputs = StepInputs(texts.index_select(0, index), backend.upload([0]), backend.upload([length - 1]))
        self.model(inputs, backend, single, None, run_directly)
        cache.replace_row(index, backend.upload(range(padding, padding + length)).long(), single)

    def score(self, inputs: StepInputs, positions: int, branches: Branches | None = None) -> Tensor:
        """Log-probabilities [B, positions, V] after the last tokens of left-padded rows, with no cache."""

        def step(inputs: StepInputs, run: RunRegion) -> Outputs:
            if virtual := self.model.virtual_tokens:  # any tokens serve as their stand-ins
                inputs = StepInputs(F.pad(inputs.tokens, (virtual, 0)), inputs.padding, inputs.last + virtual)
            hidden = self.model(inputs, self.backend, None, None, run, branches)
            return (self.model.logits(hidden[:, -positions:].contiguous(), self.backend, run).log_softmax(-1),)

        return self._run(step, inputs, ("score", positions), capture=self._captures_prefill)[0]

    def _outputs(self, logits: Tensor, hidden: Tensor | None) -> Outputs:
        return logits.squeeze(1), *([] if hidden is None else [self.model.norm(hidden, self.backend)])

    def _run(
        self, step: Callable[[StepInputs, RunRegion], Outputs], inputs: StepInputs, key: Hashable, capture: bool
    ) -> Outputs:
        backend = self.backend
        self.positions += inputs.tokens.shape[1]
        # A tiled prefill gains nothing from a graph, which would keep the memory of all its tiles.
        short = inputs.tokens.shape[1] <= LONGEST_UNTILED
        run = backend.compiler.run if backend.compiler and short and (capture or self.options.compile) else run_directly
        if short and capture and backend.records_graphs:
            key = (key, tuple(inputs.tokens.shape))
            if key not in self._graphs:
                if self._keeps_one_shape:
                    self._graphs.clear()
                self._graphs[key] = backend.record(lambda *tensors: step(StepInputs(*tensors), run), inputs)
            return tuple(each.clone() for each in self._graphs[key](*inputs))  # the next replay overwrites them
        result = step(inputs, run)
        backend.flush()  # or each sampler would be compiled together with each prompt width
        return result
