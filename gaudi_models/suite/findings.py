"""Collecting what is wrong with a run's rows, and wording it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.generation.text import load_tokenizer
from gaudi_models.suite.gates.outputs import RowVerdict
from gaudi_models.suite.outcome import Outcome, Status

ROWS_SHOWN = 3
_PROBLEMS_SHOWN = 10
_PROMPT_SHOWN = 120


@dataclass
class Findings:
    checkpoint: Checkpoint
    problems: list[str] = field(default_factory=list)
    load: float = 0.0
    _texts: list[str] = field(default_factory=list)

    def add_row(self, label: str, verdict: RowVerdict) -> str | None:
        """The row's problem, if it has one."""
        self.load = max(self.load, verdict.load)
        if not (found := verdict.finding):
            return None
        self.problems.append(f"{label}, first bad step {found.step + 1}: {found.reason}")
        return self.problems[-1]

    def show(self, problem: str, prompt: list[int], reference: list[int], engine: list[int]) -> None:
        self._texts += [
            problem,
            f"  prompt ends: {self.text(prompt, _PROMPT_SHOWN)}",
            f"  reference:   {self.text(reference)}",
            f"  engine:      {self.text(engine)}",
        ]

    @property
    def shows_texts(self) -> bool:
        return bool(self._texts)

    def text(self, token_ids: list[int], last_characters: int = 0) -> str:
        return repr(self._tokenizer.decode(token_ids)[-last_characters:])  # repr: no raw control characters

    def outcome(self, device: str, notes: Sequence[str] = ()) -> Outcome:
        where = "; ".join([f"on {device}", *notes])
        if not self.problems:
            return Outcome(Status.PASS, f"{self.load:.0%} of the limit {where}")
        listed, hidden = self.problems[:_PROBLEMS_SHOWN], len(self.problems) - _PROBLEMS_SHOWN
        lines = [*self._texts, f"All findings, {where}:", *listed, *([f"and {hidden} more"] if hidden > 0 else [])]
        return Outcome(Status.REGRESSION, self.problems[0], "\n".join(lines))

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.checkpoint)
