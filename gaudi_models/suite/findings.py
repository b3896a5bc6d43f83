"""Collecting what is wrong with a run's rows, and wording it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.generation.text import load_tokenizer
from gaudi_models.suite.evidence import Accuracy, Evidence, MarkedText, ShownRow, brief
from gaudi_models.suite.gates.outputs import RowVerdict
from gaudi_models.suite.outcome import Outcome, Status

ROWS_SHOWN = 3
_PROBLEMS_SHOWN = 10
_PROMPT_SHOWN = 120


@dataclass
class Findings:
    checkpoint: Checkpoint
    wants_texts: bool = True  # they cost another run of the engine or the reference
    verdicts: dict[str, RowVerdict] = field(default_factory=dict)  # by the row's label
    _problems: list[str] = field(default_factory=list)
    _symptoms: list[str] = field(default_factory=list)
    _shown: list[ShownRow] = field(default_factory=list)

    @property
    def is_clean(self) -> bool:
        return not self._problems

    def add(self, symptom: str, problems: Iterable[str]) -> None:
        for problem in problems:
            self._problems.append(problem)
            self._symptoms.append(symptom)

    def add_to_request(self, index: int, symptom: str, problems: Iterable[str]) -> None:
        """Each once, since every rank may report the same."""
        self.add(symptom, (f"request {index + 1}: {each}" for each in dict.fromkeys(problems)))

    def add_row(self, label: str, verdict: RowVerdict) -> bool:
        """Whether the row is wrong."""
        self.verdicts[label] = verdict
        if verdict.finding:
            self.add(verdict.finding.symptom, [self._problem(label)])
        return verdict.finding is not None

    def show(self, label: str, prompt: list[int], reference: list[int], engine: list[int]) -> None:
        """Marks where the two texts part, or else the first bad step."""
        verdict = self.verdicts[label]
        assert verdict.finding
        parting = (step for step, (one, other) in enumerate(zip(reference, engine, strict=False)) if one != other)
        step = next(parting, verdict.finding.step)
        texts = self._marked(reference, step), self._marked(engine, step)
        ending, errors = self._tokenizer.decode(prompt)[-_PROMPT_SHOWN:], list(map(brief, verdict.errors))
        self._shown.append(ShownRow(self._problem(label), ending, *texts, errors, brief(verdict.step_limit)))
        self.wants_texts = False

    def text(self, token_ids: list[int]) -> str:
        return repr(self._tokenizer.decode(token_ids))  # repr: no raw control characters

    def outcome(self, device: str, notes: Sequence[str] = ()) -> Outcome:
        where, verdicts = "; ".join([f"on {device}", *notes]), list(self.verdicts.values())
        worst, load = max(verdicts, key=lambda each: fmean(each.errors)), max(each.load for each in verdicts)
        accuracy = Accuracy(worst.measure, brief(fmean(worst.errors)), brief(load))
        evidence = Evidence(device, list(dict.fromkeys(self._symptoms)), accuracy, shown_rows=self._shown)
        if not self._problems:
            return Outcome(Status.PASS, f"{load:.0%} of the limit {where}", evidence=evidence)
        listed, hidden = self._problems[:_PROBLEMS_SHOWN], len(self._problems) - _PROBLEMS_SHOWN
        lines = [line for row in self._shown for line in _lines(row)]
        lines += [f"All findings, {where}:", *listed, *([f"and {hidden} more"] if hidden > 0 else [])]
        return Outcome(Status.REGRESSION, self._problems[0], "\n".join(lines), evidence)

    def _problem(self, label: str) -> str:
        found = self.verdicts[label].finding
        assert found
        return f"{label}, first bad step {found.step + 1}: {found.reason}"

    def _marked(self, token_ids: list[int], step: int) -> MarkedText:
        """Cut from the whole text, since a token decoded alone may lose its space or half a character."""
        whole = self._tokenizer.decode(token_ids)
        start, end = (len(self._tokenizer.decode(token_ids[:count])) for count in (step, step + 1))
        start = max(0, end - 1) if start >= end and step < len(token_ids) else start
        return MarkedText(whole[:start], whole[start:end], whole[end:])

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.checkpoint)


def _lines(row: ShownRow) -> list[str]:
    reference, engine = (text.before + text.token + text.after for text in (row.reference, row.engine))
    return [
        row.problem,
        f"  prompt ends: {row.prompt!r}",
        f"  reference:   {reference!r}",
        f"  engine:      {engine!r}",
    ]
