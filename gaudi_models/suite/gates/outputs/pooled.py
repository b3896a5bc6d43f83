"""What is judged over all of a case's steps at once, and how small a fault the case could have seen."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median

import numpy

from gaudi_models.base.distance import GARBAGE_KL, measure_name
from gaudi_models.engines.protocol import ObservedRow
from gaudi_models.suite.gates.outputs.leaning import Lean, Leaning, listed_errors
from gaudi_models.suite.gates.outputs.rows import Listing, RowVerdict
from gaudi_models.suite.reference.limits import ROUTING_FACTOR, Noises
from gaudi_models.suite.store.formats import ReferenceRow, direction_kind

_FEWEST_STEPS = 16
_WIDEST = GARBAGE_KL / 2  # of the limits that a pass may rest on
_QUIETEST = 0.25  # A healthy run has at least this share of steps at which no expert flips.
_NAMES_THE_CAUSE = 0.5  # Beside larger errors, a lean is told only if it explains this share of them.


@dataclass
class Pooled:
    """The rows of one precision."""

    precision: str
    _leaning: Leaning = field(default_factory=Leaning)
    _raw_errors: list[float] = field(default_factory=list)  # of the steps of a model with experts
    _typical: float = 0.0
    _tightest: float = math.inf  # of the rows' limits on their mean, with the usual allowance for experts

    def add(
        self, row: ReferenceRow, observed: ObservedRow, verdict: RowVerdict, noises: Noises, listings: Sequence[Listing]
    ) -> None:
        vars(self).pop("_judged", None)
        routing = row.noise[self.precision].routing
        self._tightest = min(self._tightest, verdict.mean_limit + ROUTING_FACTOR * median(routing or [0]))
        if routing:
            self._raw_errors += verdict.raw_errors
            self._typical = max(self._typical, noises.typical)
        if row.directions and listings:
            steps = zip(row.top_logprobs, listings, observed.logprobs, strict=False)
            errors = [
                listed_errors(top, dict(zip(each.expected, found, strict=True)), each.floor)
                for top, each, found in steps
            ]
            self._leaning.add(row, errors, self.precision)
        elif row.directions:
            exact = [list(top.values()) for top in row.top_logprobs[: len(observed.logprobs)]]
            self._leaning.add(row, list(numpy.subtract(observed.logprobs[: len(exact)], exact)), self.precision)

    @cached_property
    def _judged(self) -> tuple[Lean | None, dict[str, float]]:
        if self.blindness:  # The fit holds for small errors. Scores that are rounded so far really are flatter.
            return None, {}
        return self._leaning.judge(self._tightest if self.precision == "float32" else math.inf)

    @property
    def share_of_limit(self) -> float:
        lean = self._judged[0]
        return max(lean.share_of_limit if lean else 0.0, self._quietest / self._typical if self._typical else 0.0)

    def problems(self, has_wrong_rows: bool) -> list[str]:
        lean, found = self._judged[0], []
        if lean and lean.share_of_limit > 1 and (lean.explains > _NAMES_THE_CAUSE or not has_wrong_rows):
            found.append(str(lean))
        if self._quietest > self._typical and not has_wrong_rows:
            found.append(
                f"three steps in four have a {measure_name(self.precision)} of {self._quietest:.2g} or more, "
                f"where near ties between experts explain at most {self._typical:.2g}"
            )
        return found

    @property
    def blindness(self) -> str:
        """Says why a pass would mean nothing, if that is so."""
        if self._least_size <= _WIDEST:
            return ""
        return (
            f"not judged: rounding alone costs transformers so much in {self.precision} here that the limit is a mean "
            f"{measure_name(self.precision)} of {self._least_size:.2g}, and one over {_WIDEST:g} lets garbage through"
        )

    @property
    def visible(self) -> str:
        """Says how small a fault would have been seen. A scale is that of the median layer."""
        scales: dict[str, list[float]] = defaultdict(list)
        for name, scale in self._judged[1].items():
            if (kind := direction_kind(name)) and not name.endswith("every layer"):
                scales[f"one {kind}" if " of layer " in name else f"a band's {kind}"].append(scale)
        seen = [f"{part} {100 * least:.2g}% off" for part, each in scales.items() if (least := median(each)) < 1]
        return " or ".join(seen[:2]) or f"a mean {measure_name(self.precision)} of {self._least_size:.2g}"

    @property
    def _quietest(self) -> float:
        """Allowances for near ties may excuse any one step, but experts do not flip at nearly all of them."""
        errors = sorted(self._raw_errors)
        return errors[int(_QUIETEST * len(errors))] if len(errors) >= _FEWEST_STEPS else 0.0

    @property
    def _least_size(self) -> float:
        return min(self._tightest, self._typical if len(self._raw_errors) >= _FEWEST_STEPS else math.inf)
