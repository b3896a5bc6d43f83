"""Collecting what is wrong with a run's rows, and wording it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from gaudi_models.base.distance import brief
from gaudi_models.base.request import Request
from gaudi_models.engines.protocol import ObservedRow
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.suite.cases.edges import EXPERTS, PADDING, Edges, Sent, edges_of, wanted_edges
from gaudi_models.suite.evidence import NUMBERS, Accuracy, BadRow, Evidence, Judged, MarkedText, ShownRow
from gaudi_models.suite.gates.outputs.pooled import Pooled
from gaudi_models.suite.gates.outputs.rows import Finding, Listing, RowVerdict, judge_row
from gaudi_models.suite.reference.limits import Noises
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.store.formats import ReferenceRow

ROWS_SHOWN = 3
_MOST_TINY_TOKENS = 512
_PROBLEMS_SHOWN = 10
_PROMPT_SHOWN, _PROMPT_IDS_SHOWN = 120, 24
# A case passes only if this share of its steps was judged, and this share of each row's.
_LEAST_OF_A_CASE, _LEAST_OF_A_ROW = 0.8, 0.5


@dataclass
class Findings:
    checkpoint: Checkpoint
    wants_texts: bool = True  # they cost another run of the engine or the reference
    places: Sequence[Sequence[str]] = ()  # by request and row, where the user's file has its prompt
    nouns: tuple[str, str] = ("request", "row")
    verdicts: dict[str, RowVerdict] = field(default_factory=dict)  # by the row's label
    visible: list[str] = field(default_factory=list)  # the smallest faults that the tests of draws would have seen
    _sent: Sent = field(default_factory=lambda: defaultdict(set))
    _experts: int = 0
    _bucket_size: int = 0
    _pooled: dict[str, Pooled] = field(default_factory=dict)  # by precision
    _requests_closed: int = 0  # A request's index counts from the first that is still open.
    _bad_rows: list[BadRow] = field(default_factory=list)
    _unpadded_are_right: list[bool] = field(default_factory=list)
    _problems: list[str] = field(default_factory=list)
    _symptoms: list[str] = field(default_factory=list)
    _sizes: dict[str, float] = field(default_factory=dict)  # by symptom
    _shown: list[ShownRow] = field(default_factory=list)
    _of_the_case: list[str] = field(default_factory=list)  # the problems that no one row has
    _steps_left: dict[str, int] = field(default_factory=dict)  # by the row's label
    _reasons: list[str] = field(default_factory=list)

    @property
    def is_clean(self) -> bool:
        return not (self._problems or self._of_the_case)

    def label(self, index: int, row: int) -> str:
        number, (outer, inner) = self._requests_closed + index, self.nouns
        return self.places[number][row] if self.places else f"{outer} {number + 1}, {inner} {row + 1}"

    def close(self, requests: Sequence[Request], are_padded: bool = True) -> None:
        """Notes which rows of these requests are wrong. The next portion's requests are numbered after them."""
        for index, request in enumerate(requests):
            for row, prompt in enumerate(request.answered_prompts):
                if not (verdict := self.verdicts.get(self.label(index, row))):
                    continue
                if verdict.finding:
                    place = self._requests_closed + index, row // request.answers_per_prompt
                    self._bad_rows.append(BadRow(*place, verdict.finding.step))
                if are_padded and len(prompt) == request.prompt_width:
                    self._unpadded_are_right.append(not verdict.finding)
        self._requests_closed += len(requests)

    def add(self, symptom: str, problems: Iterable[str]) -> None:
        for problem in problems:
            self._problems.append(problem)
            self._symptoms.append(symptom)

    def add_to_request(self, index: int, symptom: str, problems: Iterable[str]) -> None:
        """Each once, since every rank may report the same."""
        self.add(symptom, (f"request {self._requests_closed + index + 1}: {each}" for each in dict.fromkeys(problems)))

    def judge(
        self,
        label: str,
        reference: ReferenceRow,
        observed: ObservedRow,
        noises: Noises,
        greedy: bool,
        listings: Sequence[Listing] = (),
        known: Iterable[Finding | None] = (),
    ) -> RowVerdict:
        """Judges one row, of which some faults may be `known` already."""
        precision = noises.precision
        verdict = judge_row(reference, observed, noises.limits(reference), precision, greedy, listings)
        self._pooled.setdefault(precision, Pooled(precision)).add(reference, observed, verdict, noises, listings)
        length, self._experts = len(reference.prompt_token_ids) + len(verdict.errors) - 1, len(reference.experts_from)
        self._sent[EXPERTS].update(each for each, first in enumerate(reference.experts_from) if 0 <= first < length)
        self.verdicts[label] = verdict = verdict.with_findings(*known)
        self.add_to_row(label, verdict.findings)
        return verdict

    def add_to_row(self, label: str, found: Iterable[Finding]) -> None:
        """Each symptom is told once, at its first step."""
        earliest: dict[str, Finding] = {}
        for each in sorted(found, key=lambda finding: finding.step):
            earliest.setdefault(each.symptom, each)
            if each.size is not None:
                self._sizes[each.symptom] = max(brief(each.size), self._sizes.get(each.symptom, 0.0))
        for symptom, each in earliest.items():
            self.add(symptom, [_problem(label, each)])

    def leave_out(self, label: str, steps: int, reason: str) -> None:
        """Notes that the row's last steps could not be judged."""
        if steps > 0:
            self._steps_left[label] = steps
            self._reasons.append(reason)

    def note_sent(self, sent: Sent, bucket_size: int) -> None:
        self._bucket_size = bucket_size
        for quantity, values in sent.items():
            self._sent[quantity] |= values

    def note_untested(self, reason: str) -> None:
        self._reasons.append(reason)

    def show(self, label: str, prompt: list[int], reference: list[int], engine: list[int], start: int = 0) -> None:
        """Marks where the two texts part, or else the first bad step. They begin at the step `start`."""
        verdict = self.verdicts[label]
        assert verdict.finding
        parting = (step for step, (one, other) in enumerate(zip(reference, engine, strict=False)) if one != other)
        step = next(parting, verdict.finding.step - start)
        are_text = self._makes_text(reference) and self._makes_text(engine)
        texts = [(self._marked if are_text else _marked_ids)(each, step) for each in (reference, engine)]
        ending, errors = self.tokenizer.decode(prompt)[-_PROMPT_SHOWN:], list(map(brief, verdict.errors))
        if not self._makes_text(prompt):
            ending = " ".join(["ids", *map(str, prompt[-_PROMPT_IDS_SHOWN:])])
        self._shown.append(
            ShownRow(_problem(label, verdict.finding), ending, texts[0], texts[1], errors, brief(verdict.step_limit))
        )
        self.wants_texts = False

    def text(self, token_ids: list[int]) -> str:
        return repr(self.tokenizer.decode(token_ids))  # repr: no raw control characters

    def outcome(self, device: str, notes: Sequence[str] = ()) -> Outcome:
        """Returns the outcome so far. More rows may follow."""
        has_wrong_rows, pools = NUMBERS in self._symptoms, self._pooled.values()
        self._of_the_case = [problem for pooled in pools for problem in pooled.problems(has_wrong_rows)]
        problems, symptoms = self._problems + self._of_the_case, self._symptoms + [NUMBERS for _ in self._of_the_case]
        sizes = {NUMBERS: brief(max(each.share_of_limit for each in pools))} if self._of_the_case else {}
        where, judged, accuracy = "; ".join([f"on {device}", *notes]), self._judged(), self._accuracy()
        first = {symptom: problems[symptoms.index(symptom)] for symptom in dict.fromkeys(symptoms)}
        only_padded = bool(self._bad_rows and self._unpadded_are_right) and all(self._unpadded_are_right)
        rows = self._bad_rows, only_padded, self._shown
        evidence = Evidence(
            device, list(first), sizes | self._sizes, accuracy, judged, *rows, findings=first, edges=self._edges()
        )
        if problems:
            return Outcome(Status.REGRESSION, problems[0], self._details(problems[0], where), evidence)
        if (shortfall := self._too_few(judged)) or not accuracy:
            shortfall = shortfall or "no step was judged"
            return Outcome(Status.ERROR, "; ".join([f"too little to pass: {shortfall}", *judged.reasons]), "", evidence)
        if blindness := next(filter(None, (each.blindness for each in self._pooled.values())), None):
            left = Judged(rows_left=judged.rows, steps_left=judged.steps + judged.steps_left)
            return Outcome(Status.NOT_RUN, blindness, evidence=Evidence(device, judged=left))
        visible = " or ".join([*(each.visible for each in self._pooled.values()), *self.visible])
        steps = f"{judged.steps} of {judged.steps + judged.steps_left}" if judged.steps_left else judged.steps
        rows_judged = f" of {judged.rows:,} {'prompt' if judged.rows == 1 else 'prompts'}" if self.places else ""
        summary = f"{accuracy.load:.0%} of the limit over {steps} steps{rows_judged} {where}; it would see {visible}"
        return Outcome(Status.PASS, summary, evidence=replace(evidence, visible=visible))

    def _details(self, first: str, where: str) -> str:
        """The summary has the first problem, and these lines follow it. Each other one is told once, with its texts."""
        texts = {row.problem: _lines(row) for row in self._shown}
        listed = dict.fromkeys([first, *self._of_the_case, *texts, *self._problems[:_PROBLEMS_SHOWN]])
        lines = [line for problem in listed for line in (problem, *texts.get(problem, ()))][1:]
        hidden = len(set(self._problems) - listed.keys())
        return "\n".join([*lines, *([f"and {hidden} more"] if hidden else []), f"Found {where}."])

    def _edges(self) -> Edges:
        """A recording does not tell its batches, so it has none."""
        if not self._requests_closed:
            return Edges()
        wanted = wanted_edges(self.checkpoint, self._bucket_size, self._experts)
        return edges_of(
            {name: each for name, each in wanted.items() if name != PADDING or name in self._sent}, self._sent
        )

    def _accuracy(self) -> Accuracy | None:
        if not (verdicts := list(self.verdicts.values())):
            return None
        worst, load = max(verdicts, key=lambda each: fmean(each.errors)), max(each.share_of_limit for each in verdicts)
        if NUMBERS not in self._symptoms or load <= 1:
            load = max(load, *(each.share_of_limit for each in self._pooled.values()))
        return Accuracy(worst.measure, brief(fmean(worst.errors)), brief(load))

    def _judged(self) -> Judged:
        steps, unseen = (
            sum(len(each.errors) for each in self.verdicts.values()),
            self._steps_left.keys() - self.verdicts,
        )
        reasons = list(dict.fromkeys(self._reasons))
        if self.places and (left := list(self._steps_left)):
            more = f", and {len(left) - _PROBLEMS_SHOWN:,} more" if len(left) > _PROBLEMS_SHOWN else ""
            reasons.append(f"not judged to the end: {', '.join(left[:_PROBLEMS_SHOWN])}{more}")
        return Judged(len(self.verdicts), steps, len(unseen), sum(self._steps_left.values()), reasons)

    def _too_few(self, judged: Judged) -> str:
        if judged.steps < _LEAST_OF_A_CASE * (total := judged.steps + judged.steps_left):
            return f"{judged.steps} of {total} steps were judged, and a pass needs {_LEAST_OF_A_CASE:.0%}"
        for label, left in self._steps_left.items():
            steps = len(self.verdicts[label].errors) if label in self.verdicts else 0
            if steps < _LEAST_OF_A_ROW * (steps + left):
                return f"{steps} of {steps + left} steps of {label} were judged, and a pass needs {_LEAST_OF_A_ROW:.0%}"
        return ""

    def _makes_text(self, token_ids: list[int]) -> bool:
        """A tiny checkpoint's tokens are bytes, which seldom make characters. Real garbage is worth reading."""
        return len(self.tokenizer) > _MOST_TINY_TOKENS or "\ufffd" not in self.tokenizer.decode(token_ids)

    def _marked(self, token_ids: list[int], step: int) -> MarkedText:
        """Cut from the whole text, since a token decoded alone may lose its space or half a character."""
        whole = self.tokenizer.decode(token_ids)
        start, end = (len(self.tokenizer.decode(token_ids[:count])) for count in (step, step + 1))
        start = max(0, end - 1) if start >= end and step < len(token_ids) else start
        return MarkedText(whole[:start], whole[start:end], whole[end:])

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.checkpoint)


def _problem(label: str, finding: Finding) -> str:
    return f"{label}, first bad step {finding.step + 1}: {finding.reason}"


def _marked_ids(token_ids: list[int], step: int) -> MarkedText:
    before, after = (
        "".join(f"{each} " for each in token_ids[:step]),
        "".join(f" {each}" for each in token_ids[step + 1 :]),
    )
    return MarkedText(f"ids {before}", "".join(map(str, token_ids[step : step + 1])), after)


def _lines(row: ShownRow) -> list[str]:
    reference, engine = (text.before + text.token + text.after for text in (row.reference, row.engine))
    return [
        f"  prompt ends: {row.prompt!r}",
        f"  reference:   {reference!r}",
        f"  engine:      {engine!r}",
    ]
