"""The verdict on an exchange with a server. It needs the reference, and no server."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.base.traffic import Call
from gaudi_models.engines.protocol import Exchange, Feature, GeneratedRow, Reply, Server
from gaudi_models.engines.recording import RecordedRow, recorded_rows
from gaudi_models.engines.serving.script import Expected, save_script
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.text import possible_stop_token_ids, stop_token_ids
from gaudi_models.suite.cases.edges import PADDING, sent_by
from gaudi_models.suite.evidence import CHOICE, COUNTS, DRAWS, ENDING, NUMBERS, TEXT, BadRow
from gaudi_models.suite.gates.outputs.findings import Findings
from gaudi_models.suite.gates.outputs.replay import Effort, judge_replayed
from gaudi_models.suite.gates.outputs.rows import Finding
from gaudi_models.suite.gates.outputs.texts import unread_steps, wrong_text
from gaudi_models.suite.gates.serving import effects
from gaudi_models.suite.gates.serving.causes import examine
from gaudi_models.suite.gates.serving.compiling import late_compilations
from gaudi_models.suite.gates.serving.proofs import proofs_of
from gaudi_models.suite.reference.outputs import rendered
from gaudi_models.suite.reference.rows import ReferenceModel
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.store.traffic import RecordedCase

_STEPS_KEPT = 8
_FIRMLY = 2.0  # times its limit
_ANOTHER_MOMENT = datetime(2031, 11, 9, 23, 59, 58)


@dataclass
class _Answer:
    """One row of one call."""

    place: tuple[int, int]  # the wave and the call
    call: Call  # with the prompt that the server read
    row: GeneratedRow
    known: list[Finding | None] = field(default_factory=list)


@dataclass
class Judge:
    case: RecordedCase
    exchange: Exchange
    findings: Findings
    reports: Path | None = None  # where a failure's script goes; None: no cause is sought, and nothing saved
    _answers: dict[str, _Answer] = field(default_factory=dict)  # by label

    def outcome(self) -> Outcome:
        findings, exchange, profile = self.findings, self.exchange, self.exchange.profile
        for index, (wave, replies) in enumerate(zip(exchange.waves, exchange.replies, strict=True)):
            for number, (call, reply) in enumerate(zip(wave.calls, replies, strict=True)):
                self._take((index, number), call, reply)
        seeded = [(each.call, each.row) for each in self._answers.values() if each.call.answers == 1]
        findings.add(DRAWS, filter(None, [effects.unrepeated_seeds(seeded)]))
        # The repeated prompts of penalised rows are far noisier, and would widen the others' limits.
        alike: dict[tuple[str, bool], dict[str, _Answer]] = defaultdict(dict)
        for label, each in self._answers.items():
            if not each.call.is_load and each.row.token_ids and (folder := self._adapter_of(each.call)) is not None:
                alike[folder, bool(each.call.penalty)][label] = each
        for (folder, _), answers in alike.items():
            self._replay(answers, ReferenceModel(findings.checkpoint, "Reference", adapter=folder))
        late, warm = late_compilations(exchange)
        findings.add(COUNTS, late)
        self._close()
        proved, unproved = proofs_of(self.case.workload, exchange)
        for reason in (*self.case.left_out, *unproved):
            findings.note_untested(reason)
        outcome = findings.outcome(profile.name, [*proved, *unproved, *warm, *profile.notes])
        outcome = replace(outcome, evidence=replace(outcome.evidence, bad_rows=self._with_tokens(outcome)))
        return self._explained(outcome) if outcome.status is Status.REGRESSION and self.reports else outcome

    @cached_property
    def _options(self) -> RunOptions:
        """A server that says that its cache is in FP8 gets that noise, unless the user has said what it rounds."""
        rounds = self.case.engine_rounds or (("cache",) if self.exchange.profile.cache_dtype.startswith("fp8") else ())
        return RunOptions(dtype=self.case.dtype, engine_rounds=rounds)

    def _take(self, place: tuple[int, int], call: Call, reply: Reply) -> None:
        findings, label = self.findings, self.findings.label(*place)
        if call.cancelled_at:
            return
        if len(reply.rows) != call.answers:
            if call.answers == 1:
                raise GaudiModelsError(f"{label}: the server answered one prompt with {len(reply.rows)} rows")
            findings.add(ENDING, [f"{label}: asked for {call.answers} answers, and got {len(reply.rows)}"])
        is_long = len(reply.rows) > 1 and len(reply.rows[0].token_ids) == call.max_new_tokens
        if is_long and len({tuple(row.token_ids) for row in reply.rows}) == 1:
            findings.add(DRAWS, [f"{label}: its {call.answers} answers are all the same"])
        if call.streams and not reply.times and self.exchange.profile.has(Feature.STREAMS):
            findings.add(TEXT, [f"{label}: asked for a stream, and got the answer whole"])
        is_dated = bool(call.messages) and self._prints_the_date(call)
        known = [None if is_dated else effects.wrong_prompt(findings.tokenizer, call, reply)]
        if is_dated:
            findings.note_untested("the chat template prints the date, so the server's use of it was not judged")
        call = replace(call, prompt=reply.prompt_token_ids or call.prompt)
        call = replace(call, is_load=True) if is_dated and not reply.prompt_token_ids else call
        for number, row in enumerate(reply.rows):
            findings.add(TEXT, (f"{label}: {each}" for each in [effects.off_the_pattern(call, row)] if each))
            answer = _Answer(place, call, row, [*known, effects.wrong_prompt_length(call, row)])
            if call.stop_strings:
                answer.row, found = effects.cut_at_a_stop_string(findings.tokenizer, call, row)
                answer.known.append(found)
            name = f"{label}, answer {number + 1}" if number else label
            if not (call.is_load or call.stop_strings):
                unread = unread_steps(row, call.max_new_tokens, self._stops(call))
                findings.leave_out(name, unread, "the engine's answer lacks some of a row's tokens")
            if row.token_ids or call.is_load or row.finish_reason == "unknown":
                self._answers[name] = answer
            else:
                raise GaudiModelsError(f"{name}: there are no token_ids")

    def _prints_the_date(self, call: Call) -> bool:
        tokenizer = self.findings.tokenizer
        return rendered(tokenizer, [call.messages]) != rendered(tokenizer, [call.messages], _ANOTHER_MOMENT)

    def _adapter_of(self, call: Call) -> str | None:
        """Returns its folder, which is empty for the base model. It is None if this host lacks the adapter."""
        folder = self.exchange.profile.adapters.get(call.adapter, "")
        if call.adapter and not (folder and Path(folder, "adapter_config.json").is_file()):
            self.findings.note_untested(f"this host lacks the adapter {call.adapter!r}, so it was only a neighbour")
            return None
        return folder

    @cached_property
    def _eos(self) -> tuple[int, ...]:
        """A server may also stop at an EOS that only config.json or the tokenizer names. It then must in every row."""
        files, rows = (self.findings.tokenizer, self.findings.checkpoint), self.exchange.replies
        ends = (row for replies in rows for reply in replies for row in reply.rows if row.finish_reason == "stop")
        stopped_at = {token for row in ends for token in row.token_ids[-1:]} & possible_stop_token_ids(*files)
        return tuple(dict.fromkeys([*stop_token_ids(*files), *sorted(stopped_at)]))

    def _stops(self, call: Call) -> tuple[int, ...]:
        return (*(() if call.ignores_eos else self._eos), *call.stop_token_ids)

    def _recorded(self, label: str, answer: _Answer) -> RecordedRow:
        call = answer.call
        request = Request([call.prompt], call.max_new_tokens, stop_token_ids=self._stops(call), sampling=call.sampling)
        [row] = recorded_rows(request, [answer.row], self._options, self.exchange.profile.name)
        if flaw := row.flaw(self.findings.checkpoint.vocab_size, may_omit=True):
            raise GaudiModelsError(f"{label}: {flaw}")
        is_reshaped = call.penalty or (call.sampling and call.sampling.reshapes)
        if is_reshaped and not self.exchange.profile.has(Feature.RAW_LOGPROBS):
            self.findings.note_untested(f"the server lacks {Feature.RAW_LOGPROBS.value}, so only tokens were judged")
            row = replace(row, top_logprobs=[{} for _ in row.token_ids])
        return replace(row, searched=bool(call.penalty))

    def _replay(self, answers: dict[str, _Answer], reference_model: ReferenceModel) -> None:
        profile, rows = self.exchange.profile, {label: self._recorded(label, each) for label, each in answers.items()}
        penalised = [each for each in answers.values() if each.call.penalty and not each.call.sampling]

        def check_penalty(each: _Answer, model: Any) -> None:
            assert each.call.penalty
            shifts = effects.normalisers(model, each.call, each.row) if each.call.penalty.repetition != 1 else []
            each.known.append(effects.wrong_penalty(each.call, each.row, shifts, profile.is_vllm))

        if penalised and profile.has(Feature.RAW_LOGPROBS):
            reference_model.run("penalties", check_penalty, penalised)
        known = {
            label: [*each.known, wrong_text(self.findings.tokenizer, each.call.prompt, each.row)]
            for label, each in answers.items()
        }
        effort = Effort.BY_LAYER if self.case.workload in ("mixed", "prompts") else Effort.SAMPLED
        judge_replayed(self.findings.checkpoint, rows, self.findings, reference_model, known, effort)

    def _close(self) -> None:
        waves = list(enumerate(self.exchange.waves))
        requests = [Request([call.prompt for call in wave.calls], 1) for _, wave in waves]
        tokens = {each.place: each.row.token_ids for each in self._answers.values() if not each.call.is_load}
        answers = [[tokens.get((index, number), []) for number in range(len(wave.calls))] for index, wave in waves]
        sent = sent_by(requests, answers)
        del sent[PADDING]
        self.findings.note_sent(sent, self.exchange.profile.block_size)
        self.findings.close(requests, are_padded=False)

    def _with_tokens(self, outcome: Outcome) -> list[BadRow]:
        """Triage sends those of the first bad row again."""
        rows = list(outcome.evidence.bad_rows)
        for bad in rows[:1] if not self.findings.places else ():
            if answer := self._answers.get(f"wave {bad.request + 1}, request {bad.row + 1}"):
                rows[0] = replace(bad, token_ids=answer.row.token_ids[: bad.step + _STEPS_KEPT])
        return rows

    def _explained(self, outcome: Outcome) -> Outcome:
        """The shortest row that is firmly wrong is looked into, since each guess at the cause runs it again."""
        assert self.reports
        verdicts, cause = self.findings.verdicts, None
        expected: dict[tuple[int, int], Expected] = {}
        wrong = [
            (label, each)
            for label, each in self._answers.items()
            if label in verdicts and {NUMBERS, CHOICE} & {found.symptom for found in verdicts[label].findings}
            if verdicts[label].share_of_limit > 1 and each.call.answers == 1
        ]
        if wrong:
            label, answer = min(
                wrong, key=lambda each: (verdicts[each[0]].share_of_limit < _FIRMLY, len(each[1].call.prompt))
            )
            row, bos = self._recorded(label, answer), self.findings.tokenizer.bos_token_id
            model = ReferenceModel(self.findings.checkpoint, "Reference", adapter=self._adapter_of(answer.call) or "")
            [(cause, expected[answer.place])] = model.run(
                "seeking the cause", lambda verdict, each: examine(each, row, verdict, bos), [verdicts[label]]
            )
        summary = f"{outcome.summary}; the server answers as if {cause}" if cause else outcome.summary
        server = Server(self.case.base_url, timeout=self.case.timeout)
        saved = save_script(self.reports, server, self.exchange.profile, self.exchange.waves, summary, expected)
        return replace(outcome, summary=summary, details=f"{outcome.details}\n{saved[0].upper()}{saved[1:]}")
