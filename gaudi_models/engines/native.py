"""This package's models as an engine."""

from torch import Tensor

from gaudi_models.backends import create_backend
from gaudi_models.backends.base import Backend
from gaudi_models.checkpoint import Checkpoint
from gaudi_models.engines.protocol import Counts, ForcedRequest, Observation, ObservedRow
from gaudi_models.gaudi.mode import set_mode
from gaudi_models.generation.generator import Generator
from gaudi_models.loading import load_decoder
from gaudi_models.models.decoder import Decoder
from gaudi_models.options import EMULATED, RunOptions
from gaudi_models.parallel.group import join_ranks


def open_backend(options: RunOptions) -> Backend:
    if options.on_gaudi:
        set_mode(options)  # in time for lazy mode, and for the emulator; the backend checks what came of it
    if options.device == EMULATED:
        from gaudi_models import emulator

        emulator.install(options.emulated_card, options.emulated_release)
    return create_backend(options)


class NativeEngine:
    def __init__(
        self, checkpoint: Checkpoint, options: RunOptions, model: Decoder | None = None, deepspeed: bool = False
    ) -> None:
        """`model` spares loading: one that an earlier engine loaded for this checkpoint, dtype and device."""
        self.checkpoint = checkpoint
        self.backend = open_backend(options)
        self.group = join_ranks(self.backend, deepspeed)
        self.model = model or load_decoder(checkpoint, self.backend, self.group)
        self.generator = Generator(self.model, self.backend, self.group)

    def counts(self) -> Counts:
        backend, runner = self.backend, self.generator.runner
        return Counts(backend.graph_count, runner.cache_allocations, self.group.collectives, backend.compiled_shapes)

    def observe(self, forced: ForcedRequest) -> Observation:
        seen: list[tuple[Tensor, Tensor]] = []

        def steer(logits: Tensor, chosen: Tensor) -> Tensor:
            step = len(seen)
            seen.append((logits, chosen))
            return self.backend.upload([row[min(step, len(row) - 1)] for row in forced.token_ids])

        before = self.counts()
        generation = self.generator.generate(forced.request, steer)
        counts = self.counts().since(before)

        # On the host and afterwards, so that being watched adds nothing to what the device runs.
        steps = [(logits.cpu().log_softmax(-1), chosen.tolist()) for logits, chosen in seen]
        rows = []
        for row, watched in enumerate(forced.watched):
            mine = [(logprobs[row], chosen[row]) for logprobs, chosen in steps[: len(watched)]]
            rows.append(
                ObservedRow(
                    token_ids=generation.token_ids[row],
                    finish_reason=generation.finish_reasons[row],
                    logprobs=[logprobs[ids].tolist() for (logprobs, _), ids in zip(mine, watched, strict=False)],
                    chosen=[token for _, token in mine],
                    chosen_logprobs=[logprobs[token].item() for logprobs, token in mine],
                )
            )
        return Observation(rows, generation.steps, counts)
