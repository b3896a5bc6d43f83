"""Log-likelihoods of continuations, in batches. Only where a new shape is compiled are they padded to buckets."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from gaudi_models.base.buckets import round_up
from gaudi_models.base.progress import progress
from gaudi_models.runtime.generation.runner import StepRunner
from gaudi_models.runtime.layers.step import StepInputs

_EXTRA_BUCKET = 128  # the step of the buckets added beyond the last one given
_FEWEST_POSITIONS = 4

Pair = tuple[list[int], list[int]]  # context and continuation


def bucket_for(length: int, buckets: Sequence[int]) -> int:
    return min((bucket for bucket in buckets if bucket >= length), default=round_up(length, _EXTRA_BUCKET))


@torch.no_grad()
def score_pairs(
    runner: StepRunner, pairs: Sequence[Pair], batch_size: int, buckets: Sequence[int], quiet: bool
) -> list[tuple[float, bool]]:
    """For each pair: the continuation's log-likelihood, and whether greedy decoding would produce it."""
    sharing = defaultdict(list)  # choices that differ in their last token alone need one row between them
    for index, (context, continuation) in enumerate(pairs):
        sharing[(*context, *continuation)[:-1]].append(index)
    rows = [sharing[text] for text in sorted(sharing, key=len, reverse=True)]
    choices = max(map(len, rows), default=0)
    results: dict[int, tuple[float, bool]] = {}
    with progress(None, "Scoring", quiet, total=len(pairs)) as bar:
        for start in range(0, len(rows), batch_size):
            batch = rows[start : start + batch_size]
            batch = _filled(batch, batch_size) if runner.backend.compiles_shapes else batch
            indices = [index for row in batch for index in _filled(row, choices)]
            results.update(
                zip(indices, _score_batch(runner, [pairs[i] for i in indices], choices, buckets), strict=True)
            )
            bar.update(len(set(indices)))
    return [results[index] for index in range(len(pairs))]


@torch.no_grad()
def continuation_logprobs(runner: StepRunner, pair: Pair) -> torch.Tensor:
    """Returns the log-probabilities [T, V] before each token of the continuation, on the host."""
    text, upload = (pair[0] + pair[1])[:-1], runner.backend.upload
    return runner.score(StepInputs(upload([text]), upload([0]), upload([len(text) - 1])), len(pair[1]))[0].cpu()


def _filled(items: list[Any], count: int) -> list[Any]:
    return items + items[-1:] * (count - len(items))


def _score_batch(
    runner: StepRunner, pairs: list[Pair], choices: int, buckets: Sequence[int]
) -> list[tuple[float, bool]]:
    """Each run of `choices` pairs shares a row."""
    texts = [(context + continuation)[:-1] for context, continuation in pairs[::choices]]
    # Left padding lines the continuations up at the end, so only a few positions need logits.
    width, positions = max(map(len, texts)), max(1, *(len(continuation) for _, continuation in pairs))
    if runner.backend.compiles_shapes:
        width = bucket_for(width, buckets)
        positions = min(width, max(_FEWEST_POSITIONS, 1 << (positions - 1).bit_length()))
    upload = runner.backend.upload
    inputs = StepInputs(
        tokens=upload([[0] * (width - len(text)) + text for text in texts]),
        padding=upload([width - len(text) for text in texts]),
        last=upload([width - 1]),
    )
    targets = upload([[0] * (positions - len(target)) + target for _, target in pairs]).long()
    targets, logprobs = targets.view(-1, choices, positions).mT, runner.score(inputs, positions)
    found = logprobs.gather(2, targets), logprobs.argmax(-1, keepdim=True) == targets  # [B, positions, choices]
    likelihoods, greedy = (each.mT.flatten(0, 1).tolist() for each in found)
    return [
        (sum(row[positions - len(target) :]), all(matches[positions - len(target) :]))
        for row, matches, (_, target) in zip(likelihoods, greedy, pairs, strict=True)
    ]
