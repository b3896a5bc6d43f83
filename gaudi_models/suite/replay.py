"""Judging rows that ran free: the reference is given the engine's tokens. Any engine can be judged this way."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.engines.protocol import TOP_TOKENS, ObservedRow
from gaudi_models.engines.recording import RecordedRow
from gaudi_models.generation.text import load_tokenizer, stop_token_ids
from gaudi_models.suite.baseline import ReferenceRow
from gaudi_models.suite.evidence import DRAWS
from gaudi_models.suite.findings import ROWS_SHOWN, Findings
from gaudi_models.suite.gates.draws import can_judge_draws, judge_draws
from gaudi_models.suite.gates.outputs import judge_row, limits_for
from gaudi_models.suite.gates.stops import wrong_stop
from gaudi_models.suite.outcome import Outcome
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.reference.passes import greedy_tokens
from gaudi_models.suite.reference.rows import Row, Sweeps, usual_shifts

_NOISE_SAMPLES = 512  # steps; the worst of a few dozen says little of the next one
_MOST_SHIFTS = 64


def judge_recording(checkpoint: Checkpoint, rows: Mapping[int, RecordedRow]) -> Outcome:
    """`rows` are keyed by their line."""
    findings = Findings(checkpoint)
    judge_replayed(
        checkpoint, {f"line {number}": row for number, row in rows.items()}, findings, Sweeps(checkpoint, "Reference")
    )
    devices = [repr(device) for device in dict.fromkeys(row.device for row in rows.values()) if device]
    unjudged = any(row.sampling and not can_judge_draws(row.sampling) for row in rows.values())
    notes = [f"draws under a temperature or top_p are judged only with top_k <= {TOP_TOKENS}"] * unjudged
    return findings.outcome(f"a recording from {', '.join(devices) or 'an unnamed device'}", notes)


def judge_replayed(checkpoint: Checkpoint, rows: Mapping[str, RecordedRow], findings: Findings, sweeps: Sweeps) -> None:
    """`rows` are keyed by what to call them in a finding."""
    eos = stop_token_ids(load_tokenizer(checkpoint), checkpoint)
    rows = {
        label: replace(row, stop_token_ids=eos) if row.stop_token_ids is None else row for label, row in rows.items()
    }
    bad: dict[str, RecordedRow] = {}
    with blamed_on_the_reference(f"run {checkpoint.folder}"):
        for precision in dict.fromkeys(row.precision for row in rows.values()):
            alike = {label: row for label, row in rows.items() if row.precision == precision}
            bad |= _judge_alike(alike, precision, sweeps, findings)
        shown = dict(itertools.islice(bad.items(), ROWS_SHOWN if findings.wants_texts else 0))
        texts = sweeps.run("generating", _continuation, list(shown.values())) if shown else []
    for (label, row), text in zip(shown.items(), texts, strict=True):
        findings.show(label, row.prompt_token_ids, text, row.token_ids)


def _judge_alike(
    rows: Mapping[str, RecordedRow], precision: str, sweeps: Sweeps, findings: Findings
) -> dict[str, RecordedRow]:
    """The rows that are wrong."""
    scored = [Row(row.prompt_token_ids, row.token_ids, _watched(row)) for row in rows.values()]
    sweeps.measure(scored, {precision: _shifts(precision, sum(len(row.tokens) for row in scored))})
    references = [each.finish("", row.finish_reason) for each, row in zip(scored, rows.values(), strict=True)]
    observed = [_as_observed(row, each) for each, row in zip(scored, rows.values(), strict=True)]
    bad = {}
    for (label, row), each, reference, seen in zip(rows.items(), scored, references, observed, strict=True):
        limits, greedy = limits_for(reference, references, precision), not (row.sampling or row.searched)
        verdict = judge_row(reference, seen, limits, precision, greedy, each.watched_logprobs)
        if findings.add_row(label, verdict.with_finding(wrong_stop(row))):
            bad[label] = row
    vocab_size = findings.checkpoint.config.vocab_size
    findings.add(DRAWS, _wrong_draws(list(rows.values()), references, observed, vocab_size))
    return bad


def _watched(row: RecordedRow) -> list[list[int]]:
    """The engine's most likely tokens, as many at each step."""
    count = min(TOP_TOKENS, *map(len, row.top_logprobs))
    return [sorted(step, key=step.__getitem__, reverse=True)[:count] for step in row.top_logprobs]


def _as_observed(row: RecordedRow, scored: Row) -> ObservedRow:
    steps = row.top_logprobs
    logprobs = [[step[token] for token in tokens] for step, tokens in zip(steps, scored.watched, strict=True)]
    if row.sampling is None and not row.searched:
        unlisted = [-float("inf")] * len(steps)  # a greedy choice is always listed
    elif row.sampling and row.sampling.reshapes:
        unlisted = [min(step) for step in logprobs]  # at best it ties with the last listed, which top_k allows
    else:
        unlisted = scored.token_logprobs
    chosen = [step.get(token, other) for step, token, other in zip(steps, row.token_ids, unlisted, strict=True)]
    return ObservedRow(row.token_ids, row.finish_reason, logprobs, row.token_ids, chosen)


def _shifts(precision: str, steps: int) -> list[int]:
    usual = usual_shifts(precision)
    wanted = min(_MOST_SHIFTS, -(-_NOISE_SAMPLES // steps))
    return [*usual, *range(max(usual) + 1, max(usual) + 1 + wanted - len(usual))]


def _wrong_draws(
    rows: Sequence[RecordedRow], references: Sequence[ReferenceRow], observed: Sequence[ObservedRow], vocab_size: int
) -> list[str]:
    problems = []
    for sampling in dict.fromkeys(row.sampling for row in rows if not row.searched):
        if sampling and can_judge_draws(sampling):
            mine = [index for index, row in enumerate(rows) if row.sampling == sampling and not row.searched]
            problems.append(
                judge_draws([references[i] for i in mine], [observed[i] for i in mine], sampling, vocab_size)
            )
    return list(filter(None, problems))


def _continuation(row: RecordedRow, model: Any) -> list[int]:
    return greedy_tokens(model, [row.prompt_token_ids], len(row.token_ids))[0]
