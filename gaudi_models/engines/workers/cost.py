"""What the ranks do to measure quantisation's cost: the same text and questions, unquantised and quantised."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy

from gaudi_models.base.distance import NOT_FINITE, brief, distances
from gaudi_models.base.progress import progress
from gaudi_models.engines.measures import WINDOW, Answers, Cost, Window
from gaudi_models.engines.protocol import CannotError, ScoredRow, ScoreRequest
from gaudi_models.engines.workers import jobs
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.text import encode, load_tokenizer

_TOP_TOKENS = 128  # for KL; the remaining mass counts as one more


@dataclass(frozen=True)
class CostOrder:
    texts: list[list[int]]  # see `text_windows`
    tasks: list[str]
    rows: int  # of each lm-eval task; 0: none
    data_folder: str | None


def measure_cost(bf16: jobs.Setup, quantized: jobs.Setup, order: CostOrder) -> tuple[str, dict[str, str], Cost]:
    """Returns the device, its software and the cost, from an engine that loads both checkpoints."""
    # As arrays [tokens, 2], the lists take a sixth of the memory.
    kept = [
        (replace(row, top_logprobs=[]), [numpy.array([*step.items()][:_TOP_TOKENS]) for step in row.top_logprobs])
        for row in _score(bf16, order.texts, _TOP_TOKENS)
    ]
    bf16_answers = _answers(bf16, order)
    watched = ([step[:, 0].astype(int).tolist() for step in steps] for _, steps in kept)
    before = (
        replace(row, top_logprobs=[{int(k): v for k, v in step.tolist()} for step in steps]) for row, steps in kept
    )
    windows = list(map(compare_window, order.texts, before, _score(quantized, order.texts, 1, watched)))
    return *_described(quantized), Cost(windows, _answers(quantized, order), bf16_answers)


def measure_one_side(setup: jobs.Setup, order: CostOrder) -> tuple[str, dict[str, str], list[ScoredRow], Answers]:
    """Returns the device, its software, and the scores of the texts and questions."""
    rows = list(_score(setup, order.texts, _TOP_TOKENS))
    return *_described(setup), rows, _answers(setup, order)


def compare_window(text: list[int], plain: ScoredRow, quantized: ScoredRow) -> Window:
    """KL is taken over the tokens that both sides list, so it is a lower bound."""
    kls, agreements = [], []
    for old, new in zip(plain.top_logprobs, quantized.top_logprobs, strict=True):
        if not (shared := [token for token in old if token in new]):
            raise CannotError("it does not list the tokens that it is asked for")
        kls.append(float(distances([old[each] for each in shared], [new[each] for each in shared], "bfloat16")))
        agreements.append(old.get(max(new, key=new.__getitem__)) == max(old.values()))  # bf16's best may be a tie
    digest = hashlib.sha256(repr(text).encode()).hexdigest()[:10]
    return Window(digest, brief(fmean(kls)), brief(fmean(agreements)), _loss(quantized), _loss(plain))


def text_windows(checkpoint: Checkpoint, count: int, data_folder: str | None) -> list[list[int]]:
    """The opening of each article in turn, then what follows it in each. A window starts as a prompt does."""
    from gaudi_models.inputs.tasks import load_tasks

    [task], _ = load_tasks(["wikitext"], data_folder)
    tokenizer = load_tokenizer(checkpoint)
    opening = [token for token in encode(tokenizer, "a")[:1] if token == tokenizer.bos_token_id]
    length = WINDOW + 1 - len(opening)  # the last token is only predicted
    pages = [tokenizer.encode(row["page"], add_special_tokens=False, verbose=False) for row in task.eval_docs]
    parts = [[page[end - length : end] for end in range(length, len(page) + 1, length)] for page in pages]
    windows = [opening + part for turn in itertools.zip_longest(*parts) for part in turn if part]
    if len(windows) < count:
        raise GaudiModelsError(
            f"WikiText-2 gives {len(windows)} windows of {WINDOW} tokens, and {count} were asked for"
        )
    return windows[:count]


def _score(
    setup: jobs.Setup, texts: Sequence[list[int]], top: int, watched: Iterator[list[list[int]]] | None = None
) -> Iterator[ScoredRow]:
    for number, text in enumerate(progress(texts, "WikiText-2")):
        request = ScoreRequest([(text[:1], text[1:])], top, [next(watched)] if watched else [])
        # No name holds the engine, so that its weights can go before the other side's are loaded.
        [row] = (jobs.loaded.warm_engine if number else jobs.loaded.new_engine)(setup).score(request)
        if len(row.top_logprobs) != WINDOW or not all(row.top_logprobs):
            raise CannotError("it does not list the likeliest tokens of a text that it scores")
        yield row


def _loss(row: ScoredRow) -> float:
    return round(float(numpy.nan_to_num(-row.loglikelihood / WINDOW, nan=NOT_FINITE, posinf=NOT_FINITE)), 5)


def _described(setup: jobs.Setup) -> tuple[str, dict[str, str]]:
    engine = jobs.loaded.warm_engine(setup)
    return engine.describe(), jobs.software_of(engine, setup)


def _answers(setup: jobs.Setup, order: CostOrder) -> Answers:
    return jobs.evaluate(setup, order.tasks, order.rows, None, order.data_folder)[1] if order.rows else {}
