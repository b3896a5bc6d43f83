"""From a workload's stored requests to those that an engine is asked."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy

from gaudi_models.base.request import Request
from gaudi_models.engines.protocol import ForcedRequest
from gaudi_models.engines.registry import Capabilities
from gaudi_models.suite.cases.generated import generated_requests
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.cases.workloads import (
    CHAT_REPEATS,
    CHAT_SAMPLINGS,
    FILTERS_ALONE,
    GENERATED,
    SEARCHES,
    WARM_SAMPLING,
)
from gaudi_models.suite.gates.outputs.binding import searching
from gaudi_models.suite.gates.outputs.draws import information_of, needed_information
from gaudi_models.suite.reference.exact import row_for
from gaudi_models.suite.reference.lookup import References
from gaudi_models.suite.store.formats import ReferenceRequest, ReferenceRow

_TEMPERATURE_OFF, _TEMPERATURE_POWER = 0.15, 0.99
_FEW_REPEATS, _MOST_REPEATS = 2, 48  # of each chat
_TAIL_GAP, _LONGEST_TAIL = 2.0, 10_000


@dataclass(frozen=True)
class ExpectedRequest:
    request: Request
    rows: list[ReferenceRow]  # empty if the request runs free

    def forced(self) -> ForcedRequest:
        watched = [[list(step) for step in row.top_logprobs] for row in self.rows]
        return ForcedRequest(self.request, [row.token_ids for row in self.rows], watched)


def expected_for(scenario: Scenario, references: References, engine: Capabilities) -> list[ExpectedRequest]:
    """Returns the requests of a built-in workload, as this engine is asked them."""
    stored, name = references.requests(scenario)[0], scenario.workload.name
    if name in GENERATED:
        [scored] = stored
        texts = [row.prompt_token_ids + row.token_ids for row in scored.rows]
        requests = generated_requests(scenario, references.checkpoint(scenario.spec), texts, scored.pad_token_id)
        if engine.shows_draws and scenario.spec.is_odd:  # So the sampler too meets a wide batch and a large vocabulary.
            requests.append(replace(max(requests, key=lambda each: len(each.prompts)), sampling=CHAT_SAMPLINGS[0]))
        found = ((each, [row_for(prompt, each, scored.rows) for prompt in each.prompts]) for each in requests)
        return [ExpectedRequest(request, list(filter(None, rows))) for request, rows in found]
    if name == "chat" and not engine.forces_sampled:
        [chats], tops = stored, (top for each in stored for row in each.rows for top in row.top_logprobs)
        return [ExpectedRequest(each, []) for each in enough_draws(chats.request(), tops, engine.takes_min_p)]
    return expected_requests(stored, name)


def expected_requests(stored: Sequence[ReferenceRequest], workload: str = "") -> list[ExpectedRequest]:
    if workload in SEARCHES:
        return [ExpectedRequest(searching(stored[plan.request], plan), []) for plan in SEARCHES[workload]]
    return [asked for each in stored for asked in _forced_requests(each)]


def _forced_requests(stored: ReferenceRequest) -> list[ExpectedRequest]:
    if not stored.conversations:
        return [ExpectedRequest(stored.request(), stored.rows)]
    requests = []
    for turn, sampling in enumerate(CHAT_SAMPLINGS):
        rows = (stored.rows[turn:] + stored.rows[:turn]) * CHAT_REPEATS
        requests.append(ExpectedRequest(replace(replace(stored, rows=rows).request(), sampling=sampling), rows))
    return requests


def enough_draws(chats: Request, tops: Iterable[dict[int, float]], takes_min_p: bool) -> list[Request]:
    """A filter that is ignored soon shows. The temperature takes as many draws as the greedy steps' `tops` call for."""
    information = sum(_information(top) for top in tops if top and numpy.isfinite(list(top.values())).all())
    needed = needed_information(_TEMPERATURE_OFF, _TEMPERATURE_POWER) / max(information, 1)
    repeats = dict.fromkeys([*CHAT_SAMPLINGS, *FILTERS_ALONE], _FEW_REPEATS)
    repeats[WARM_SAMPLING] = min(max(math.ceil(needed), CHAT_REPEATS), _MOST_REPEATS)
    return [
        replace(
            chats,
            prompts=chats.prompts * min(CHAT_REPEATS, count - done),
            sampling=replace(sampling, seed=sampling.seed + 10 * done),
        )
        for sampling, count in repeats.items()
        for done in range(0, count, CHAT_REPEATS)
        if takes_min_p or not sampling.min_p
    ]


def _information(top: dict[int, float]) -> float:
    """The mass beyond the listed tokens is taken to lie on tokens somewhat less likely than the last of them."""
    listed = numpy.array(list(top.values())).clip(-50)
    unlisted = listed[-1] - _TAIL_GAP
    count = min(max(1 - numpy.exp(listed).sum(), 0) / numpy.exp(unlisted), _LONGEST_TAIL)
    return information_of(numpy.append(listed, numpy.full(int(count), unlisted)) / WARM_SAMPLING.temperature)
