"""Laying out the texts that are to be scored, so that what a question's choices share is computed once."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

_MOST_BRANCHES = 8
_WORTH_A_TREE = 0.9  # of the tokens that its texts have apart; attention costs more in one long row

Pair = tuple[list[int], list[int]]  # context and continuation
_Text = tuple[int, ...]  # a pair's tokens but the last


class Choice(NamedTuple):
    pair: int  # its index
    targets: dict[int, int]  # Its continuation's tokens, by the slot that predicts each. The row's last slot is -1.


class ScoringRow:
    """A tree of texts, depth first. See `Branches`."""

    def __init__(self, texts: dict[_Text, list[int]], pairs: Sequence[Pair]) -> None:
        """`texts` lists the pairs of each text."""
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.branch_count = len(texts)
        paths: dict[_Text, list[int]] = {}  # the slots of each text
        before: _Text = ()
        for text in sorted(texts):
            shared, start = sum(takewhile(bool, map(operator.eq, before, text))), len(self.tokens)
            self.tokens += text[shared:]
            self.positions += range(shared, len(text))
            paths[text], before = [*paths.get(before, [])[:shared], *range(start, len(self.tokens))], text
        ends = {slot: path[-1] + 1 for path in paths.values() for slot in path}
        self.ends = [ends[slot] for slot in range(len(self.tokens))]
        self.choices = []
        for text, path in paths.items():
            for index in texts[text]:
                backwards = zip(reversed(path), reversed(pairs[index][1]), strict=False)
                self.choices.append(Choice(index, {slot - len(self.tokens): token for slot, token in backwards}))

    @property
    def scored_slots(self) -> int:
        """How many of its last slots need logits."""
        return -min((slot for choice in self.choices for slot in choice.targets), default=0)


def rows_of(pairs: Sequence[Pair], widest_tree: int) -> Iterator[ScoringRow]:
    """Choices that differ in their last token alone have one text, and so share a row even with no trees."""
    by_text: dict[_Text, list[int]] = defaultdict(list)
    for index, (context, continuation) in enumerate(pairs):
        by_text[(*context, *continuation)[:-1]].append(index)
    by_context: dict[_Text, list[_Text]] = defaultdict(list)
    for text, indices in by_text.items():
        by_context[tuple(pairs[indices[0]][0])].append(text)
    for texts in by_context.values():
        for some in (texts[start : start + _MOST_BRANCHES] for start in range(0, len(texts), _MOST_BRANCHES)):
            tree = ScoringRow({text: by_text[text] for text in some}, pairs)
            if len(some) == 1 or len(tree.tokens) <= min(widest_tree, _WORTH_A_TREE * sum(map(len, some))):
                yield tree
            else:
                yield from (ScoringRow({text: by_text[text]}, pairs) for text in some)
