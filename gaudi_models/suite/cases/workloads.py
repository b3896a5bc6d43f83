"""What the cases ask of a model. A baseline stores the resulting token ids, so it outlives a change here."""

import math
from dataclasses import dataclass, replace

from gaudi_models.base.request import BeamSearch, ContrastiveSearch, Sampling, Search

_PASSAGES = (
    "The lighthouse stood on a rock two miles from the harbour, and for forty years the same family kept its "
    "lamp burning. Every evening the keeper climbed ninety steps, wound the clockwork and wrote the weather "
    "in a green book. In the winter of the great storm the supply boat could not land for five weeks, so the "
    "children learned to fish from the kitchen window, and their mother began to",
    "To make a simple tomato soup, first warm two spoons of olive oil in a heavy pot. Add a chopped onion and "
    "a pinch of salt, and stir until the onion is soft. Then add six ripe tomatoes, a cup of water and a few "
    "leaves of basil. Let it simmer for twenty minutes before you blend it. If the soup tastes too sour, a "
    "little sugar will help, and if it is too thin, you can",
    "A hash table stores pairs of keys and values in an array. To find a key, the program computes a number "
    "from it and uses that number as an index. When two keys land on the same index, the table keeps both in "
    "a short list, or moves one to the next free slot. Lookups stay fast as long as the table is not too "
    "full, which is why most implementations double the size of the array when",
    "Rivers shape the land in three ways. High in the mountains, fast water cuts narrow valleys and carries "
    "stones downhill. On the plain the current slows, and the river swings from side to side in wide loops. "
    "Near the sea it drops the sand and mud that it has carried, building a delta that grows by a few metres "
    "each year. Farmers have settled on such ground since ancient times, because",
)
CONVERSATIONS = (
    [{"role": "user", "content": "Invent a name for a bakery, and explain it."}],
    [{"role": "user", "content": "Write the opening of a short story about a robot who repairs old clocks."}],
    [
        {"role": "user", "content": "Suggest a hobby."},
        {"role": "assistant", "content": "You could try gardening."},
        {"role": "user", "content": "I have no garden. What else could I do on a rainy weekend?"},
    ],
)
CHAT_SAMPLINGS = (Sampling(seed=1), Sampling(temperature=0.7, top_k=8, top_p=0.9, seed=2))
CHAT_REPEATS = 8  # rows per conversation: each step of each row is one draw
# A sampler that is not compared exactly gets each filter alone, and a temperature at which draws tell much of it.
FILTERS_ALONE = (Sampling(top_k=3, seed=3), Sampling(top_p=0.6, seed=4), Sampling(min_p=0.3, seed=5))
WARM_SAMPLING = Sampling(temperature=1.2, seed=6)


@dataclass(frozen=True)
class RequestPlan:
    lengths: tuple[int, ...]  # of the prompts, in tokens; empty for CONVERSATIONS
    max_new_tokens: int
    pad_to: int = 0
    stop_near: tuple[int, ...] = ()  # the first rows end near these steps, and the last runs out of budget
    texts: tuple[str, ...] = ()  # to cut the prompts from; empty: the passages above

    def within(self, positions: int | None) -> "RequestPlan":
        """Returns the plan for a model with that many positions. Its prompts shrink in proportion."""
        widest = max(self.pad_to, *self.lengths, 1)
        if positions is None or widest + self.max_new_tokens <= positions:
            return self
        steps = min(self.max_new_tokens, positions // 2)
        room = min(widest, positions - steps)
        lengths = tuple(max(1, length * room // widest) for length in self.lengths)
        return replace(self, lengths=lengths, max_new_tokens=steps, pad_to=self.pad_to * room // widest)


# Lengths sit below, on and above the edges of the 32-token buckets.
WORKLOADS = {
    "mixed": (RequestPlan((5, 31, 58), 40), RequestPlan((32, 17, 9), 32, stop_near=(6, 19))),
    "long": (RequestPlan((129, 383, 64), 32), RequestPlan((33,), 32, pad_to=96)),
    "chat": (RequestPlan((), 32),),
}
# Prompts that are run in tiles, each beside a short one that is nearly all padding. Their references are variants.
LONG_WORKLOADS = {"tiled": (RequestPlan((2500, 21), 32),), "32k": (RequestPlan((32000, 21), 32),)}


@dataclass(frozen=True)
class Reach:
    """The largest sizes of a generated workload."""

    rows: int
    steps: int
    length: int  # of a prompt


FRESH = "fresh_edges"  # The others always have the seed 0.
GENERATED = {"edges": Reach(33, 129, 257), "far_edges": Reach(129, 257, 1025), FRESH: Reach(257, 1025, 4097)}
# These are for a server. `Traffic` has a method of each name.
TRAFFIC = ("api", "arrivals", "blocks", "neighbours", "preemption", "prefixes", "seeds", "seeds_chunked")
WARM_UP = "warm_up"  # So is this, if the suite starts it on a Gaudi with a fast path.
FINETUNE = "finetune"
MEASURE = "measure"  # the mixed workload, of which FP8's measurements are judged too
PROMPTS = "prompts"  # the user's own
_FEWEST_TOKENS_A_PASSAGE = 60
_LOOKS_FOR_ONE_POINT = 800, 1600, 4400  # The first lets a run that loses one answer stop.


@dataclass(frozen=True)
class SearchPlan:
    """One of the mixed workload's requests, with its tokens chosen in another way."""

    request: int
    max_new_tokens: int
    search: Search | None = None
    penalized: bool = False
    sampling: Sampling | None = None
    settings: tuple[str, ...] = ()  # of transformers' logits processors; each gets a value that changes the text


_PROCESSORS = (
    "sequence_bias encoder_repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size min_length "
    "forced_eos_token_id exponential_decay_length_penalty begin_suppress_tokens suppress_tokens"
).split()
SEARCHES = {
    "beams": (
        SearchPlan(0, 12, BeamSearch(3, 2)),
        SearchPlan(1, 24, BeamSearch(4, 3, length_penalty=0.5)),
        SearchPlan(1, 12, BeamSearch(2, 2, length_penalty=2.0, early_stopping="never")),
    ),
    "contrastive": (SearchPlan(0, 12, ContrastiveSearch(4, 0.6)), SearchPlan(1, 24, ContrastiveSearch(3, 0.4), True)),
    "penalties": (
        SearchPlan(0, 16, penalized=True, sampling=CHAT_SAMPLINGS[1]),
        SearchPlan(1, 24, penalized=True),
        SearchPlan(1, 16, BeamSearch(2, early_stopping=True), penalized=True),
    ),
    "processors": (
        *(SearchPlan(1, 10, settings=(name,)) for name in _PROCESSORS),
        SearchPlan(0, 4, settings=("forced_bos_token_id", "begin_suppress_tokens")),
        SearchPlan(1, 12, penalized=True, settings=("remove_invalid_values", "suppress_tokens")),
        SearchPlan(1, 12, BeamSearch(3, 2), penalized=True, settings=("renormalize_logits",)),
    ),
}


def eval_looks(drop: float) -> list[int]:
    """Returns after how many questions the lm-eval gate looks, to see a drop of so many points nine times in ten."""
    return [math.ceil(each / drop) for each in _LOOKS_FOR_ONE_POINT]


def prompt_text(index: int, tokens: int = 0) -> str:
    """Of at least that many tokens, and with a different opening for each index."""
    count = max(3 * len(_PASSAGES), tokens // _FEWEST_TOKENS_A_PASSAGE + 1)
    return " ".join(_PASSAGES[(index + offset) % len(_PASSAGES)] for offset in range(count))
