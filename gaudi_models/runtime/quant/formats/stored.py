"""What the readers of all formats share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gaudi_models.errors import CheckpointError
from gaudi_models.runtime.backends.packed import Codes
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.parallel.plan import Share, picked


@dataclass(frozen=True)
class Grouped:
    """One rank's share of a weight, whose inputs fall into groups of any size and in any order."""

    weight: Codes  # Its zeros and scales are [groups, out].
    groups: Tensor  # [in]

    def of_blocks(self, owners: Tensor, codes: Tensor) -> Codes:
        """`owners` are the groups that the blocks of `codes` belong to."""
        zeros = None if self.weight.zeros is None else self.weight.zeros[owners]
        return replace(self.weight, codes=codes, zeros=zeros, scales=self.weight.scales[owners])

    def dequantized(self) -> Tensor:
        """fp32 [out, in]."""
        return self.of_blocks(self.groups, self.weight.codes).dequantized().T


@dataclass(frozen=True)
class StoredLinear:
    checkpoint: DecoderCheckpoint
    name: str
    shape: tuple[int, ...]  # [out, in], of the whole of it
    share: Share

    @property
    def inputs(self) -> range:
        mine = self.share.along(1, self.shape[1])
        assert isinstance(mine, range)
        return mine

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.checkpoint.tensor_files

    def part(self, part: str) -> Tensor:
        """It has all the outputs of the stored linear, which may be several of ours."""
        return self.checkpoint.view(f"{self.name}.{part}")

    def outputs(self, part: str, stored_shape: Sequence[int]) -> Sequence[int]:
        """Returns this rank's among the stored outputs, once `stored_shape` [out, in] is known to fit the config."""
        own = range(stored_shape[0])[self.checkpoint.place(f"{self.name}.{part}").outputs] if stored_shape else ()
        if (found := [len(own), *stored_shape[1:]]) != list(self.shape):
            raise self.error(f"has shape {found}, but config.json implies {list(self.shape)}")
        mine = self.share.along(0, len(own))
        return own[mine.start : mine.stop] if isinstance(mine, range) else [own[index] for index in mine]

    def words(self, part: str) -> Tensor:
        if (words := self.part(part)).dtype != torch.int32 or words.dim() != 2:
            found = f"{words.dtype} {list(words.shape)}"
            raise self.error(f"has its {part} as {found}, and the format packs into int32 matrices")
        return words

    def error(self, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.checkpoint.folder}: {self.name} {fault}")


def unpacked(words: Tensor, bits: int, wanted: Sequence[int] | None = None) -> Tensor:
    """Returns the `wanted` codes along the last axis as uint8, the lowest bits of a word first."""
    if isinstance(wanted, range) and wanted.step == 1:  # Only the words that hold them are read.
        per_word = 8 * words.element_size() // bits
        first = wanted.start // per_word
        words = words[:, first : -(-wanted.stop // per_word)]
        wanted = range(wanted.start - first * per_word, wanted.stop - first * per_word)
    octets = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).view(len(words), -1)
    codes = octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(1)
    return codes if wanted is None else picked(codes, 1, wanted)
