"""From any attention mask and positions to the step records that the layers read."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_models.runtime.backends.attention import Visibility, mask_of
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.layers.step import Step, visible_keys
from gaudi_models.runtime.models.decoder import Decoder


@dataclass(frozen=True)
class Layout:
    """On the host, so that looking at it does not stall the device."""

    real: Tensor  # bool [B, start + T]: which slots hold a token
    positions: Tensor  # [B, T]
    texts: Tensor | None = None  # [B, T]: which of a row's packed texts each token is of

    @property
    def start(self) -> int:
        return self.real.shape[1] - self.positions.shape[1]

    def lengthened(self, count: int) -> "Layout":
        """By filler on the right, which no earlier token sees."""
        texts = None if self.texts is None else F.pad(self.texts, (0, count), value=-1)
        return Layout(F.pad(self.real, (0, count), value=True), F.pad(self.positions, (0, count)), texts)

    def steps(self, decoder: Decoder, backend: Backend, span: int, mine: slice) -> dict[int | None, Step]:
        """One for each window size. `mine` picks the tokens that this rank runs."""
        config, positions = decoder.config, self.positions.to(backend.device)
        angles = decoder.angles(positions[:, mine], positions.amax(1) + 1)
        slots = torch.arange(self.start, self.real.shape[1], device=backend.device)
        span = span if self.start else len(slots)
        flag = backend.takes_causal_flag(span) and not config.plain_attention
        return {
            window: Step(backend, not self.start, slots, cos, sin, self._visibility(slots.int(), span, window, flag))
            for window, (cos, sin) in angles.items()
        }

    def _visibility(self, slots: Tensor, span: int, window: int | None, causal_flag: bool) -> Visibility:
        padding = (~self.real).sum(1, dtype=torch.int32)
        only_left_padding = self.real.equal(torch.arange(self.real.shape[1]) >= padding[:, None])
        if only_left_padding and self.texts is None and not self.start:
            return visible_keys(slots, span, padding.to(slots.device), window, causal_flag)
        keys, no_padding = torch.arange(span, device=slots.device).int(), torch.zeros_like(padding).to(slots.device)
        seen = F.pad(self.real, (0, span - self.real.shape[1])).to(slots.device)[:, None]  # [B, 1, S]
        if self.texts is not None:
            texts = self.texts.to(slots.device)
            seen = seen & (texts[:, :, None] == texts[:, None])
        mask = mask_of(slots, keys, no_padding, window) & (seen | (slots[:, None] == keys))[:, None]
        return Visibility(keys, no_padding, mask)


def packed_texts(positions: Tensor) -> Tensor | None:
    """As in transformers, a position that does not follow the last one starts a new text."""
    starts = F.pad(positions.diff() != 1, (1, 0))
    return starts.cumsum(1) if starts.any() else None
