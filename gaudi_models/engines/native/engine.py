"""This package's models as an engine."""

from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Envelope, Request, Sampling
from gaudi_models.engines.generation_config import generation_config
from gaudi_models.engines.native.fp8_use import observe_fp8
from gaudi_models.engines.protocol import (
    Counts,
    Engine,
    ForcedRequest,
    Fp8Use,
    GeneratedRow,
    Observation,
    Pace,
    ScoredRow,
    ScoreRequest,
    Setup,
)
from gaudi_models.engines.steps import generated_rows, observed_rows, scored_row
from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.hpu.attention import WIDEST_HEAD
from gaudi_models.runtime.generation.generator import Generator
from gaudi_models.runtime.generation.scoring import continuation_logprobs, score_pairs
from gaudi_models.runtime.generation.strategy import read_strategy
from gaudi_models.runtime.loading import load_decoder
from gaudi_models.runtime.models import UnsupportedError
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.models.decoder import Decoder
from gaudi_models.runtime.opening import open_backend
from gaudi_models.runtime.parallel.group import RankGroup, join_ranks
from gaudi_models.runtime.quant.passes import require_known_format

# Is told of the device and the ranks, and returns what is to see each weight as it loads.
LoadWatcher = Callable[[Backend, RankGroup], Callable[[str, Tensor], None]]


class NativeEngine(Engine):
    forces_greedy = forces_sampled = can_search = takes_adapters = takes_embeddings = splits_batches = True
    rounds_to_fp8 = renders_prompts = keeps_counts = can_train = can_segment = takes_min_p = shows_draws = True
    backend: Backend

    def __init__(
        self,
        checkpoint: DecoderCheckpoint,
        options: RunOptions,
        model: Decoder | None = None,
        deepspeed: bool = False,
        watcher: LoadWatcher | None = None,
    ) -> None:
        """`model` spares loading: one that an earlier engine loaded for this checkpoint, dtype and device."""
        self.checkpoint = checkpoint
        self.backend = open_backend(options.with_plain_ops(checkpoint.config.plain_ops))
        self.group = join_ranks(self.backend, deepspeed)
        see = watcher(self.backend, self.group) if watcher else None
        self.model = model or load_decoder(checkpoint, self.backend, self.group, see)
        self.generator = Generator(self.model, self.backend, self.group)
        self._earlier_fallbacks = self.backend.fallbacks

    @classmethod
    def cannot(cls, setup: Setup) -> str | None:
        try:
            require_known_format(DecoderCheckpoint(Path(setup.folder)))
        except UnsupportedError as error:
            return str(error)
        return None

    @classmethod
    def open(cls, setup: Setup, model: Decoder | None = None) -> "NativeEngine":
        return cls(DecoderCheckpoint(Path(setup.folder)), setup.options, model)

    def describe(self) -> str:
        return self.backend.describe()

    def notes(self) -> list[str]:
        config, backend, notes = self.model.config, self.backend, self.backend.notes()
        if config.plain_attention and backend.attention_path != "eager":
            notes.append(f"no fused kernel is trusted with {config.plain_attention}, so attention is plain torch")
        if config.latent and backend.options.quantizes:
            notes.append("latent attention and its cache stay out of FP8")
        if backend.options.on_gaudi and config.latent and config.latent.rank + config.rope.width > WIDEST_HEAD:
            notes.append("FusedSDPA is not known to take so wide a latent, so a decode step's attention is plain torch")
        if backend.options.on_gaudi and config.moe and config.moe.clamp:
            notes.append("the fused experts op is not known to clamp, so experts are plain torch")
        return notes

    def fp8_use(self) -> Fp8Use | None:
        return observe_fp8(self.model, self.backend) if self.backend.options.quantizes else None

    def warm_up(self, envelope: Envelope, samplings: Sequence[Sampling | None]) -> None:
        self.generator.warm_up(envelope, samplings)

    def generate(self, request: Request) -> list[GeneratedRow]:
        return self.generate_counted(request)[0]

    def generate_until(self, request: Request, enough: Callable[[list[list[int]]], bool]) -> list[list[int]]:
        return self.generator.generate(request, enough=enough).token_ids

    def time(self, request: Request) -> Pace:
        generation = self.generator.generate(request)
        return Pace(generation.first_token_seconds, generation.decode_seconds, generation.steps)

    def score(self, request: ScoreRequest) -> list[ScoredRow]:
        runner, pairs = self.generator.runner, request.pairs
        if not request.top:  # Then two figures for each pair are all that leaves the device.
            return [
                ScoredRow(*row)
                for row in score_pairs(runner, pairs, request.batch_size, request.buckets, request.quiet)
            ]
        return [
            scored_row(continuation_logprobs(runner, pair), pair[1], request.top, watched)
            for pair, watched in zip(pairs, request.watched or [[]] * len(pairs), strict=True)
        ]

    def spare_model(self) -> Decoder:
        return self.model

    def generate_counted(self, request: Request) -> tuple[list[GeneratedRow], Observation]:
        """The observation has only steps and counts."""
        seen: list[Tensor] = []

        def watch(logits: Tensor, chosen: Tensor) -> Tensor:
            seen.append(logits)
            return chosen

        before = self._counts()
        generation = self.generator.generate(_as_read(request), watch)
        counted = Observation([], generation.steps, self._counts().since(before))
        return generated_rows(seen, generation.endings, [answer.origins for answer in generation.answers]), counted

    def observe(self, forced: ForcedRequest) -> Observation:
        seen: list[Tensor] = []
        choices: list[Tensor] = []

        def steer(logits: Tensor, chosen: Tensor) -> Tensor:
            seen.append(logits)
            choices.append(chosen)
            return self.backend.upload(forced.tokens_at(len(seen) - 1))

        self._spoil_kept_caches()
        before = self._counts()
        generation = self.generator.generate(_as_read(forced.request), steer)
        counts = self._counts().since(before)
        return Observation(observed_rows(forced, seen, choices, generation.endings), generation.steps, counts)

    def draws(self, request: Request) -> list[tuple[Tensor, list[int]]]:
        steps: list[tuple[Tensor, Tensor]] = []

        def watch(logits: Tensor, chosen: Tensor) -> Tensor:
            steps.append((logits, chosen))
            return chosen

        self.generator.generate(_as_read(request), watch)
        return [(logits.cpu(), chosen.tolist()) for logits, chosen in steps]

    def _spoil_kept_caches(self) -> None:
        """As an earlier request that overflowed would leave them. A mask hides any other stale value."""
        for cache in self.generator.runner.kept_caches:
            cache.fill(float("nan"))

    def _counts(self) -> Counts:
        backend, runner, waits = self.backend, self.generator.runner, 0
        compiled_shapes = backend.compiled_shapes  # first, since asking makes the host wait
        if backend.emulated:
            from gaudi_models.runtime.emulator.card import CARD

            compiled_shapes, waits = CARD.tally.compilations, CARD.tally.waits  # It sees single ops too.
        return Counts(
            graphs=backend.graph_count,
            cache_allocations=runner.cache_allocations,
            collectives=self.group.collectives,
            compiled_shapes=compiled_shapes,
            positions=runner.positions,
            waits=waits,
            rereads=runner.rereads,
            fallbacks=tuple(sorted(backend.fallbacks - self._earlier_fallbacks)),
        )


def _as_read(request: Request) -> Request:
    """A judged request goes through the reader of users' generation settings, so that its faults show too."""
    seed = request.sampling.seed if request.sampling else 0
    return read_strategy(Settings(generation_config(request), "the request"), seed).applied_to(request)
