"""The generation loop."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gaudi_models.base.buckets import plan_shapes
from gaudi_models.base.request import BeamSearch, Envelope, Request, Sampling
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.generation.beams import Beams
from gaudi_models.runtime.generation.contrastive import Contrastive
from gaudi_models.runtime.generation.decoding import Answer, Decoding, Penalize, Steer, TokenByToken
from gaudi_models.runtime.generation.penalties import Penalizer
from gaudi_models.runtime.generation.processors import HostPenalizer
from gaudi_models.runtime.generation.runner import StepRunner
from gaudi_models.runtime.generation.sampling import Sampler, greedy
from gaudi_models.runtime.generation.sequences import Sequences
from gaudi_models.runtime.models.decoder import Decoder
from gaudi_models.runtime.parallel.group import RankGroup

logger = logging.getLogger(__name__)

# Sees the rows so far, and says whether to end the request.
Enough = Callable[[list[list[int]]], bool]
# Sees one row's whole text, and says whether it ends there.
StopAt = Callable[[list[int]], bool]


@dataclass(frozen=True)
class Generation:
    token_ids: list[list[int]]  # new tokens only, with the stop token if there was one
    finish_reasons: list[str]  # "stop" or "length"
    steps: int
    first_token_seconds: float
    decode_seconds: float  # all the other steps
    answers: list[Answer]

    @property
    def endings(self) -> list[tuple[list[int], str]]:
        return list(zip(self.token_ids, self.finish_reasons, strict=True))


class Generator:
    def __init__(self, model: Decoder, backend: Backend, group: RankGroup) -> None:
        self.model, self.backend, self.group = model, backend, group
        self.runner = StepRunner(model, backend)
        self._warmed: Envelope | None = None
        self._warned_of_length = False

    @torch.no_grad()
    def generate(
        self,
        request: Request,
        steer: Steer | None = None,
        enough: Enough | None = None,
        embeddings: Tensor | None = None,
        inputs: list[list[int]] | None = None,
        stop_at: StopAt | None = None,
    ) -> Generation:
        """With `embeddings` [B, T, H], left-padded, the request's prompts give only their lengths.

        `inputs` are the prompts as a caller padded them, which is what transformers' processors would see.
        """
        self._check(request)
        backend, steer = self.backend, steer or (lambda logits, tokens: tokens)
        may_stop = bool(request.stop_token_ids or enough or stop_at)
        started = time.perf_counter()
        decoding = self._decoding(request, embeddings, inputs, stop_at)
        decoding.advance(steer)
        backend.synchronize()
        first_token = time.perf_counter()
        steps = 1
        while steps < request.max_new_tokens:
            looks = may_stop and steps % backend.stop_check_interval == 0
            if looks and (decoding.read() or (enough and enough([each.token_ids for each in decoding.answers()]))):
                break
            decoding.advance(steer)
            steps += 1
        decoding.read()
        answers, seconds = decoding.answers(), time.perf_counter() - first_token
        reasons = ["stop" if answer.stopped else "length" for answer in answers]
        return Generation([each.token_ids for each in answers], reasons, steps, first_token - started, seconds, answers)

    def warm_up(self, envelope: Envelope, samplings: Sequence[Sampling | None] = (None,)) -> None:
        """Runs every shape that a request inside `envelope` can meet, so that none compiles later."""
        widest, budget, virtual = envelope.prompt_width, envelope.max_new_tokens, self.model.virtual_tokens
        self._warmed = replace(envelope, prompt_width=widest + virtual)
        options = self.backend.options
        if not self.backend.compiles_shapes:  # then the only thing to prepare is the reused cache
            if options.reuse_cache:
                largest = envelope.request(widest + virtual, budget)
                self.runner.empty_cache(len(largest.running_prompts), plan_shapes(largest, options).total)
            return
        self.runner.rehearsed = set()
        try:
            self._run_each_shape(envelope, samplings)
        finally:
            self.runner.rehearsed = None

    def _run_each_shape(self, envelope: Envelope, samplings: Sequence[Sampling | None]) -> None:
        widest, budget, virtual = envelope.prompt_width, envelope.max_new_tokens, self.model.virtual_tokens
        for index, sampling in enumerate(samplings):
            self.generate(envelope.request(widest, min(budget, 3) if index else budget, sampling))
        if bucket := self.backend.options.bucket_size:
            # From one below each edge, three tokens decode in that bucket and then cross into the next.
            for edge in range(bucket, widest + virtual + bucket, bucket):
                self.generate(envelope.request(max(1, min(edge - 1 - virtual, widest)), min(budget, 3)))

    def _decoding(
        self, request: Request, embeddings: Tensor | None, inputs: list[list[int]] | None, stop_at: StopAt | None
    ) -> Decoding:
        backend, laid_out = self.backend, request.after_virtual(self.model.virtual_tokens)
        sequences = Sequences(laid_out, plan_shapes(laid_out, backend.options, self._warmed), self.runner, embeddings)
        prompts = request.prompts if embeddings is None else [[] for _ in request.prompts]
        given, sampling = inputs or prompts, request.sampling
        copies = request.search.width if isinstance(request.search, BeamSearch) else 1
        penalize: Penalize
        if request.penalties and request.penalties.processors:
            penalize = HostPenalizer(request, prompts, given, copies, backend)
            sampling = sampling and Sampling(seed=sampling.seed)  # the filters have run by then
        else:
            texts = [prompt for prompt in prompts for _ in range(copies)]
            penalize = Penalizer(request, texts, self.model.config.vocab_size, backend)
        ends = (lambda index, new: stop_at(given[index] + new)) if stop_at else None
        parts = request, sequences, penalize, backend, ends
        if request.search:
            return Beams(*parts) if isinstance(request.search, BeamSearch) else Contrastive(*parts)
        return TokenByToken(*parts, Sampler(sampling, backend, self.group) if sampling else greedy)

    def _check(self, request: Request) -> None:
        request.require_vocabulary(self.model.config.vocab_size)
        self.warn_of_length(max(map(len, request.prompts)) + request.max_new_tokens)

    def warn_of_length(self, length: int) -> None:
        limit = self.model.config.max_positions
        if length > limit and not self._warned_of_length and self.group.rank == 0:
            self._warned_of_length = True
            logger.warning("%d tokens pass max_position_embeddings = %d", length, limit)
