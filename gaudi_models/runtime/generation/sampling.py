"""Choosing the next token, on the device."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gaudi_models.base.request import Processors, Sampling
from gaudi_models.errors import OptionError
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.parallel.group import RankGroup


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1).int()


class Sampler:
    """Inverts the fp32 distribution at numbers drawn on the host, so a seed means the same on any device."""

    def __init__(self, sampling: Sampling, backend: Backend, group: RankGroup) -> None:
        self._backend, self._group = backend, group
        self._random = random.Random(sampling.seed)
        self._warpers = list(warpers(sampling, Processors()))

    def __call__(self, logits: Tensor) -> Tensor:
        for warper in self._warpers:
            logits = warper(None, logits)
        cumulative = logits.softmax(-1).cumsum(-1)
        # In (0, 1] and exact in fp32, so that a token of probability zero is never reached.
        draws = [[self._random.randint(1, 2**24) / 2**24] for _ in range(logits.shape[0])]
        threshold = self._backend.upload(draws, torch.float32) * cumulative[:, -1:]
        # Devices may round a cumulative sum differently from run to run, and ranks must not part ways.
        return self._group.agree((cumulative < threshold).sum(-1).int())


def warpers(sampling: Sampling, settings: Processors) -> Iterator[Any]:
    """In transformers' order."""
    if not sampling.reshapes and settings == Processors():
        return
    import transformers

    yield transformers.TemperatureLogitsWarper(float(sampling.temperature))
    if settings.top_h is not None:
        if not hasattr(transformers, "TopHLogitsWarper"):
            raise OptionError("top_h needs transformers 5; set it to None, or null, to switch it off")
        yield transformers.TopHLogitsWarper(settings.top_h)
    if sampling.top_k is not None:
        yield transformers.TopKLogitsWarper(sampling.top_k)
    if sampling.top_p < 1:
        yield transformers.TopPLogitsWarper(sampling.top_p)
    if sampling.min_p:
        yield transformers.MinPLogitsWarper(sampling.min_p)
    if settings.typical_p < 1:
        yield transformers.TypicalLogitsWarper(settings.typical_p)
    if 0 < settings.epsilon_cutoff < 1:
        yield transformers.EpsilonLogitsWarper(settings.epsilon_cutoff)
    if 0 < settings.eta_cutoff < 1:
        yield transformers.EtaLogitsWarper(settings.eta_cutoff)
