"""Gate 1 for small faults: do a run's errors lean in a direction in which a scaled part would move them?

Rounding scatters, and a fault pushes every step the same way. So the errors are fitted to each direction, and the
fitted scale is held to the run's own scatter. A noisier engine is then judged less sharply, and no more harshly.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import NamedTuple

import numpy
from numpy.typing import NDArray
from scipy.special import stdtrit

from gaudi_models.base import rates
from gaudi_models.suite.store.formats import ReferenceRow, direction_kind, direction_name
from gaudi_models.suite.store.tables import unpacked

Array = NDArray[numpy.float64]

# Rounding has some direction too. Steps share the keys of earlier tokens, and all share a rounded constant.
_CORRELATION = 1 / 128  # between any two steps
_CONSTANTS = 2.0**-9  # the spread of a scale that rounding one constant to bf16 leaves
_COARSE_CONSTANTS = 2.0**-7  # Flipped experts, FP8 and rounded scores lean further.
_OWN_LEAN = 3.0  # Beyond this many standard errors, a lean of transformers' own rerun is allowed for, twice over.
_RIDGE = 0.1  # the share of a step's noise that is taken to lie outside every direction
_FEWEST_STEPS, _MOST_STEPS = 16, 4096
_CLEAR_OF_THE_FLOOR = 3.0  # times a step's own error
_NO_EFFECT = 1e-3  # in a log-probability, for each whole share of scale
_LOGITS = "logits"


@dataclass(frozen=True)
class Lean:
    name: str  # of the direction that fits best
    scale: float  # as a share: 0.03 is 3% too large
    explains: float  # the share of the errors' square
    steps: int
    share_of_limit: float  # the largest of any direction

    def __str__(self) -> str:
        return (
            f"the errors of {self.steps} steps lean as if the {self.name} were scaled by {self.scale:+.1%}, "
            f"which is {self.share_of_limit:.1f} times the limit"
        )


class _Step(NamedTuple):
    row: ReferenceRow
    index: int  # type: ignore[assignment]
    precision: str
    errors: list[Array]  # [tokens] each time that it was run; NaN for a token that was not reported


class _Fit(NamedTuple):
    """Each is [directions]."""

    scale: Array
    error: Array  # the standard error
    explains: Array
    steps: Array  # how many steps of equal weight would tell as much


@dataclass
class Leaning:
    """The errors of one case, in one precision."""

    _steps: dict[int, _Step] = field(default_factory=dict)  # by a hash of the text before it

    def add(self, row: ReferenceRow, errors: Sequence[Array], precision: str) -> None:
        """A step that is run again errs alike, so it counts once."""
        text = functools.reduce(_followed_by, row.prompt_token_ids, 0)
        for index, (token, step) in enumerate(zip(row.token_ids, errors, strict=False)):
            if numpy.isfinite(step).sum() > 1 and (text in self._steps or len(self._steps) < _MOST_STEPS):
                self._steps.setdefault(text, _Step(row, index, precision, [])).errors.append(step)
            text = _followed_by(text, token)

    def judge(self, size_limit: float) -> tuple[Lean | None, dict[str, float]]:
        """Returns the strongest lean, and by direction the least scale that would have been seen.

        A scale is also seen once it moves the log-probabilities by `size_limit`.
        """
        if len(steps := list(self._steps.values())) < _FEWEST_STEPS:
            return None, {}
        names, directions = _directions(steps)
        errors = numpy.array([_mean(step.errors) for step in steps])
        fitter, noises = _Fitter(directions, numpy.isfinite(errors)), [step.row.noise[step.precision] for step in steps]
        fit, reruns = fitter.fit(errors), [noise.rerun for noise in noises if noise.rerun]
        is_coarse = any(noise.routing for noise in noises) or any(each.rounds_coarsely for each in reruns)
        spread = numpy.hypot(fit.error, _COARSE_CONSTANTS if is_coarse else _CONSTANTS)
        # Student's t allows for a scatter that is known from few steps. The constants' spread is known outright.
        freedom = numpy.maximum(fit.steps - 1, 1) * (spread / fit.error.clip(1e-6)) ** 4
        limits = -stdtrit(freedom.clip(max=1e6), rates.DIRECTION / 2 / len(names)) * spread
        if len(reruns) == len(steps):
            own = fitter.fit(numpy.array(list(map(_cells, (each.errors for each in reruns), steps))))
            limits += 2 * numpy.maximum(numpy.abs(own.scale) - _OWN_LEAN * own.error, 0)
        shares = numpy.abs(fit.scale) / limits
        # One scaled layer also shows in the directions that resemble its own, but it fits its own best.
        best = int(fit.explains.argmax() if shares.max() > 1 else shares.argmax())
        lean = Lean(names[best], fit.scale[best], fit.explains[best], len(steps), shares.max())
        by_size = size_limit / fitter.sizes.clip(1e-12)
        visible = numpy.minimum(limits + NormalDist().inv_cdf(rates.POWER) * fit.error, by_size)
        return lean, dict(zip(names, visible.tolist(), strict=True))


def listed_errors(top: dict[int, float], listed: dict[int, float], floor: float) -> Array:
    """Returns a free run's errors on the reference's likely tokens.

    A token near the end of the engine's list is there only if it erred upwards, so it is left out.
    """
    exact = numpy.array(list(top.values()))
    errors = numpy.array([listed.get(token, numpy.nan) for token in top]) - exact
    if not (known := numpy.isfinite(errors)).any():
        return errors
    margin = _CLEAR_OF_THE_FLOOR * errors[known].std() - errors[known].mean()
    return numpy.where(exact > floor + margin, errors, numpy.nan)


def _followed_by(text: int, token: int) -> int:
    return hash((text, token))


def _mean(runs: Sequence[Array]) -> Array:
    """A token counts if every run has reported it, or else the first run stands for all."""
    mean = sum(runs[1:], runs[0]) / len(runs)
    return mean if numpy.isfinite(mean).sum() > 1 else runs[0]


def _cells(table: bytes, step: _Step) -> NDArray[numpy.float32]:
    width = step.row.width
    return unpacked(table[step.index * width : (step.index + 1) * width], width)[0]


def _directions(steps: Sequence[_Step]) -> tuple[list[str], Array]:
    """Returns the names, and [directions, steps, tokens]. Each kind's sum is one more, and so are the logits."""
    shape = len(steps), steps[0].row.width
    found: dict[str, Array] = defaultdict(lambda: numpy.zeros(shape))
    places: dict[int, list[int]] = defaultdict(list)  # by row
    for place, step in enumerate(steps):
        places[id(step.row)].append(place)
        found[_LOGITS][place] = list(step.row.top_logprobs[step.index].values())
    for alike in places.values():
        row, indexes = steps[alike[0]].row, [steps[place].index for place in alike]
        for name, table in row.directions.items():
            moves = unpacked(table, row.width)[indexes]
            for each in {name, direction_name(direction_kind(name))}:
                found[each][alike] += moves
    return list(found), numpy.nan_to_num(list(found.values()), neginf=0)


class _Fitter:
    """Fits each direction alone, by generalised least squares.

    Rounding passes through the same layers as a fault, so the directions also show how a step's tokens err together.
    """

    def __init__(self, directions: Array, known: NDArray[numpy.bool_]) -> None:
        self._known, self._freedom = known, known.sum(1) - 1  # [steps, tokens] and [steps]
        moves = self._centred(directions).transpose(1, 0, 2)  # [steps, directions, tokens]
        alike = moves / numpy.sqrt((moves**2).mean((0, 2), keepdims=True)).clip(1e-12)
        covariance = alike.transpose(0, 2, 1) @ alike / len(directions) + _RIDGE * numpy.eye(known.shape[1])
        self._weights = numpy.linalg.inv(covariance)
        self._probes = moves @ self._weights
        self._information = (self._probes * moves).sum(2)  # [steps, directions]
        self.sizes = numpy.abs(moves).max(2).mean(0)  # [directions]

    def fit(self, errors: Array) -> _Fit:
        found = self._centred(errors)[..., None]  # [steps, tokens, 1]
        squares = (self._weights @ found * found).sum((1, 2))
        # A step counts for less as it errs more, so no flipped expert decides. Few tokens tell little of its noise.
        variances = squares / self._freedom
        variances = (variances + numpy.median(variances) / self._freedom).clip(1e-20)[:, None]
        scores = (self._probes @ found)[..., 0] / variances
        # A fault adds to the variance of the very steps that show it, which would make its scale seem smaller.
        information = self._information / variances * (self._freedom / (self._freedom + 2))[:, None]
        total = information.sum(0).clip(1e-20)
        scale, steps = scores.sum(0) / total, total**2 / (information**2).sum(0).clip(1e-40)
        scatter = numpy.sqrt(((scores - scale * information) ** 2).sum(0) * (1 + _CORRELATION * len(found))) / total
        # A part that has no effect shows no scale at all.
        error = numpy.where(self.sizes > _NO_EFFECT, scatter, 1e6)
        explains = numpy.where(self.sizes > _NO_EFFECT, scale**2 * total, 0) / max((squares / variances.T).sum(), 1e-20)
        return _Fit(scale, error, explains, steps)

    def _centred(self, figures: Array) -> Array:
        """A step's log-probabilities share the error of their normaliser, which says nothing."""
        figures = numpy.where(self._known, figures, 0)
        return (figures - figures.sum(-1, keepdims=True) / self._known.sum(1, keepdims=True)) * self._known
