"""Choosing the next token, on the device."""

import random
from typing import Any

import torch
from torch import Tensor

from gaudi_models.backends.base import Backend
from gaudi_models.parallel.group import RankGroup
from gaudi_models.request import Sampling


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1).int()


class Sampler:
    """Inverts the fp32 distribution at numbers drawn on the host, so a seed means the same on any device."""

    def __init__(self, sampling: Sampling, backend: Backend, group: RankGroup) -> None:
        self._backend, self._group = backend, group
        self._random = random.Random(sampling.seed)
        self._warpers = _warpers(sampling)

    def __call__(self, logits: Tensor) -> Tensor:
        for warper in self._warpers:
            logits = warper(None, logits)
        cumulative = logits.softmax(-1).cumsum(-1)
        # In (0, 1] and exact in fp32, so that a token of probability zero is never reached.
        draws = [[self._random.randint(1, 2**24) / 2**24] for _ in range(logits.shape[0])]
        threshold = self._backend.upload(draws, torch.float32) * cumulative[:, -1:]
        # Devices may round a cumulative sum differently from run to run, and ranks must not part ways.
        return self._group.agree((cumulative < threshold).sum(-1).int())


def _warpers(sampling: Sampling) -> list[Any]:
    if not sampling.reshapes:
        return []
    import transformers

    warpers = [transformers.TemperatureLogitsWarper(float(sampling.temperature))]
    if sampling.top_k is not None:
        warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(sampling.top_p))
    return warpers
