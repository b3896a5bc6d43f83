"""The traffic that breaks servers. Its sizes come from the server's own block, token budget, context and cache."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from gaudi_models.base.request import Sampling
from gaudi_models.base.traffic import Call, Penalty, Wave
from gaudi_models.engines.protocol import Feature, GeneratedRow, Profile, Server
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.text import encode, positions_of, render_chat
from gaudi_models.suite.cases.edges import lengths_in
from gaudi_models.suite.cases.generated import Passages
from gaudi_models.suite.cases.workloads import CONVERSATIONS, prompt_text

_USUAL_BLOCK, _USUAL_BUDGET = 128, 2048
_UNTOLD_CONTEXT = 415  # A server that does not tell its context must take this many tokens.
_STEPS = 8
_BATCHES = (3, 5, 9, 17, 33)  # Each is just above a bucket, and so far below the next.
_MOST_LOAD_ROWS, _PREEMPTED_ROWS = 64, 8
_SEEDS = 24
_EVEN = Sampling(temperature=2.0, top_k=8)  # Two free draws from it seldom agree.
_PATTERN = "[0-9]{3}-[a-z]{4}"
_REPEATED = "again and again and again and again and again and"
_MANY_BYTES = "日本語 🙂 é 日本語 🙂 é 日本語 🙂"
_PENALTIES = (
    (Feature.PENALTIES, Penalty(frequency=1.5)),
    (Feature.PENALTIES, Penalty(presence=-1.5)),
    (Feature.REPETITION, Penalty(repetition=1.5)),
)


@dataclass
class Traffic:
    """One case's waves in the making. Each public method is the workload of its name."""

    profile: Profile
    server: Server
    checkpoint: Checkpoint
    tokenizer: Any
    ask: Callable[[Call], GeneratedRow]  # It tries a call out, for traffic that depends on the server's answer.
    passages: Passages
    left_out: list[str] = field(default_factory=list)  # what this server is not sent, and why
    _chooser: random.Random = field(default_factory=random.Random)

    def of(self, name: str) -> list[Wave]:
        self._chooser.seed(name)  # No two cases share a prompt.
        waves = (replace(wave, calls=list(filter(self._fits, wave.calls))) for wave in getattr(self, name)())
        return [wave for wave in waves if wave.calls]

    @property
    def context(self) -> int:
        stated = self.profile.context or _UNTOLD_CONTEXT
        return min(stated, self.server.context, positions_of(self.checkpoint) or stated)

    def has(self, feature: Feature) -> bool:
        if not self.profile.has(feature):
            self.left_out.append(f"the server lacks {feature.value}")
        return self.profile.has(feature)

    def blocks(self) -> list[Wave]:
        """Each prompt runs alone, so that the edge of a chunk is its own."""
        block, longest = self._block, self.context - _STEPS
        edges = {block, self.profile.token_budget or block}
        lengths = {1, 2, block - _STEPS // 2, *(edge + offset for edge in edges for offset in (-1, 0, 1))}
        lengths |= {window + block // 2 for window in lengths_in(self.checkpoint.settings, "window$|chunk_size$")}
        if (most := min(self.profile.context, positions_of(self.checkpoint) or math.inf)) > self.context:
            self.left_out.append(f"no request has over {self.context:,} of its {most:,} tokens; see --server-context")
        elif not self.profile.context:
            self.left_out.append(f"the server does not tell its context, so no request has over {self.context} tokens")
        return [
            Wave([self._call(length) for length in sorted({min(each, longest) for each in lengths} | {longest})], 1)
        ]

    def prefixes(self) -> list[Wave]:
        block = min(self._block, (self.context - 3 * _STEPS) // 2)
        first, fresh, turn = self._text(2 * block + 9), self._text(block + 5), self._text(block - 5)
        answer = self.ask(Call(turn, 2 * _STEPS)).token_ids
        prompts = (
            first,
            first,
            first[: 2 * block],  # Every token is cached, and the last must still be run.
            first[: block + 7] + self._more(9),
            first[: block - 1] + self._more(9),
            self._text(block) + first[block:],  # Its second block is the same, after another first one.
            first[:block] + self._more(min(self._chunk + 9, self.context - _STEPS - block)),
        )
        return [
            Wave([Call(prompt, _STEPS) for prompt in prompts], 1),
            Wave([Call(fresh + self._more(length), _STEPS) for length in (1, 9)]),
            # The next turn of a chat reads a block that decoding has filled.
            Wave([Call(turn, 2 * _STEPS), Call(turn + answer + self._more(3), _STEPS)], 1),
        ]

    def arrivals(self) -> list[Wave]:
        late = ((7, 12), (40, 1), (3, 20), (self._over_a_chunk, 4), (19, 2), (1, 9), (66, 6))
        joining = [replace(self._call(*sizes), after=2 + 3 * turn) for turn, sizes in enumerate(late)]
        batches = [Wave([self._call(3 + row % 5, 3 + row % 3) for row in range(rows)]) for rows in _BATCHES]
        waves = [Wave([self._leader(32), *joining]), *batches]
        if self.has(Feature.STREAMS):
            cancelled = [replace(self._leader(96), cancelled_at=1 + 2 * turn, is_load=True) for turn in range(3)]
            others = [self._call(length, 16) for length in (5, 11, 23)]
            waves += [Wave([each for pair in zip(cancelled, others, strict=True) for each in pair])]
        return [*waves, Wave([self._call(9), self._call(30)])]

    def preemption(self) -> list[Wave]:
        """The prompts fit the cache and their answers do not. The latest requests are preempted, so they are judged."""
        block, cache = self._block, self.profile.cache_tokens
        if cache > self.server.load:
            self.left_out.append(f"a cache of {cache:,} tokens was not filled; raise --server-load, or shrink it")
        blocks = cache // block if 0 < cache <= self.server.load else _PREEMPTED_ROWS
        rows = min(max(3 * blocks // 4, 2), _MOST_LOAD_ROWS)
        each = max(1, min(3 * blocks // 4 // rows, (self.context // block - 1) * 2 // 3))
        # The first must still be running when the last has been read.
        filling = -(-rows * each * block // (self.profile.token_budget or _USUAL_BUDGET))
        steps = min((-(-each // 2) - 1) * block + 3 * _STEPS + filling, self.context - each * block)
        endless = self.profile.has(Feature.IGNORE_EOS)
        load = [Call(self._text(each * block - _STEPS), steps, ignores_eos=endless) for _ in range(rows)]
        load[:-_PREEMPTED_ROWS] = [replace(call, listed=0, is_load=True) for call in load[:-_PREEMPTED_ROWS]]
        # By then the free blocks lie in no order.
        scattered = [
            self._call(self._over_a_chunk + block // 2),
            Call(load[-1].prompt + self._more(_STEPS + 9), _STEPS),
        ]
        return [Wave(load), Wave(scattered), *self._one_block_short()]

    def neighbours(self) -> list[Wave]:
        calls = [self._call(21, 16), replace(self._call(4, 12), listed=3)]
        for sampling in (Sampling(1.5, top_k=2), Sampling(1.0, top_p=0.3), Sampling(2.0, top_k=5)):
            calls.append(replace(self._call(self._chooser.randint(2, 30), 16), sampling=sampling))
        for penalty in (penalty for feature, penalty in _PENALTIES if self.has(feature)):
            # A history that is one token stale shows only where the newest token would come again.
            prompts = self._encoded(_REPEATED)[-24:], self._text(3) + self._more(1) * 12
            calls += [Call(prompt, 20, penalty=penalty) for prompt in prompts]
        if self.has(Feature.PATTERNS):  # vLLM would repeat a prompt that ended inside a character.
            calls.append(Call(self._encoded("Code:"), 16, pattern=_PATTERN, listed=0, is_load=True))
        calls += [replace(self._call(10, 12), adapter=name) for name in self.profile.adapters]
        self._chooser.shuffle(calls)
        waves = [Wave([self._leader(20), *(replace(call, after=turn % 4) for turn, call in enumerate(calls))])]
        names = ["", *self.profile.adapters]
        for order in (names, names[::-1]) if self.profile.adapters else ():
            shared = self._call(self._block + 5)  # One must not read the blocks that another has cached.
            waves.append(Wave([replace(shared, adapter=name) for name in order], 1))
        return waves

    def api(self) -> list[Wave]:
        plain = Call(self._encoded(prompt_text(1)[:60]), 2 * _STEPS)
        usual, calls = self.ask(plain), [plain]
        if self.has(Feature.TEXT):
            calls += [Call(self._encoded(text), 12, text=text) for text in (prompt_text(2)[:50], _MANY_BYTES)]
        if self.tokenizer.chat_template and self.has(Feature.CHAT):
            for messages in CONVERSATIONS[::2]:
                prompt = encode(self.tokenizer, render_chat(self.tokenizer, messages), templated=True)
                calls.append(Call(prompt, 12, messages=messages))
        if self.has(Feature.STOP_TOKENS):
            calls.append(replace(plain, stop_token_ids=tuple(usual.token_ids[4:5])))
        if self.has(Feature.STOP_STRINGS):
            calls.append(replace(plain, stop_strings=("\0never", *self._spanning_two_tokens(usual.token_ids))))
        if self.has(Feature.ANSWERS):
            calls.append(replace(self._call(9, 12), sampling=Sampling(2.0), answers=3))
        return [Wave(calls), *([Wave(calls).with_each(streams=True)] if self.has(Feature.STREAMS) else [])]

    def seeds(self) -> list[Wave]:
        """The same seeded calls are sent among themselves, and then beside some that have no seed."""
        if not self.has(Feature.SEEDS):
            return []
        prompt = self._text(6)
        seeded = [
            Call(prompt, 3, replace(_EVEN, seed=seed), is_seeded=True, is_load=seed > 4)
            for seed in range(1, _SEEDS + 1)
        ]
        free = replace(self._leader(3 * _STEPS), sampling=Sampling(), is_load=True)
        return [Wave(seeded), Wave([free, *(replace(call, after=1) for call in seeded[::-1])])]

    def seeds_chunked(self) -> list[Wave]:
        """A chunk before the last one draws nothing, so the server must turn its generator back."""
        if not self.has(Feature.SEEDS):
            return []
        return [Wave([Call(self._text(self._over_a_chunk), 2 * _STEPS, Sampling(top_k=8, seed=1), is_seeded=True)])]

    def warm_up(self) -> list[Wave]:
        """Users' requests ask for no log-probabilities, and nor do these. The last shows that the server is right."""
        if not self.profile.counts_compilations:
            self.left_out.append("the server's compilations after warm-up cannot be counted")
            return []
        block, longest = self._block, self.context - _STEPS
        edges = [block << power for power in range(longest.bit_length()) if block << power < longest]
        alone = [self._call(length, 2) for length in (1, *(edge + 1 for edge in edges), longest)]
        shared = self._text(longest)
        cached = [Call(shared[:length] + self._more(9), 2) for length in (longest - 9, *edges) if length + 9 <= longest]
        batches = [[self._leader(12) for _ in range(rows)] for rows in _BATCHES]
        longer = [replace(self._leader(12), prompt=self._text(min(edge + 1, longest - 12))) for edge in edges]
        sampled = [
            Wave([replace(self._leader(6), sampling=sampling) for _ in range(rows)])
            for sampling in (Sampling(0.7), Sampling(0.7, top_p=0.9), Sampling(0.7, 8, 0.9), Sampling(0.7, top_k=8))
            for rows in (1, 3)
        ]
        waves = [Wave(alone, 1), Wave(cached, 1), *map(Wave, batches), Wave(longer), *sampled]
        return [*(wave.with_each(listed=0, is_load=True) for wave in waves), Wave([self._call(9, 16), self._call(30)])]

    def _one_block_short(self) -> list[Wave]:
        """The latest request loses only its last block, so it resumes from cached blocks that hold its own answer.

        The first takes that block, and runs on after the others have ended. vLLM keeps one block for itself.
        """
        block, cache = self._block, self.profile.cache_tokens
        held, most = cache // block - 4, self.context // block  # The first and the latest end with two blocks each.
        if not (held > 0 and cache <= self.server.load and most > 1):
            return []
        filling = -(-held * block // (self.profile.token_budget or _USUAL_BUDGET))
        growth, steps = filling + 2 * _STEPS, filling + 3 * _STEPS
        if steps >= block:  # The others would need new blocks too.
            return []
        sizes = [min(most, held - start) * block - steps for start in range(0, held, most)]
        first = replace(self._leader(steps + _STEPS), prompt=self._text(block - growth))
        others = [Call(self._text(size), steps, listed=0, is_load=True, after=1) for size in sizes]
        latest = replace(self._call(block - 1, 2 * _STEPS), after=filling + 2)
        return [Wave([first, *others, latest]).with_each(ignores_eos=first.ignores_eos)]

    @property
    def _block(self) -> int:
        return min(self.profile.block_size or _USUAL_BLOCK, self.context // 3)

    @property
    def _chunk(self) -> int:
        return self.profile.token_budget or 2 * self._block

    @property
    def _over_a_chunk(self) -> int:
        """A budget that no prompt can exceed calls for no long one."""
        longest = self.context - 2 * _STEPS - self._block // 2
        return min(self._chunk + 9 if self._chunk < longest else 2 * self._block, longest)

    def _fits(self, call: Call) -> bool:
        if not (fits := call.max_new_tokens > 0 and len(call.prompt) + call.max_new_tokens <= self.context):
            self.left_out.append(f"some requests are past a context of {self.context:,} tokens")
        return fits

    def _text(self, length: int) -> list[int]:
        return self.passages.cut_up(self._chooser, length)

    def _more(self, length: int) -> list[int]:
        """Returns tokens that go on from others, so with no BOS."""
        return self._text(length + 1)[1:]

    def _encoded(self, text: str) -> list[int]:
        return encode(self.tokenizer, text)

    def _call(self, length: int, steps: int = _STEPS) -> Call:
        return Call(self._text(length), steps)

    def _leader(self, steps: int) -> Call:
        """Returns a call that runs while others come and go."""
        streams, endless = (self.profile.has(each) for each in (Feature.STREAMS, Feature.IGNORE_EOS))
        return replace(self._call(12, steps), streams=streams, ignores_eos=endless)

    def _spanning_two_tokens(self, tokens: list[int]) -> list[str]:
        """Returns a stop string that the answer holds, if it has readable text."""
        texts = [self.tokenizer.decode(tokens[:count]) for count in range(len(tokens) + 1)]
        pieces = [texts[-1][max(0, len(start) - 1) : len(start) + 1] for start in texts[3:-1]]
        pieces += list(texts[-1][2:])
        return [piece for piece in pieces if piece.strip() and piece.isascii() and piece.isprintable()][:1]
