"""The cache of a caller's own decode loop."""

from torch import Tensor

from gaudi_models.base.buckets import round_up
from gaudi_models.errors import OptionError
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.models.decoder import Decoder

_USUAL_BUCKET = 128


class PastKeyValues:
    """A static cache and how much of it is used. It grows when it is full."""

    def __init__(self, decoder: Decoder, backend: Backend, batch_size: int, slots: int) -> None:
        self._decoder, self._backend = decoder, backend
        self._bucket = backend.options.bucket_size or _USUAL_BUCKET
        self.cache = decoder.allocate_cache(batch_size, round_up(slots, self._bucket), backend)
        self.used = 0  # slots, those of virtual tokens included

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return max(0, self.used - self._decoder.virtual_tokens)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Row i goes on from what was row `beam_idx[i]`."""
        if beam_idx.shape != (self.cache.batch_size,):
            raise OptionError(f"beam_idx must name a row for each of the cache's {self.cache.batch_size}")
        self.cache.reorder(beam_idx.to(self._backend.device))

    def crop(self, max_length: int) -> None:
        """Keeps that many tokens, or drops that many if the number is negative."""
        kept = range(self.get_seq_length())[:max_length]
        self.used = len(kept) + self._decoder.virtual_tokens if kept else 0

    def reset(self) -> None:
        for tensor in self.cache.tensors():  # or each pass would keep the last one's graph of gradients alive
            tensor.detach_()
        self.cache.clear()
        self.used = 0

    def take(self, batch_size: int, slots: int) -> int:
        """Makes room for more tokens, and returns how many slots attention then runs over."""
        if batch_size != self.cache.batch_size:
            raise OptionError(f"past_key_values has {self.cache.batch_size} rows, and the input has {batch_size}")
        self.used += slots
        span = round_up(self.used, self._bucket)
        if span > self.cache.capacity:
            larger = self._decoder.allocate_cache(batch_size, max(span, 2 * self.cache.capacity), self._backend)
            larger.copy_from(self.cache)
            self.cache = larger
        return span
