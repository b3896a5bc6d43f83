"""Shrinking a failure to the smallest set-up that still fails in the same way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from gaudi_models.base.request import Request
from gaudi_models.base.traffic import Wave
from gaudi_models.errors import OptionError
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.evidence import NUMBERS
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.triage.factors import DEVICE, FLAGS, LAST, RANKS, Factor
from gaudi_models.triage.traffic import TrafficSearch, needs_of

# A smaller request must fail by this many times its limit, or as clearly as the last did: a search among
# many small samples would otherwise end on one that fails by chance.
_FIRMLY = 2.0
_TRIES = 4  # of one kind, among the rows of a batch
_SHORT_PROMPT = 8  # tokens; that a fault needs no more is not worth saying


@dataclass
class Shrunk:
    scenario: Scenario
    outcome: Outcome
    roomy: Scenario  # few flags, and the requests still whole: more for `locate` to go on
    roomy_outcome: Outcome
    spared: list[str] = field(default_factory=list)  # what does not matter
    untried: list[str] = field(default_factory=list)  # what the engine or the host cannot run without
    runs: int = 0

    @property
    def needs(self) -> list[str]:
        scenario = self.scenario
        names = {RANKS: f"{scenario.world_size} ranks", DEVICE: scenario.options.device}
        present = [factor for factor in (*FLAGS, *LAST) if factor.present(scenario) and factor.name not in self.untried]
        if waves := scenario.workload.traffic:
            of_a_server = [names.get(factor, factor.name) for factor in present if factor.costly]
            return of_a_server + needs_of(waves)
        if not scenario.requests:
            return [names.get(factor, factor.name) for factor in present]
        request = scenario.requests[-1]
        longest, shortest = max(map(len, request.prompts)), min(map(len, request.prompts))
        of_requests = (
            (len(self.scenario.requests) > 1, "an earlier request"),
            (request.sampling is not None, "sampling"),
            (request.search is not None, "the search"),
            (request.penalties is not None, "penalties"),
            (bool(request.stop_token_ids), "stop tokens"),
            (len(request.prompts) > 1, f"a batch of {len(request.prompts)}"),
            (request.prompt_width > shortest, "padding"),
            (longest > _SHORT_PROMPT, f"a prompt of {longest} tokens"),
            (request.max_new_tokens > 1, f"{request.max_new_tokens} new tokens"),
        )
        rest = [] if self.scenario.workload.eval_rows else [name for needed, name in of_requests if needed]
        return [names.get(factor, factor.name) for factor in present] + rest

    @property
    def sentence(self) -> str:
        parts = [f"needs {_listed(self.needs)}" if self.needs else "needs no flag"]
        if self.spared:
            one = len(self.spared) == 1 and not self.spared[0].endswith("s")
            parts.append(f"{_listed(self.spared)} {'does' if one else 'do'} not matter")
        parts += [f"{_listed(self.untried)} could not be left out"] if self.untried else []
        return "; ".join(parts)


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def shrink(
    scenario: Scenario, outcome: Outcome, judge: Callable[[Scenario], Outcome], say: Callable[[str], None]
) -> Shrunk:
    """`outcome` is the scenario's, and a regression. `say` hears of each run."""
    search = _Search(Shrunk(scenario, outcome, scenario, outcome), judge, say)
    best = search.best
    if scenario.workload.traffic:
        search.shrink_traffic()
        return best
    search.remove_together([factor for factor in FLAGS if factor.costly])
    for factor in FLAGS:
        search.remove(factor)
        if factor is RANKS and best.scenario.world_size > 2:
            search.attempt("on 2 ranks", replace(best.scenario, world_size=2))
    best.roomy, best.roomy_outcome = best.scenario, best.outcome
    if not scenario.workload.eval_rows:
        search.shrink_requests()
        for factor in FLAGS if best.scenario != best.roomy else ():  # some may have mattered to the larger requests
            if not factor.costly and factor.name not in best.untried:
                search.remove(factor, firmly=True)
    for factor in LAST:
        search.remove(factor, firmly=True)
    return best


class _Search:
    def __init__(self, best: Shrunk, judge: Callable[[Scenario], Outcome], say: Callable[[str], None]) -> None:
        self.best, self._judge, self._say = best, judge, say
        self._symptom = best.outcome.evidence.symptoms[0]
        self._last = best.outcome

    @property
    def _request(self) -> Request:
        return self.best.scenario.requests[-1]

    def attempt(self, what: str, candidate: Scenario, firmly: bool = False) -> bool:
        """Whether the candidate fails, and so is the new best."""
        self._last = outcome = self._judge(candidate)
        self.best.runs += 1
        fails = outcome.status is Status.REGRESSION and self._symptom in outcome.evidence.symptoms
        barely = self._symptom == NUMBERS and _load(outcome) < min(_FIRMLY, _load(self.best.outcome))
        kept = fails and not (firmly and barely)
        other = "passes" if outcome.status is Status.PASS else f"{outcome.status.value}: {outcome.summary}"
        self._say(f"{what}: {'still fails' if kept else 'fails, but barely' if fails else other}")
        if kept:
            self.best.scenario, self.best.outcome = candidate, outcome
        return kept

    def remove(self, factor: Factor, firmly: bool = False) -> None:
        scenario = self.best.scenario
        if not factor.present(scenario):
            return
        try:
            candidate = factor.removed(scenario)
        except OptionError:
            return  # another option that matters depends on it
        if self.attempt(f"without {factor.name}", candidate, firmly):
            self.best.spared.append(factor.name)
        elif self._last.status not in (Status.PASS, Status.REGRESSION):
            self.best.untried.append(factor.name)

    def remove_together(self, factors: Sequence[Factor]) -> None:
        """Spares the costly runs in between, if none of them matters."""
        scenario = self.best.scenario
        if len(present := [factor for factor in factors if factor.present(scenario)]) > 1:
            names = [factor.name for factor in present]
            for factor in present:
                scenario = factor.removed(scenario)
            if self.attempt(f"without {_listed(names)}", scenario):
                self.best.spared += names

    def shrink_traffic(self) -> None:
        """The requests go first, since a server that the suite starts is started anew for each other setting."""

        def attempt(what: str, waves: Sequence[Wave]) -> bool:
            return self.attempt(what, self.best.scenario.with_workload(traffic=tuple(waves)), firmly=True)

        TrafficSearch(lambda: (self.best.scenario, self.best.outcome), attempt).shrink()
        for factor in (factor for factor in FLAGS if factor.costly):
            self.remove(factor, firmly=True)

    def shrink_requests(self) -> None:
        self._fewer_requests()
        self._without("sampling", sampling=None)
        self._without("penalties", penalties=None)
        self._without("the search", search=None)
        self._fewer_rows()
        self._without("stop tokens", stop_token_ids=())
        self._fewer_steps()
        self._less_padding()
        self._shorter_prompts()
        self._fewer_steps()

    def _change(self, what: str, request: Request) -> bool:
        scenario = self.best.scenario
        return self.attempt(what, scenario.with_workload(requests=(*scenario.requests[:-1], request)), firmly=True)

    def _without(self, name: str, **changes: object) -> None:
        request = replace(self._request, **changes)  # type: ignore[arg-type]
        if request != self._request and self._change(f"without {name}", request):
            self.best.spared.append(name)

    def _fewer_requests(self) -> None:
        def keep(what: str, requests: Sequence[Request]) -> bool:
            return self.attempt(what, self.best.scenario.with_workload(requests=tuple(requests)), firmly=True)

        requests = self.best.scenario.requests
        if len(requests) == 1:
            return
        suspects = [bad.request for bad in self.best.outcome.evidence.bad_rows[:1]] or range(len(requests))
        if any(keep(f"request {index + 1} alone", [requests[index]]) for index in suspects):
            self.best.spared.append("other requests")
            return
        if (last := suspects[-1]) + 1 < len(requests):
            keep(f"up to request {last + 1}", requests[: last + 1])
        for index in reversed(range(len(self.best.scenario.requests) - 1)):
            if len(left := self.best.scenario.requests) > 2:
                keep(f"without request {index + 1}", left[:index] + left[index + 1 :])

    def _fewer_rows(self) -> None:
        def keep(what: str, rows: Sequence[int]) -> bool:
            request = self._request
            prompts = [request.prompts[row] for row in rows]
            return self._change(what, replace(request, prompts=prompts, pad_to=request.prompt_width))

        if len(self._request.prompts) == 1:
            return
        last = len(self.best.scenario.requests) - 1
        suspects = [bad.row for bad in self.best.outcome.evidence.bad_rows if bad.request == last][:_TRIES]
        for row in suspects:
            if keep(f"row {row + 1} alone", [row]):
                break
        # Drop runs of rows, halving their length whenever none can go.
        length = len(self._request.prompts) // 2
        while length and (count := len(self._request.prompts)) > 1:
            runs = [range(start, start + length) for start in range(0, count, length)][:_TRIES]
            left = filter(None, ([row for row in range(count) if row not in run] for run in runs))
            if not any(keep(f"{len(rows)} of {count} rows", rows) for rows in left):
                length //= 2
        if len(self._request.prompts) == 1:
            self.best.spared.append("the batch")

    def _fewer_steps(self) -> None:
        def with_steps(steps: int) -> bool:
            return self._change(f"max_new_tokens {steps}", replace(self._request, max_new_tokens=steps))

        budget, bad = self._request.max_new_tokens, self.best.outcome.evidence.bad_rows
        first_bad = min((each.step + 1 for each in bad), default=1)
        if first_bad < budget and not with_steps(first_bad):
            _bisect(first_bad, budget, with_steps)

    def _less_padding(self) -> None:
        request = self._request
        longest = max(map(len, request.prompts))

        def with_padding(slots: int) -> bool:
            what = f"padding of {slots}" if slots else "without padding"
            return self._change(what, replace(request, pad_to=longest + slots if slots else 0))

        if (slots := request.prompt_width - longest) and with_padding(0):
            if len(request.prompts) == 1:
                self.best.spared.append("padding")
        elif slots > 1 and not with_padding(1):
            _bisect(1, slots, with_padding)

    def _shorter_prompts(self) -> None:
        request = self._request
        longest = max(map(len, request.prompts))
        padding = request.prompt_width - longest

        def with_length(length: int) -> bool:
            prompts = [prompt[:length] for prompt in request.prompts]
            shorter = replace(request, prompts=prompts, pad_to=length + padding if padding else 0)
            return self._change(f"prompts of up to {length} tokens", shorter)

        # Each new length costs a new reference, so the likeliest answer is tried first.
        if longest > 2 and not with_length(2):
            _bisect(2, longest, with_length)


def _bisect(passes: int, fails: int, attempt: Callable[[int], bool]) -> None:
    while fails - passes > 1:
        middle = (passes + fails) // 2
        passes, fails = (passes, middle) if attempt(middle) else (middle, fails)


def _load(outcome: Outcome) -> float:
    return outcome.evidence.accuracy.load if outcome.evidence.accuracy else 0.0
