"""Log-likelihoods of continuations, in batches. Only where a new shape is compiled are they padded to buckets."""

from collections.abc import Sequence

import torch
from tqdm import tqdm

from gaudi_models.buckets import round_up
from gaudi_models.generation.runner import StepRunner
from gaudi_models.layers.step import StepInputs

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
    order = sorted(range(len(pairs)), key=lambda index: -sum(map(len, pairs[index])))
    results: dict[int, tuple[float, bool]] = {}
    with tqdm(total=len(pairs), desc="Scoring", disable=quiet) as progress:
        for start in range(0, len(order), batch_size):
            indices = order[start : start + batch_size]
            filled = indices + indices[-1:] * (batch_size - len(indices)) * runner.backend.compiles_shapes
            results.update(zip(filled, _score_batch(runner, [pairs[i] for i in filled], buckets), strict=True))
            progress.update(len(indices))
    return [results[index] for index in range(len(pairs))]


def _score_batch(runner: StepRunner, pairs: list[Pair], buckets: Sequence[int]) -> list[tuple[float, bool]]:
    texts = [(context + continuation)[:-1] for context, continuation in pairs]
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
    logprobs = runner.score(inputs, positions)
    likelihoods, greedy = logprobs.gather(2, targets[..., None]).squeeze(2), logprobs.argmax(-1) == targets
    return [
        (sum(row[positions - len(target) :]), all(matches[positions - len(target) :]))
        for row, matches, (_, target) in zip(likelihoods.tolist(), greedy.tolist(), pairs, strict=True)
    ]
