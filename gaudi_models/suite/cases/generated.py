"""Generating a case's requests from its checkpoint, its settings and a seed.

The reference scores a few seeded texts once. Any start of a text is then a prompt, and what follows it is that
prompt's forced answer. So each case gets requests of its own, and they cost the reference nothing.
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gaudi_models.base.request import Request
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.cases.edges import BATCH, PADDING, PROMPT, STEPS, lengths_in, token_edges, wanted_edges
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.cases.workloads import GENERATED, Reach, prompt_text

_SHORT = 24  # Most rows stay within this many tokens, and their prompts within half of it.
_SPAN = 8, 24  # tokens taken from the passages at a time
_FEW_STEPS = 3
_ROWS_A_TEXT = 8
_WORTH_A_NEIGHBOUR = 130  # A longer prompt mostly runs alone, since its neighbours would be padded to its width.


@dataclass(frozen=True)
class Passages:
    """The tokens that texts are made of.

    A real model gets only tokens that its tokenizer can make. A tiny one knows no language, so half of its are random.
    """

    opening: list[int]
    ordinary: list[int]
    special: set[int]
    vocab_size: int
    is_tiny: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint, tokenizer: Any, is_tiny: bool) -> "Passages":
        passages = tokenizer.encode(prompt_text(0), verbose=False)
        opening = passages[:1] if passages[:1] == [tokenizer.bos_token_id] else []
        size = checkpoint.vocab_size if is_tiny else min(checkpoint.vocab_size, len(tokenizer))
        special = set() if is_tiny else {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
        ordinary = [token for token in passages if token not in special and token < size] or [0]
        return cls(opening, ordinary, special, size, is_tiny)

    def cut_up(self, chooser: random.Random, length: int) -> list[int]:
        tokens = list(self.opening)
        while len(tokens) < length:
            start = chooser.randrange(len(self.ordinary))
            tokens += self.ordinary[start : start + chooser.randint(*_SPAN)]
        for place in range(len(self.opening), length) if self.is_tiny else ():
            tokens[place] = chooser.choice([tokens[place], chooser.randrange(self.vocab_size)])
        return tokens[:length]


def seeded_texts(
    checkpoint: Checkpoint, tokenizer: Any, reach: Reach, positions: int | None, is_tiny: bool
) -> list[list[int]]:
    """Returns one long text and some short ones. Passages are cut up, and every edge of the vocabulary is put in."""
    chooser, passages = random.Random("texts"), Passages.of(checkpoint, tokenizer, is_tiny)
    edges = [token for token in token_edges(passages.vocab_size) if token not in passages.special]
    chooser.shuffle(edges)
    # The highest come first, where every case meets them.
    edges.sort(key=lambda token: token < passages.vocab_size // 2)

    def text(length: int, rare: Sequence[int]) -> list[int]:
        tokens = passages.cut_up(chooser, length)
        for place, token in zip(range(2, length, 3), rare, strict=False):
            tokens[place] = token
        return tokens

    longest = min(filter(None, (reach.length + _FEW_STEPS, positions, _rope_threshold(checkpoint))))
    count = -(-reach.rows // _ROWS_A_TEXT)
    return [text(longest, edges), *(text(min(_SHORT, longest), edges[index::count]) for index in range(count))]


def _rope_threshold(checkpoint: Checkpoint) -> int | None:
    """Past it, a step depends on where its prompt ended, so one text could not serve every prompt."""
    config = checkpoint.architecture.text_config
    rope = str(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))
    return (
        min(lengths_in(config.to_dict(), "position"), default=None) if "dynamic" in rope or "longrope" in rope else None
    )


def generated_requests(
    scenario: Scenario, checkpoint: Checkpoint, texts: Sequence[list[int]], padding: int
) -> list[Request]:
    """Every case gets the largest batch, prompt and answer of its reach, and its own draw of the other edges."""
    reach, options = GENERATED[scenario.workload.name], scenario.options
    settings = options.attention, options.dtype, options.reuse_cache, options.bucket_size, options.bucket_internal
    seed = scenario.workload.seed, scenario.spec.name, scenario.world_size, *settings, options.trim_logits
    maker = _Maker(random.Random(repr(seed)), texts, padding)
    edges, room, chooser = wanted_edges(checkpoint, options.bucket_size), len(texts[0]), maker.chooser

    def some(quantity: str, most: int, count: int) -> list[int]:
        return chooser.choices([edge for edge in edges[quantity] if edge <= most], k=count)

    widest, most_steps = min(reach.length, max(1, room - _FEW_STEPS)), min(reach.steps, max(1, room - _FEW_STEPS))
    groups = [[maker.request([widest, 1], _FEW_STEPS)], [maker.run_of(most_steps, rows=3)]]
    groups += [[maker.batch_of(rows)] for rows in (reach.rows, *some(BATCH, reach.rows, 2))]
    groups += [[maker.run_of(steps, rows=chooser.randint(1, 2), stops=True)] for steps in some(STEPS, most_steps, 2)]
    for length, slots in zip(some(PROMPT, widest, 4), some(PADDING, widest, 4), strict=True):
        neighbours = some(PROMPT, length, chooser.randint(0, 4) if length <= _WORTH_A_NEIGHBOUR else 0)
        groups.append([maker.request([length, *neighbours], _FEW_STEPS, min(length + slots, widest))])
    [length] = some(PROMPT, min(widest, _WORTH_A_NEIGHBOUR), 1)
    groups.append([maker.request([length] * 4, _FEW_STEPS)])  # Nothing is padded, and some rows may be the same.
    # These meet one live cache, and what an earlier request left in it.
    narrow, wide = sorted(some(PROMPT, min(widest, _WORTH_A_NEIGHBOUR), 2))
    lengths = [wide, narrow, narrow, min(wide + 1, widest)]
    groups.append(
        [maker.request([length, chooser.randint(1, length)], chooser.randint(1, 9), stops=True) for length in lengths]
    )
    chooser.shuffle(groups)
    return list(itertools.chain(*groups))


class _Maker:
    def __init__(self, chooser: random.Random, texts: Sequence[list[int]], padding: int) -> None:
        self.chooser, self._texts, self._padding = chooser, texts, padding

    def batch_of(self, rows: int) -> Request:
        """No two rows are alike, if the texts allow it, so that one row cannot stand in for another."""
        longest = max(1, len(self._texts[-1]) // 2)
        every = {tuple(text[:length]): (text, length) for text in self._texts for length in range(1, longest + 1)}
        starts = self.chooser.sample(list(every.values()) * -(-rows // len(every)), rows)
        return self._of(starts, min(_FEW_STEPS, len(self._texts[-1]) - longest))

    def run_of(self, steps: int, rows: int, stops: bool = False) -> Request:
        room = min(len(self._texts[0]) - steps, _WORTH_A_NEIGHBOUR)
        return self.request([self.chooser.randint(1, room) for _ in range(rows)], steps, stops=stops)

    def request(self, lengths: Sequence[int], steps: int, pad_to: int = 0, stops: bool = False) -> Request:
        steps = min(steps, len(self._texts[0]) - max(*lengths, pad_to))
        starts = [
            (self.chooser.choice([text for text in self._texts if len(text) >= each + steps]), each) for each in lengths
        ]
        self.chooser.shuffle(starts)
        # Rows end at their first step, at their last, or in between. The last row may have no stop token of its own.
        ends = (
            (text, length + self.chooser.choice([0, steps - 1, self.chooser.randrange(steps)]))
            for text, length in starts
        )
        stop_ids = [text[place] for text, place in ends][: len(starts) - self.chooser.randint(0, 1)] if stops else []
        return self._of(starts, steps, pad_to, tuple(dict.fromkeys(stop_ids)))

    def _of(
        self, starts: Sequence[tuple[list[int], int]], steps: int, pad_to: int = 0, stops: tuple[int, ...] = ()
    ) -> Request:
        """Padding may be a stop token, or a token that a prompt holds."""
        prompts = [text[:length] for text, length in starts]
        return Request(prompts, steps, pad_to, self.chooser.choice([self._padding, prompts[0][-1], *stops]), stops)
