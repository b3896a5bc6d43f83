"""From a workload's stored requests to those that an engine is asked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gaudi_models.engines.protocol import ForcedRequest
from gaudi_models.request import Penalties, Request
from gaudi_models.suite.baseline import ReferenceRequest, ReferenceRow
from gaudi_models.suite.workloads import CHAT_REPEATS, CHAT_SAMPLINGS, SEARCHES, SearchPlan

_REPETITION_PENALTY, _MIN_NEW_TOKENS = 1.3, 9


@dataclass(frozen=True)
class Trial:
    request: Request
    rows: list[ReferenceRow]  # empty if the request runs free

    def forced(self) -> ForcedRequest:
        watched = [[list(step) for step in row.top_logprobs] for row in self.rows]
        return ForcedRequest(self.request, [row.token_ids for row in self.rows], watched)


def trials_of(stored: Sequence[ReferenceRequest], workload: str = "") -> list[Trial]:
    if workload in SEARCHES:
        return [Trial(_searching(stored[plan.request], plan), []) for plan in SEARCHES[workload]]
    return [trial for each in stored for trial in _forced_trials(each)]


def _forced_trials(stored: ReferenceRequest) -> list[Trial]:
    if not stored.conversations:
        return [Trial(stored.request(), stored.rows)]
    trials = []
    for turn, sampling in enumerate(CHAT_SAMPLINGS):
        rows = (stored.rows[turn:] + stored.rows[:turn]) * CHAT_REPEATS
        trials.append(Trial(replace(replace(stored, rows=rows).request(), sampling=sampling), rows))
    return trials


def _searching(stored: ReferenceRequest, plan: SearchPlan) -> Request:
    """The bad words open the rows' greedy texts, so that they would be written."""
    words = tuple(tuple(row.token_ids[:length]) for length, row in enumerate(stored.rows, 1))
    penalties = Penalties(_REPETITION_PENALTY, words, _MIN_NEW_TOKENS) if plan.penalized else None
    way = {"search": plan.search, "sampling": plan.sampling, "penalties": penalties}
    return replace(stored.request(), max_new_tokens=plan.max_new_tokens, **way)  # type: ignore[arg-type]
