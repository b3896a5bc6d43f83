"""The values that code could branch on or overflow, for one checkpoint and one case's settings."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gaudi_models.base.request import Request
from gaudi_models.inputs.checkpoint import Checkpoint

BATCH, PROMPT, STEPS, PADDING = "rows in a batch", "prompt lengths", "new tokens", "slots of padding"
POSITIONS, TOKENS, EXPERTS, ORDER = "positions", "token ids", "experts", "orders of requests"
# As large as a server's in production. Prompts go further in the workloads `tiled` and `32k`.
MOST_ROWS, MOST_STEPS, LONGEST = 2**8, 2**10, 2**12
_BUCKETS = 4  # Later ones are like these.
_ORDERS = ("narrower after wider", "wider after narrower", "the same shape again", "back to an earlier batch size")

Sent = dict[str, set[int | str]]  # by quantity


@dataclass(frozen=True)
class Edges:
    """By quantity, those that a case sent and the others."""

    reached: dict[str, list[int | str]] = field(default_factory=dict)
    missed: dict[str, list[int | str]] = field(default_factory=dict)


def around(values: Iterable[int], least: int, most: float) -> list[int]:
    """Returns each value with both its neighbours, and the least value."""
    near = {least, *(value + offset for value in values for offset in (-1, 0, 1))}
    return sorted(value for value in near if least <= value <= most)


def powers_of_two(most: int) -> list[int]:
    return [2**exponent for exponent in range(most.bit_length())]


def lengths_in(settings: Mapping[str, Any], pattern: str = "window$|chunk_size$|position") -> Iterator[int]:
    """Yields the windows and position limits of a config, however deep they lie."""
    for key, value in settings.items():
        if isinstance(value, dict) and not re.search("vision|audio", key):
            yield from lengths_in(value, pattern)
        elif type(value) is int and value > 0 and re.search(pattern, key):
            yield value


def token_edges(vocab_size: int) -> list[int]:
    """The ranks' shares of the vocabulary end at these too."""
    shares = {rounded for ranks in (2, 4, 8) for rounded in (vocab_size // ranks, -(-vocab_size // ranks))}
    return around([*powers_of_two(vocab_size), *shares, vocab_size], 0, vocab_size - 1)


def wanted_edges(checkpoint: Checkpoint, bucket_size: int, experts: int = 0) -> dict[str, list[int]]:
    buckets = [bucket_size * count for count in range(1, _BUCKETS + 1)]
    limits = list(lengths_in(checkpoint.settings))
    lengths = around([*powers_of_two(LONGEST), *buckets, *limits], 1, max([LONGEST + 1, *limits]))
    return {
        BATCH: around(powers_of_two(MOST_ROWS), 1, MOST_ROWS + 1),
        PROMPT: lengths,
        STEPS: around(powers_of_two(MOST_STEPS), 1, MOST_STEPS + 1),
        PADDING: around([0, bucket_size], 0, bucket_size + 1),
        POSITIONS: lengths,
        TOKENS: token_edges(checkpoint.vocab_size),
        EXPERTS: around([*powers_of_two(experts), experts], 0, experts - 1),
    }


def sent_by(requests: Sequence[Request], answers: Sequence[Sequence[list[int]]]) -> Sent:
    """`answers` has the new tokens of each request's rows. A position counts if a decode step ran at it."""
    sent: Sent = defaultdict(set)
    for request, rows in zip(requests, answers, strict=True):
        sent[BATCH].add(len(request.prompts))
        for prompt, tokens in zip(request.answered_prompts, rows, strict=False):
            sent[PROMPT].add(len(prompt))
            sent[STEPS].add(len(tokens))
            sent[PADDING].add(request.prompt_width - len(prompt))
            sent[POSITIONS].update(range(len(prompt), len(prompt) + len(tokens)))
            sent[TOKENS].update(prompt, tokens[:-1])
    sizes = [size for size, _ in itertools.groupby(len(request.prompts) for request in requests)]
    alike = [pair for pair in itertools.pairwise(requests) if len(pair[0].prompts) == len(pair[1].prompts)]
    changes = [later.prompt_width - earlier.prompt_width for earlier, later in alike]
    seen = min(changes, default=0) < 0, max(changes, default=0) > 0, 0 in changes, len(set(sizes)) < len(sizes)
    sent[ORDER].update(itertools.compress(_ORDERS, seen))
    return sent


def edges_of(wanted: Mapping[str, Sequence[int]], sent: Sent) -> Edges:
    every: dict[str, Sequence[int | str]] = {**wanted, ORDER: _ORDERS}
    reached = {name: [each for each in values if each in sent.get(name, ())] for name, values in every.items()}
    missed = {name: [each for each in values if each not in reached[name]] for name, values in every.items()}
    return Edges(*({name: values for name, values in side.items() if values} for side in (reached, missed)))
