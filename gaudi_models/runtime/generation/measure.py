"""Text in, text out, timed."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gaudi_models.base.progress import progress
from gaudi_models.base.request import Request
from gaudi_models.inputs.text import encode
from gaudi_models.runtime.generation.decoding import Steer
from gaudi_models.runtime.generation.generator import Generation, Generator, StopAt
from gaudi_models.runtime.generation.strategy import Strategy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextJob:
    prompts: list[str]
    templated: bool
    batch_size: int
    widths: tuple[int, ...]  # that prompts are cut or padded to, from run to run; 0: as long as the longest
    max_new_tokens: int
    pad_token_id: int
    stop_token_ids: tuple[int, ...]
    strategy: Strategy
    drop_graphs: bool
    one_pass: bool = False  # as for a dataset: warm up on the first batch, then time each batch once
    stop_at: StopAt | None = None


@dataclass(frozen=True)
class Measurement:
    texts: list[str]  # prompt and continuation; a prompt's answers are neighbours
    token_ids: list[list[int]]
    throughput: float  # tokens really produced, per second
    warmup_seconds: float
    first_token_seconds: float
    next_token_seconds: float | None


@dataclass(frozen=True)
class Run:
    texts: list[str]
    token_ids: list[list[int]]
    batches: list[Generation]


def measure(generator: Generator, tokenizer: Any, job: TextJob, warmups: int, iterations: int) -> Measurement:
    quiet = generator.group.rank > 0
    longest = max(len(encode(tokenizer, prompt, job.templated)) for prompt in job.prompts)
    if 0 < min(job.widths) < longest and not quiet:
        logger.warning("a prompt of %d tokens is cut to its first %d", longest, min(job.widths))

    def timed(job: TextJob, turns: Sequence[int], label: str) -> tuple[list[Run], float]:
        batches = len(turns) * -(-len(job.prompts) // job.batch_size)
        with progress(None, label, quiet, total=batches) as bar:
            started = time.perf_counter()
            runs = [run_once(generator, tokenizer, job, turn, after_a_batch=bar.update) for turn in turns]
            generator.backend.synchronize()
        return runs, time.perf_counter() - started

    sample = replace(job, prompts=job.prompts[: job.batch_size], widths=(job.widths[0] or longest,))
    # The widest first, or a reused cache would be replaced, and its graphs dropped.
    widest_first = sorted(range(len(job.widths)), key=lambda turn: -job.widths[turn])
    _, warmup_seconds = timed(sample if job.one_pass else job, widest_first * warmups, "Warming up")
    runs, seconds = timed(job, range(1 if job.one_pass else max(iterations, len(job.widths))), "Generating")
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


def batch_requests(tokenizer: Any, job: TextJob, turn: int = 0) -> Iterator[tuple[Request, int]]:
    """Each batch, and how many of its answers are wanted: the last is filled up, to keep the shape."""
    return batches_of([encode(tokenizer, prompt, job.templated) for prompt in job.prompts], job, turn)


def batches_of(encoded: list[list[int]], job: TextJob, turn: int = 0) -> Iterator[tuple[Request, int]]:
    """Does the same for token ids, which take the place of the job's prompts."""
    limit, strategy = job.widths[turn % len(job.widths)], job.strategy
    prompts = [prompt[: limit or None] for prompt in encoded]
    width = limit or max(map(len, prompts))
    for start in range(0, len(prompts), job.batch_size):
        batch = prompts[start : start + job.batch_size]
        filled = batch + batch[-1:] * (job.batch_size - len(batch))
        request = strategy.applied_to(Request(filled, job.max_new_tokens, width, job.pad_token_id, job.stop_token_ids))
        if sampling := request.sampling:
            request = replace(request, sampling=replace(sampling, seed=sampling.seed + start * strategy.copies))
        yield request, len(batch) * strategy.answers_per_prompt


def run_once(
    generator: Generator,
    tokenizer: Any,
    job: TextJob,
    turn: int,
    steer: Steer | None = None,
    after_a_batch: Callable[[], object] = lambda: None,
) -> Run:
    prompts, token_ids, batches = [], [], []
    for request, wanted in batch_requests(tokenizer, job, turn):
        batches.append(generator.generate(request, steer, stop_at=job.stop_at))
        prompts += request.answered_prompts[:wanted]
        token_ids += batches[-1].token_ids[:wanted]
        after_a_batch()
    if job.drop_graphs:
        generator.runner.drop_graphs()
    sequences = [prompt + new for prompt, new in zip(prompts, token_ids, strict=True)]
    return Run(tokenizer.batch_decode(sequences, skip_special_tokens=True), token_ids, batches)
