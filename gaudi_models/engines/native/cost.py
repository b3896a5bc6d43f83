"""What the ranks do to measure quantisation's cost: the same text and questions, in bf16 and then quantised."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from gaudi_models.base.distance import NOT_FINITE, brief, distances
from gaudi_models.engines.measures import EVAL_TASKS, WINDOW, Answers, Cost, Window
from gaudi_models.engines.workers import jobs
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.text import encode, load_tokenizer
from gaudi_models.runtime.layers.step import StepInputs
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint

_TOP_TOKENS = 128  # for KL; the remaining mass counts as one more


@dataclass(frozen=True)
class CostOrder:
    bf16: jobs.Setup
    quantized: jobs.Setup
    windows: int
    rows: int  # of each lm-eval task; 0: none
    data_folder: str | None


def measure_cost(order: CostOrder) -> tuple[str, dict[str, str], Cost]:
    """With the device and its software."""
    texts = _windows(DecoderCheckpoint(Path(order.quantized.folder)), order.windows, order.data_folder)
    # Per window: the loss, and the likeliest tokens with their log-probabilities.
    before = [
        (loss, *logprobs.topk(min(_TOP_TOKENS, logprobs.shape[1]))) for loss, logprobs in _score(order.bf16, texts)
    ]
    bf16_answers, windows = _answers(order.bf16, order), []
    for text, (bf16_loss, top, ids), (loss, logprobs) in zip(
        texts, before, _score(order.quantized, texts), strict=True
    ):
        kl = distances(top, logprobs.gather(1, ids), "bfloat16").mean()
        agreement = ((ids == logprobs.argmax(1, True)) & (top == top[:, :1])).any(1)  # bf16's best may be a tie
        digest = hashlib.sha256(repr(text).encode()).hexdigest()[:10]
        windows.append(Window(digest, brief(kl), brief(agreement.float().mean().item()), loss, bf16_loss))
    backend = jobs.ours(jobs.loaded.warm_engine(order.quantized)).backend
    device, software = backend.describe(), backend.software()
    return device, software, Cost(windows, _answers(order.quantized, order), bf16_answers)


def _windows(checkpoint: DecoderCheckpoint, count: int, data_folder: str | None) -> list[list[int]]:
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


def _score(setup: jobs.Setup, texts: list[list[int]]) -> Iterator[tuple[float, Tensor]]:
    """Each window's loss, and its log-probabilities [T, V]."""
    engine = jobs.ours(jobs.loaded.new_engine(setup))
    upload = engine.backend.upload
    for text in tqdm(texts, "WikiText-2", leave=False):
        with torch.no_grad():
            inputs = StepInputs(upload([text[:-1]]), upload([0]), upload([WINDOW - 1]))
            logprobs = engine.generator.runner.score(inputs, WINDOW)[0].cpu()
        loss = -logprobs[range(WINDOW), text[1:]].mean()
        yield round(loss.nan_to_num(NOT_FINITE).item(), 5), logprobs


def _answers(setup: jobs.Setup, order: CostOrder) -> Answers:
    return jobs.evaluate(setup, list(EVAL_TASKS), order.rows, order.data_folder)[1] if order.rows else {}
