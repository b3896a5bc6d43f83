"""From a workload's stored requests to those that an engine is asked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gaudi_models.base.request import Penalties, Request
from gaudi_models.engines.protocol import ForcedRequest
from gaudi_models.suite.cases.workloads import CHAT_REPEATS, CHAT_SAMPLINGS, SEARCHES, SearchPlan
from gaudi_models.suite.store.formats import ReferenceRequest, ReferenceRow

_REPETITION_PENALTY, _MIN_NEW_TOKENS = 1.3, 9


@dataclass(frozen=True)
class ExpectedRequest:
    request: Request
    rows: list[ReferenceRow]  # empty if the request runs free

    def forced(self) -> ForcedRequest:
        watched = [[list(step) for step in row.top_logprobs] for row in self.rows]
        return ForcedRequest(self.request, [row.token_ids for row in self.rows], watched)


def expected_requests(stored: Sequence[ReferenceRequest], workload: str = "") -> list[ExpectedRequest]:
    if workload in SEARCHES:
        return [ExpectedRequest(_searching(stored[plan.request], plan), []) for plan in SEARCHES[workload]]
    return [asked for each in stored for asked in _forced_requests(each)]


def _forced_requests(stored: ReferenceRequest) -> list[ExpectedRequest]:
    if not stored.conversations:
        return [ExpectedRequest(stored.request(), stored.rows)]
    requests = []
    for turn, sampling in enumerate(CHAT_SAMPLINGS):
        rows = (stored.rows[turn:] + stored.rows[:turn]) * CHAT_REPEATS
        requests.append(ExpectedRequest(replace(replace(stored, rows=rows).request(), sampling=sampling), rows))
    return requests


def _searching(stored: ReferenceRequest, plan: SearchPlan) -> Request:
    """The bad words open the rows' greedy texts, so that they would be written."""
    words = tuple(tuple(row.token_ids[:length]) for length, row in enumerate(stored.rows, 1))
    penalties = Penalties(_REPETITION_PENALTY, words, _MIN_NEW_TOKENS) if plan.penalized else None
    way = {"search": plan.search, "sampling": plan.sampling, "penalties": penalties}
    return replace(stored.request(), max_new_tokens=plan.max_new_tokens, **way)  # type: ignore[arg-type]
