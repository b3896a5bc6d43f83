"""Text in, text out, timed."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tqdm import trange

from gaudi_models.generation.generator import Generation, Generator
from gaudi_models.generation.text import encode
from gaudi_models.options import Request, Sampling

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextJob:
    prompts: list[str]
    templated: bool
    batch_size: int
    copies: int  # sequences for each prompt
    max_input_tokens: int  # 0: as long as the longest
    max_new_tokens: int
    pad_token_id: int
    stop_token_ids: tuple[int, ...]
    sampling: Sampling | None
    drop_graphs: bool


@dataclass(frozen=True)
class Measurement:
    texts: list[str]  # prompt and continuation; a prompt's copies are neighbours
    token_ids: list[list[int]]
    throughput: float  # tokens really produced, per second
    warmup_seconds: float
    first_token_seconds: float
    next_token_seconds: float | None


@dataclass(frozen=True)
class _Run:
    texts: list[str]
    token_ids: list[list[int]]
    batches: list[Generation]


def measure(generator: Generator, tokenizer: Any, job: TextJob, warmups: int, iterations: int) -> Measurement:
    quiet = generator.group.rank > 0
    longest = max(len(encode(tokenizer, prompt, job.templated)) for prompt in job.prompts)
    if 0 < job.max_input_tokens < longest and not quiet:
        logger.warning("--max_input_tokens cuts a prompt of %d tokens to its first %d", longest, job.max_input_tokens)

    def timed(count: int, label: str) -> tuple[list[_Run], float]:
        started = time.perf_counter()
        runs = [_run(generator, tokenizer, job) for _ in trange(count, desc=label, leave=False, disable=quiet)]
        generator.backend.synchronize()
        return runs, time.perf_counter() - started

    _, warmup_seconds = timed(warmups, "Warming up")
    runs, seconds = timed(iterations, "Generating")
    batches = [batch for run in runs for batch in run.batches]
    decode_steps = sum(batch.steps - 1 for batch in batches)
    return Measurement(
        texts=runs[-1].texts,
        token_ids=runs[-1].token_ids,
        throughput=sum(len(row) for run in runs for row in run.token_ids) / seconds,
        warmup_seconds=warmup_seconds,
        first_token_seconds=sum(batch.first_token_seconds for batch in batches) / len(batches),
        next_token_seconds=sum(batch.decode_seconds for batch in batches) / decode_steps if decode_steps else None,
    )


def batch_requests(tokenizer: Any, job: TextJob) -> Iterator[tuple[Request, int]]:
    """Each batch, and how many of its rows are wanted: the last is filled up, to keep the shape."""
    encoded = [encode(tokenizer, prompt, job.templated)[: job.max_input_tokens or None] for prompt in job.prompts]
    prompts = [ids for ids in encoded for _ in range(job.copies)]
    width, rows = job.max_input_tokens or max(map(len, prompts)), job.batch_size * job.copies
    for start in range(0, len(prompts), rows):
        batch = prompts[start : start + rows]
        sampling = job.sampling and replace(job.sampling, seed=job.sampling.seed + start)
        filled = batch + batch[-1:] * (rows - len(batch))
        yield Request(filled, job.max_new_tokens, width, job.pad_token_id, job.stop_token_ids, sampling), len(batch)


def _run(generator: Generator, tokenizer: Any, job: TextJob) -> _Run:
    prompts, token_ids, batches = [], [], []
    for request, wanted in batch_requests(tokenizer, job):
        batches.append(generator.generate(request))
        prompts += request.prompts[:wanted]
        token_ids += batches[-1].token_ids[:wanted]
    if job.drop_graphs:
        generator.runner.drop_graphs()
    sequences = [prompt + new for prompt, new in zip(prompts, token_ids, strict=True)]
    return _Run(tokenizer.batch_decode(sequences, skip_special_tokens=True), token_ids, batches)
