"""Log-likelihoods of continuations, in batches. Only where a new shape is compiled are they padded to buckets."""

from collections.abc import Sequence
from typing import Any

import torch

from gaudi_models.base.buckets import round_up
from gaudi_models.base.progress import progress
from gaudi_models.runtime.backends.attention import LONGEST_UNTILED
from gaudi_models.runtime.generation.runner import StepRunner
from gaudi_models.runtime.generation.sharing import Pair, ScoringRow, rows_of
from gaudi_models.runtime.layers.step import Branches, StepInputs

_EXTRA_BUCKET = 128  # the step of the buckets added beyond the last one given
_FEWEST_POSITIONS = 4


def bucket_for(length: int, buckets: Sequence[int]) -> int:
    return min((bucket for bucket in buckets if bucket >= length), default=round_up(length, _EXTRA_BUCKET))


@torch.no_grad()
def score_pairs(
    runner: StepRunner, pairs: Sequence[Pair], batch_size: int, buckets: Sequence[int], quiet: bool
) -> list[tuple[float, bool]]:
    """For each pair: the continuation's log-likelihood, and whether greedy decoding would produce it."""
    rows = sorted(rows_of(pairs, _widest_tree(runner)), key=lambda row: len(row.tokens), reverse=True)
    choices = max((len(row.choices) for row in rows), default=0)
    size = max(1, batch_size // max((row.branch_count for row in rows), default=1))  # A batch counts texts.
    results: dict[int, tuple[float, bool]] = {}
    with progress(None, "Scoring", quiet, total=len(pairs)) as bar:
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            batch = _filled(batch, size) if runner.backend.compiles_prefill else batch
            results |= (scored := _score_batch(runner, batch, choices, buckets))
            bar.update(len(scored))
    return [results[index] for index in range(len(pairs))]


@torch.no_grad()
def continuation_logprobs(runner: StepRunner, pair: Pair) -> torch.Tensor:
    """Returns the log-probabilities [T, V] before each token of the continuation, on the host."""
    text, upload = (pair[0] + pair[1])[:-1], runner.backend.upload
    return runner.score(StepInputs(upload([text]), upload([0]), upload([len(text) - 1])), len(pair[1]))[0].cpu()


def _filled(items: list[Any], count: int) -> list[Any]:
    return items + items[-1:] * (count - len(items))


def _widest_tree(runner: StepRunner) -> int:
    """A tree needs a mask, a shape of its own, and angles that do not depend on the length of a text."""
    backend, model = runner.backend, runner.model
    if backend.compiles_prefill or backend.attention_path == "flash_causal" or model.virtual_tokens:
        return 0
    rope = model.config.rope
    return min(LONGEST_UNTILED, rope.trained_positions) if rope.kind in ("dynamic", "longrope") else LONGEST_UNTILED


def _score_batch(
    runner: StepRunner, rows: list[ScoringRow], choices: int, buckets: Sequence[int]
) -> dict[int, tuple[float, bool]]:
    # Left padding lines the continuations up at the end, so only a few positions need logits.
    width, positions = max(len(row.tokens) for row in rows), max(1, *(row.scored_slots for row in rows))
    if runner.backend.compiles_prefill:
        width = bucket_for(width, buckets)
        positions = min(width, max(_FEWEST_POSITIONS, 1 << (positions - 1).bit_length()))
    upload, padded = runner.backend.upload, [(width - len(row.tokens), row) for row in rows]
    tokens, branches = upload([[0] * padding + row.tokens for padding, row in padded]), None
    if any(row.branch_count > 1 for row in rows):
        branches = Branches(
            upload([[0] * padding + row.positions for padding, row in padded]),
            upload([[*range(1, padding + 1), *(padding + end for end in row.ends)] for padding, row in padded]),
        )
    inputs = StepInputs(tokens, upload([padding for padding, _ in padded]), upload([width - 1]))
    wanted = [
        [[choice.targets.get(slot, 0) for slot in range(-positions, 0)] for choice in _filled(row.choices, choices)]
        for row in rows
    ]
    targets, logprobs = upload(wanted).long().mT, runner.score(inputs, positions, branches)
    found = logprobs.gather(2, targets), logprobs.argmax(-1, keepdim=True) == targets  # [B, positions, choices]
    return {
        choice.pair: (sum(likelihoods[slot] for slot in choice.targets), all(greedy[slot] for slot in choice.targets))
        for row, *of_row in zip(rows, *(each.mT.tolist() for each in found), strict=True)
        for choice, likelihoods, greedy in zip(row.choices, *of_row, strict=False)
    }
