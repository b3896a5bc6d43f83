"""The lm-eval model class, for any engine that scores. Every rank runs the same evaluation in step."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from gaudi_models.base.buckets import EVAL_BUCKETS
from gaudi_models.base.progress import progress
from gaudi_models.base.request import Request, Sampling
from gaudi_models.base.traffic import Wave
from gaudi_models.engines.protocol import CannotError, Engine, Feature, Pair, ScoreRequest
from gaudi_models.errors import GaudiModelsError, OptionError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.settings import Settings
from gaudi_models.inputs.text import pad_token_id
from gaudi_models.inputs.transformers_compat import transformers_config
from gaudi_models.runtime.generation.scoring import bucket_for
from gaudi_models.runtime.generation.strategy import Strategy, read_strategy

_DEFAULT_NEW_TOKENS = 256
_MOST_STOPS = 4  # OpenAI's API takes no more, and the text is cut at all of them afterwards.


class GaudiModelsLM(TemplateLM):
    def __init__(
        self,
        engine: Engine,
        checkpoint: Checkpoint,
        tokenizer: Any,
        batch_size: int = 1,
        buckets: Sequence[int] = EVAL_BUCKETS,
        max_length: int | None = None,
        seed: int = Sampling.seed,
        quiet: bool = False,
        template_arguments: Mapping[str, Any] | None = None,
        stored: Settings | None = None,
    ) -> None:
        """`stored` settings hold where a task has none, as a checkpoint's do in lm-eval's `hf` model."""
        super().__init__()
        self._stored = stored or Settings({}, "the defaults")
        self.engine, self.checkpoint, self.tokenizer = engine, checkpoint, tokenizer
        self.batch_size, self.buckets = batch_size, tuple(buckets)
        self.max_length = max_length or resolve_max_length(transformers_config(checkpoint), tokenizer)
        self._next_seed = seed
        self._quiet, self._template_arguments = quiet, template_arguments or {}

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._template_arguments,
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """With the tokenizer's BOS, which Gemma cannot do without, unless a template already wrote it."""
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._score([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        documents = [self._windows(request.args[0]) for request in requests]
        scores = iter(self._score([window for windows in documents for window in windows]))
        return [sum(next(scores)[0] for _ in windows) for windows in documents]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike = defaultdict(list)
        for index, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(index)
        texts: dict[int, str] = {}
        with progress(None, "Generating", self._quiet, total=len(requests)) as bar:
            for settings, indices in alike.items():
                indices.sort(key=lambda index: -len(requests[index].args[0]))
                for start in range(0, len(indices), self.batch_size):
                    batch = indices[start : start + self.batch_size]
                    contexts = [requests[index].args[0] for index in batch]
                    texts.update(zip(batch, self._continue(contexts, json.loads(settings)), strict=True))
                    bar.update(len(batch))
        return [texts[index] for index in range(len(requests))]

    def _windows(self, text: str) -> list[Pair]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
        return [make_disjoint_window(window) for window in windows]

    def _score(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        if any(len(continuation) > self.max_length for _, continuation in pairs):
            raise OptionError(f"a continuation is longer than max_length = {self.max_length}")
        kept = [(context[len(target) - self.max_length - 1 :], target) for context, target in pairs]
        request = ScoreRequest(kept, batch_size=self.batch_size, buckets=self.buckets, quiet=self._quiet)
        return [(row.loglikelihood, row.is_greedy) for _, row in zip(pairs, self.engine.score(request), strict=True)]

    def _continue(self, contexts: list[str], task_settings: dict[str, Any]) -> list[str]:
        settings = dict(normalize_gen_kwargs(task_settings, _DEFAULT_NEW_TOKENS))
        until = handle_stop_sequences(settings.pop("until"), eos=self.tokenizer.decode(self.eot_token_id))
        budget, strategy = settings.pop("max_gen_toks"), self._strategy(settings)
        if budget >= self.max_length:
            raise OptionError(f"max_gen_toks = {budget} leaves no room within max_length = {self.max_length}")
        prompts = [self.tok_encode(text)[budget - self.max_length :] or [self.prefix_token_id] for text in contexts]
        texts = (self._served if self.engine.takes_traffic else self._generated)(prompts, budget, until, strategy)
        texts = [_ending_with(text, strategy.stop_strings) for text in texts]
        return [min((text.split(stop)[0] for stop in until if stop), key=len, default=text) for text in texts]

    def _served(self, prompts: list[list[int]], budget: int, until: list[str], strategy: Strategy) -> list[str]:
        """A server's own text is scored, since that is what its users read."""
        profile, longest = self.engine.profile(), max(map(len, prompts))
        if 0 < profile.context < longest + budget:
            raise OptionError(
                f"a question has {longest:,} tokens and may get {budget:,} more, and the server takes "
                f"{profile.context:,}; start it with a longer context"
            )
        stops = tuple(filter(None, until))[:_MOST_STOPS] if profile.has(Feature.STOP_STRINGS) else ()
        wave = Wave.of(strategy.applied_to(Request(prompts, budget)))
        # A server that gives no text must list its tokens.
        [replies] = self.engine.send([wave.with_each(stop_strings=stops, listed=0 if stops else 1)]).replies
        if any(len(reply.rows) != 1 for reply in replies):
            raise GaudiModelsError("the server did not answer each question with one row")
        rows = [reply.rows[0] for reply in replies]
        texts = self.tokenizer.batch_decode([row.token_ids for row in rows], skip_special_tokens=True)
        return [text if row.text is None else row.text for row, text in zip(rows, texts, strict=True)]

    def _generated(self, prompts: list[list[int]], budget: int, until: list[str], strategy: Strategy) -> list[str]:
        request = Request(
            prompts=prompts + prompts[-1:] * (self.batch_size - len(prompts)),
            max_new_tokens=budget,
            pad_to=bucket_for(max(map(len, prompts)), self.buckets),
            pad_token_id=pad_token_id(self.tokenizer, self.checkpoint),
            stop_token_ids=self.checkpoint.eos_token_ids,
        )

        def all_ended(rows: list[list[int]]) -> bool:
            ended = (any(stop in self.tokenizer.decode(row) for stop in until if stop) for row in rows)
            return not strategy.search and all(ended)  # A later step may still change a search's choice.

        rows = self.engine.generate_until(strategy.applied_to(request), all_ended)[: len(prompts)]
        return self.tokenizer.batch_decode(rows, skip_special_tokens=True)

    def _strategy(self, of_the_task: dict[str, Any]) -> Strategy:
        given = {name: value for name, value in of_the_task.items() if name not in ("until", "max_gen_toks")}
        values = self._stored.values | {"num_return_sequences": 1} | given
        self._next_seed += bool(values["do_sample"])  # or a repeated question would repeat its answer
        strategy = read_strategy(Settings(values, f"the task's settings over {self._stored.source}"), self._next_seed)
        if strategy.answers_per_prompt > 1:
            raise OptionError("num_return_sequences must be 1, since a question is scored by one answer")
        if (strategy.search or strategy.penalties) and not self.engine.can_search:
            raise CannotError("it is not driven with searches or penalties")
        return strategy


def _ending_with(text: str, stops: Sequence[str]) -> str:
    return min((text[: text.index(stop) + len(stop)] for stop in stops if stop in text), key=len, default=text)
