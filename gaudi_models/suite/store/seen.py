"""The faults that a failed case shows, and how one differs from a fault that was seen before."""

import re
from dataclasses import dataclass

from pydantic import ConfigDict

from gaudi_models.base.distance import GARBAGE_KL, NOT_FINITE, spell
from gaudi_models.suite.evidence import CHOICE, COUNTS, CRASH, GRADIENTS, LOSS, NUMBERS, Accuracy, Evidence

_GROWTH = 2.0  # room for another run, card or release
_CLEAR_CUT = 10.0  # times the limit; nearer to it, rows pass and fail by chance
_GARBAGE = GARBAGE_KL  # also a nat of loss, or an error as large as the gradient
_GARBAGE_IN_FP32 = 4.0  # the log-probability error that goes with that KL
_GARBAGE_SIZE = 30.0  # times the limit, for the gates whose limits are not a rounding error


@dataclass(frozen=True)
class Fault:
    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)

    symptom: str
    words: str = ""  # of its first finding
    size: float = 0.0  # as a share of its limit; 0 for a symptom with no size
    rows: int = 0  # how many were wrong

    def shows(self, words: str) -> bool:
        """The findings of a NaN and of a wrong choice name the measure too, and that name alone covers neither."""
        if self.size >= NOT_FINITE:
            return bool(re.search(r"\b(nan|inf)\b", words, re.IGNORECASE))
        own = re.sub(r": [^:]* is over the limit.*", "", self.words) if self.symptom == CHOICE else self.words
        return words in own or words == self.symptom

    def differs_from(self, seen: "Fault") -> str | None:
        """How it is worse than `seen`, or another fault with the same symptom."""
        if (self.size >= NOT_FINITE) != (seen.size >= NOT_FINITE) or self.size > _GROWTH * seen.size > 0:
            return f"it shows {self}, where {seen} was seen"
        if seen.size >= _CLEAR_CUT and self.rows > seen.rows > 0:
            return f"{self.rows} rows are wrong, where {seen.rows} were"
        if self.symptom.startswith((CRASH, COUNTS)) and _wording(self.words) != _wording(seen.words):
            return f"it shows {self.words!r}, where {seen.words!r} was seen"
        return None

    def garbage(self, accuracy: Accuracy | None) -> str | None:
        """Why it is too large to excuse unseen."""
        if accuracy is None or self.symptom not in (NUMBERS, CHOICE, LOSS, GRADIENTS):
            return f"it shows {self}, which is garbage" if NOT_FINITE > self.size > _GARBAGE_SIZE else None
        ceiling = _GARBAGE_IN_FP32 if accuracy.measure == "log-probability error" else _GARBAGE
        # A choice's cost has the same measure and limit as the numbers.
        figure = accuracy.mean * (self.size / accuracy.load if self.symptom == CHOICE and accuracy.load else 1)
        if self.size < NOT_FINITE and figure > ceiling:
            return f"its {accuracy.measure} is {spell(figure)}, and over {ceiling:g} is garbage"
        return None

    def __str__(self) -> str:
        if self.size >= NOT_FINITE:
            return f"{self.symptom} ({spell(self.size)})"
        return f"{self.symptom} at {self.size:,.1f} times the limit" if self.size else self.symptom


def faults_in(evidence: Evidence, summary: str) -> list[Fault]:
    """One for each symptom."""
    symptoms = evidence.symptoms or ["a failure"]
    words = {symptoms[0]: summary} | evidence.findings
    # A run that an earlier release stored has no sizes.
    sizes = ({NUMBERS: evidence.accuracy.load} if evidence.accuracy else {}) | evidence.sizes
    return [
        Fault(each, words.get(each, ""), sizes.get(each, 0.0), len(evidence.bad_rows) if each == NUMBERS else 0)
        for each in symptoms
    ]


def _wording(text: str) -> list[str]:
    """Without the figures, addresses and paths that differ from run to run."""
    return [word for word in text.split() if not re.search(r"[\d/]", word)]
