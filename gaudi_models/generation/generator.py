"""The generation loop."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gaudi_models.backends.base import Backend
from gaudi_models.buckets import plan_shapes
from gaudi_models.generation.rows import Rows
from gaudi_models.generation.runner import StepRunner
from gaudi_models.generation.sampling import Sampler, greedy
from gaudi_models.generation.sequences import Sequences
from gaudi_models.models.decoder import Decoder
from gaudi_models.options import Envelope, Request, Sampling
from gaudi_models.parallel.group import RankGroup

logger = logging.getLogger(__name__)

# Sees each step's logits [B, V] and chosen tokens [B], and returns the tokens to go on with.
Steer = Callable[[Tensor, Tensor], Tensor]
# Sees the rows so far, and says whether to end the request.
Enough = Callable[[list[list[int]]], bool]


@dataclass(frozen=True)
class Generation:
    token_ids: list[list[int]]  # new tokens only, with the stop token if there was one
    finish_reasons: list[str]  # "stop" or "length"
    steps: int
    first_token_seconds: float
    decode_seconds: float  # all the other steps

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
    def generate(self, request: Request, steer: Steer | None = None, enough: Enough | None = None) -> Generation:
        self._check(request)
        backend = self.backend
        choose = Sampler(request.sampling, backend, self.group) if request.sampling else greedy
        rows = Rows(len(request.prompts), request.stop_token_ids)
        may_stop = bool(request.stop_token_ids or enough)

        def take(logits: Tensor) -> Tensor:
            tokens = choose(logits)
            backend.flush()
            tokens = steer(logits, tokens) if steer else tokens
            rows.append(tokens)
            return tokens

        started = time.perf_counter()
        sequences = Sequences(request, plan_shapes(request, backend.options, self._warmed), self.runner)
        tokens = take(sequences.start())
        backend.synchronize()
        first_token = time.perf_counter()
        steps = 1
        while steps < request.max_new_tokens:
            if may_stop and steps % backend.stop_check_interval == 0:
                rows.read()
                if all(rows.stopped) or (enough and enough(rows.token_ids)):
                    break
            tokens = take(sequences.extend(tokens))
            steps += 1
        rows.read()
        reasons = ["stop" if stopped else "length" for stopped in rows.stopped]
        return Generation(rows.token_ids, reasons, steps, first_token - started, time.perf_counter() - first_token)

    def warm_up(self, envelope: Envelope, samplings: Sequence[Sampling | None] = (None,)) -> None:
        """Runs every shape that a request inside `envelope` can meet, so that none compiles later."""
        self._warmed = envelope
        batch_size, widest, budget = envelope.batch_size, envelope.prompt_width, envelope.max_new_tokens
        options = self.backend.options
        if not self.backend.compiles_shapes:  # then the only thing to prepare is the reused cache
            if options.reuse_cache:
                plan = plan_shapes(Request([[0] * widest] * batch_size, budget), options)
                self.runner.empty_cache(batch_size, plan.total)
            return
        for index, sampling in enumerate(samplings):
            self.generate(Request([[0] * widest] * batch_size, min(budget, 3) if index else budget, sampling=sampling))
        if bucket := options.bucket_size:
            # From one below each edge, three tokens decode in that bucket and then cross into the next.
            for edge in range(bucket, widest + bucket, bucket):
                self.generate(Request([[0] * max(1, min(edge - 1, widest))] * batch_size, min(budget, 3)))

    def _check(self, request: Request) -> None:
        config = self.model.config
        request.require_vocabulary(config.vocab_size)
        length = max(map(len, request.prompts)) + request.max_new_tokens
        if length > config.max_positions and not self._warned_of_length and self.group.rank == 0:
            self._warned_of_length = True
            logger.warning("%d tokens pass max_position_embeddings = %d", length, config.max_positions)
