"""Judging rows that ran free: the reference is given the engine's tokens. Any engine can be judged this way."""

import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy
from torch import Tensor

from gaudi_models.base.request import Sampling
from gaudi_models.base.traffic import TOP_TOKENS
from gaudi_models.engines.protocol import ObservedRow
from gaudi_models.engines.recording import RecordedRow
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.text import possible_stop_token_ids, stop_token_ids
from gaudi_models.suite.evidence import CHOICE, DRAWS, MIN_P_DRAWS
from gaudi_models.suite.gates.outputs.draws import (
    Doubt,
    Draw,
    beyond_top_k,
    draw_from,
    judge_draws,
    searched_draw,
    visible_temperature,
    wild_tokens,
)
from gaudi_models.suite.gates.outputs.findings import ROWS_SHOWN, Findings
from gaudi_models.suite.gates.outputs.rows import Finding, Listing, judge_row
from gaudi_models.suite.gates.outputs.screening import screened
from gaudi_models.suite.gates.outputs.texts import wrong_stop
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.reference.limits import Noises
from gaudi_models.suite.reference.passes import greedy_tokens
from gaudi_models.suite.reference.rows import ReferenceModel, Row, usual_shifts
from gaudi_models.suite.results import Outcome
from gaudi_models.suite.store.formats import ReferenceRow

_NOISE_SAMPLES = 512  # steps; the worst of a few dozen says little of the next one
_MOST_SHIFTS = 64
_PLENTY_OF_STEPS = 2048  # Two reruns of so many tell as much as four of the usual number.
_MOST_SHIFTED_TOKENS = 8192  # Past this many, the prompt's own last steps are the further samples.
_STEPS_SHOWN = 128
_UNMEASURED = "once a row was known to be wrong, the noise of the other suspects was not measured"


class Effort(enum.Enum):
    """How much the reference does, beside scoring every row."""

    BY_LAYER = "each row's noise, and a direction for each layer"
    BY_BAND = "each row's noise, and the fewest directions"  # for a case beside which another takes them all
    SAMPLED = "the noise of a sample and of the suspects, and no directions"


def judge_recording(checkpoint: Checkpoint, rows: Mapping[int, RecordedRow]) -> Outcome:
    """`rows` are keyed by their line."""
    findings, labelled = Findings(checkpoint), {f"line {number}": row for number, row in rows.items()}
    judge_replayed(checkpoint, labelled, findings, ReferenceModel(checkpoint, "Reference"))
    for label, row in _with_stops(labelled, findings).items():
        if row.finish_reason == "unknown" and row.token_ids[-1] not in (row.stop_token_ids or ()):
            reason = "a row whose finish_reason is unknown may have gone on to its max_new_tokens"
            findings.leave_out(label, row.max_new_tokens - len(row.token_ids), reason)
    devices = [repr(device) for device in dict.fromkeys(row.device for row in rows.values()) if device]
    return findings.outcome(f"a recording from {', '.join(devices) or 'an unnamed device'}")


def judge_replayed(
    checkpoint: Checkpoint,
    rows: Mapping[str, RecordedRow],
    findings: Findings,
    reference_model: ReferenceModel,
    others: Mapping[str, Sequence[Finding | None]] | None = None,
    effort: Effort = Effort.BY_LAYER,
) -> None:
    """`rows` are keyed by what to call them in a finding. `others` has the faults already known in them."""
    replays = {label: _Replay(row) for label, row in _with_stops(rows, findings).items()}
    with blamed_on_the_reference(f"run {checkpoint.folder}"):
        for precision in dict.fromkeys(row.precision for row in rows.values()):
            alike = {label: each for label, each in replays.items() if each.row.precision == precision}
            _judge_alike(alike, precision, reference_model, findings, others or {}, effort)
        bad = (
            (label, found.step)
            for label, each in findings.verdicts.items()
            if label in rows and (found := each.finding)
        )
        shown = itertools.islice(bad, ROWS_SHOWN if findings.wants_texts else 0)
        starts = {label: max(0, step - _STEPS_SHOWN // 2) for label, step in shown}
        parts = [_part(rows[label], start) for label, start in starts.items()]
        texts = reference_model.run("generating", _continuation, parts) if parts else []
    for (label, start), (prompt, tokens), text in zip(starts.items(), parts, texts, strict=True):
        findings.show(label, prompt, text, tokens, start)


class _Replay:
    """One row, and what is learnt of it while the reference's whole distribution of each step passes by."""

    def __init__(self, row: RecordedRow) -> None:
        self.row, self.is_greedy = row, not (row.sampling or row.searched)
        self.listings: list[Listing] = []
        self.draws: list[Draw] = []
        self._logprobs: list[list[float]] = []
        self._chosen_logprobs: list[float] = []
        self._held_back = {*row.prompt_token_ids, *(row.stop_token_ids or ())}

    @property
    def observed(self) -> ObservedRow:
        tokens = self.row.token_ids
        return ObservedRow(tokens, self.row.finish_reason, self._logprobs, tokens, self._chosen_logprobs)

    def watch(self, step: int, exact: Tensor) -> None:
        token, reported = self.row.token_ids[step], self.row.top_logprobs[step]
        # NaN sorts first, so that it is judged wherever it stands.
        ranked = sorted(reported, key=lambda each: -math.inf if math.isnan(reported[each]) else -reported[each])
        best = ranked[:TOP_TOKENS]
        listed = {each: reported[each] for each in ranked if each in best or each == token}
        # Servers list a drawn token whatever its rank, so it says nothing of those that they leave out.
        floor = min((reported[each] for each in best if self.is_greedy or each != token), default=0.0)
        self.listings.append(Listing(dict(zip(listed, exact[list(listed)].tolist(), strict=True)), floor))
        self._logprobs.append(list(listed.values()))
        # A greedy choice is always listed. A drawn one that is not can at best tie with the last that is.
        self._chosen_logprobs.append(listed.get(token, -math.inf if self.is_greedy else floor))
        if not self.is_greedy:
            self.draws.append(self._draw(exact, token, listed))
            self._held_back.add(token)

    def _draw(self, exact: Tensor, token: int, listed: dict[int, float]) -> Draw:
        """The engine's own figures take the reference's place where it gave them, since its sampler saw those."""
        sampling, logprobs = self.row.sampling or Sampling(), exact.double().numpy()
        if self.row.searched:
            return searched_draw(logprobs, token, self._held_back, sampling.temperature)
        if numpy.isfinite(own := list(listed.values())).all():
            logprobs = numpy.minimum(logprobs, self.listings[-1].floor)
            logprobs[list(listed)] = own
        return draw_from(logprobs, token, sampling, token in listed)


def _judge_alike(
    replays: Mapping[str, _Replay],
    precision: str,
    reference_model: ReferenceModel,
    findings: Findings,
    others: Mapping[str, Sequence[Finding | None]],
    effort: Effort,
) -> None:
    scored = [Row(each.row.prompt_token_ids, each.row.token_ids, each.watch) for each in replays.values()]
    listed = list(replays.values())

    def ended(index: int, reference: ReferenceRow) -> ReferenceRow:
        return replace(reference, finish_reason=listed[index].row.finish_reason)

    def passes(index: int, reference: ReferenceRow, noises: Noises) -> bool:
        each, limits = listed[index], noises.limits(reference)
        verdict = judge_row(ended(index, reference), each.observed, limits, precision, each.is_greedy, each.listings)
        return all(finding.size is None for finding in verdict.findings)

    if effort is Effort.SAMPLED:
        references, noises = screened(scored, precision, reference_model, passes)
    else:
        banded = scored if effort is Effort.BY_BAND else ()
        reference_model.measure(scored, {precision: _plan_noise(scored, precision)}, banded)
        references = [each.finish("", "") for each in scored]
        noises = Noises(list(filter(None, references)), precision)
    for index, ((label, each), reference) in enumerate(zip(replays.items(), references, strict=True)):
        known = wrong_stop(each.row), *others.get(label, ())
        if reference:
            findings.judge(label, ended(index, reference), each.observed, noises, each.is_greedy, each.listings, known)
        else:
            findings.add_to_row(label, filter(None, known))
            findings.leave_out(label, len(each.row.token_ids), _UNMEASURED)
    noise = 0.0 if precision == "float32" else fmean(each.noise[precision].mean for each in references if each)
    _judge_tokens(replays, Doubt(max(each.worst_error for each in scored), noise), findings)


def _judge_tokens(replays: Mapping[str, _Replay], doubt: Doubt, findings: Findings) -> None:
    """Judges the tokens that need not be the likeliest. Rows that differ only in their seed are tested together."""
    vocab_size = findings.checkpoint.vocab_size
    sampled: dict[Sampling, dict[str, _Replay]] = defaultdict(dict)
    for label, each in replays.items():
        if each.row.sampling and not each.row.searched:
            sampled[replace(each.row.sampling, seed=0)][label] = each
    for sampling, alike in sampled.items():
        findings.add(DRAWS, beyond_top_k([each.observed for each in alike.values()], sampling))
        draws = {label: each.draws for label, each in alike.items()}
        findings.add(MIN_P_DRAWS if sampling.min_p else DRAWS, judge_draws(draws, sampling, vocab_size, doubt))
    if shares := [visible_temperature(each.draws for each in alike.values()) for alike in sampled.values()]:
        findings.visible[:] = [f"a temperature {min(shares):.0%} off"] if min(shares) < 1 else []
    if searched := {label: each.draws for label, each in replays.items() if each.row.searched}:
        findings.add(CHOICE, filter(None, [wild_tokens(searched, vocab_size)]))


def _plan_noise(rows: Sequence[Row], precision: str) -> list[int]:
    """Returns the shifts, and sets each row's lead, so that the noise is sampled on enough steps."""
    usual, steps = usual_shifts(precision), sum(len(row.tokens) for row in rows)
    if steps >= _PLENTY_OF_STEPS:
        return list(usual[:2])
    wanted = min(_MOST_SHIFTS, math.ceil(_NOISE_SAMPLES / steps))
    affordable = max(len(usual), _MOST_SHIFTED_TOKENS // (steps + sum(len(row.prompt) for row in rows)))
    if wanted > affordable:
        lead = math.ceil((wanted / affordable - 1) * steps / len(rows))
        for row in rows:
            row.lead = min(lead, len(row.prompt) - 1)
    return [*usual, *range(max(usual) + 1, max(usual) + 1 + min(wanted, affordable) - len(usual))]


def _with_stops(rows: Mapping[str, RecordedRow], findings: Findings) -> dict[str, RecordedRow]:
    """Gives the checkpoint's EOS to the rows that name no stop tokens.

    Every engine must stop at the EOS of the generation settings. It may also stop at one that only config.json or the
    tokenizer names, and is then held to that in every row.
    """
    if not (unnamed := {label: row for label, row in rows.items() if row.stop_token_ids is None}):
        return dict(rows)
    files = findings.tokenizer, findings.checkpoint
    stopped_at = {row.token_ids[-1] for row in unnamed.values() if row.finish_reason == "stop"}
    stops = tuple(dict.fromkeys([*stop_token_ids(*files), *sorted(stopped_at & possible_stop_token_ids(*files))]))
    return dict(rows) | {label: replace(row, stop_token_ids=stops) for label, row in unnamed.items()}


def _part(row: RecordedRow, start: int) -> tuple[list[int], list[int]]:
    """Returns the text before the step `start`, and the tokens that are shown from there."""
    return row.prompt_token_ids + row.token_ids[:start], row.token_ids[start : start + _STEPS_SHOWN]


def _continuation(part: tuple[list[int], list[int]], model: Any) -> list[int]:
    prompt, tokens = part
    return greedy_tokens(model, [prompt], len(tokens))[0]
