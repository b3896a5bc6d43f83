"""Shrinking a server's failure to the fewest requests, in their order, and telling prefill from decode."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gaudi_models.base.traffic import Call, Wave, calls_in
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.evidence import NUMBERS
from gaudi_models.suite.results import Outcome, Status

Place = tuple[int, int]  # the wave and the call
Attempt = Callable[[str, Sequence[Wave]], bool]  # It says whether this traffic fails, and so is the new best.

_MOST_TRIES = 48  # in dropping requests
_PREFILLED_STEPS = 8
_AS_WRONG = 0.3  # Prefill is at fault if it errs by this share of what decoding did.
_SHORT_PROMPT = 8
# What a call may do without, by the words for it.
_FIELDS = {
    "streaming": ("streams", "cancelled_at"),
    "a late arrival": ("after",),
    "a seed": ("is_seeded",),
    "sampling": ("sampling", "is_seeded", "answers"),
    "a penalty": ("penalty",),
    "stop strings": ("stop_strings",),
    "stop tokens": ("stop_token_ids",),
    "the chat route": ("messages",),
    "a prompt as text": ("text",),
    "an adapter": ("adapter",),
    "structured output": ("pattern",),
}
_PLAIN = Call([], 0)


class TrafficSearch:
    def __init__(self, best: Callable[[], tuple[Scenario, Outcome]], attempt: Attempt) -> None:
        self._best, self._attempt = best, attempt

    def shrink(self) -> None:
        self._fewer_calls()
        if any(len(wave.calls) > 1 and wave.at_once != 1 for wave in self._waves):
            self._attempt("one request at a time", [replace(wave, at_once=1) for wave in self._waves])
        for words, names in _FIELDS.items():
            if _uses(self._waves, names[0]):
                plain = {name: getattr(_PLAIN, name) for name in names}
                self._attempt(f"without {words}", [wave.with_each(**plain) for wave in self._waves])
        steps = max((bad.step + 1 for bad in self._best()[1].evidence.bad_rows[:1]), default=1)
        if any(call.max_new_tokens > steps for call in calls_in(self._waves)):
            shorter = [
                replace(wave, calls=[replace(c, max_new_tokens=min(steps, c.max_new_tokens)) for c in wave.calls])
                for wave in self._waves
            ]
            self._attempt(f"max_new_tokens {steps}", shorter)

    @property
    def _waves(self) -> Sequence[Wave]:
        return self._best()[0].workload.traffic

    @property
    def _places(self) -> list[Place]:
        return [(index, number) for index, wave in enumerate(self._waves) for number in range(len(wave.calls))]

    def _keep(self, what: str, places: Sequence[Place]) -> bool:
        waves = (
            replace(wave, calls=[call for number, call in enumerate(wave.calls) if (index, number) in places])
            for index, wave in enumerate(self._waves)
        )
        is_fewer = 0 < len(places) < len(self._places)
        return is_fewer and self._attempt(what, [wave for wave in waves if wave.calls])

    def _fewer_calls(self) -> None:
        for wave, call in [(bad.request, bad.row) for bad in self._best()[1].evidence.bad_rows[:1]]:
            _ = (
                self._keep(f"wave {wave + 1}, request {call + 1} alone", [(wave, call)])
                or self._keep(f"wave {wave + 1} alone", [each for each in self._places if each[0] == wave])
                or self._keep(f"up to wave {wave + 1}", [each for each in self._places if each[0] <= wave])
            )
        # Runs of requests are dropped, from the last one back, and halved once none of them can go.
        length, tries = len(self._places) // 2, 0
        while length:
            end = len(self._places)
            while end > 0 and (tries := tries + 1) <= _MOST_TRIES:
                left = self._places[: max(0, end - length)] + self._places[end:]
                self._keep(f"{len(left)} of {len(self._places)} requests", left)
                end -= length
            length //= 2


def _uses(waves: Sequence[Wave], name: str) -> bool:
    return any(getattr(call, name) != getattr(_PLAIN, name) for call in calls_in(waves))


def needs_of(waves: Sequence[Wave]) -> list[str]:
    calls = calls_in(waves)
    together = max(min(wave.at_once or len(wave.calls), len(wave.calls)) for wave in waves)
    longest, steps = max(len(call.prompt) for call in calls), max(call.max_new_tokens for call in calls)
    sizes = (
        (len(calls) > together, f"{len(calls)} requests in their order"),
        (together > 1, f"{together} requests at once"),
        (longest > _SHORT_PROMPT, f"a prompt of up to {longest} tokens"),
        (steps > 1, f"up to {steps} new tokens"),
    )
    used = [words for words, names in _FIELDS.items() if _uses(waves, names[0])]
    return [words for needed, words in sizes if needed] + used


def phase_at_fault(scenario: Scenario, outcome: Outcome, judge: Callable[[Scenario], Outcome]) -> str:
    """A wrong step is asked for again as the first of a longer prompt, so that prefill alone computes it."""
    evidence = outcome.evidence
    if NUMBERS not in evidence.symptoms or not (evidence.bad_rows and evidence.accuracy):
        return f"neither prefill nor decode is compared, since the fault shows as {evidence.symptoms[0]}"
    bad = evidence.bad_rows[0]
    if any(each.step == 0 for each in evidence.bad_rows):
        return "prefill, since the first token is wrong"
    waves = list(scenario.workload.traffic)
    call = waves[bad.request].calls[bad.row]
    ends = range(bad.step, min(bad.step + _PREFILLED_STEPS, len(bad.token_ids)))
    # The others only keep the server in its state.
    waves = [wave.with_each(is_load=True) for wave in waves[: bad.request + 1]]
    prefills = [Call(call.prompt + bad.token_ids[:end], 1, adapter=call.adapter) for end in ends]
    others = waves[-1].calls
    waves[-1] = replace(waves[-1], calls=[*others[: bad.row], *prefills, *others[bad.row + 1 :]])
    again = judge(scenario.with_workload(traffic=tuple(waves)))
    if not (accuracy := again.evidence.accuracy):
        return f"prefill could not be told from decode: {again.summary}"
    if again.status is Status.REGRESSION or accuracy.mean > _AS_WRONG * evidence.accuracy.mean:
        return f"prefill, since step {bad.step + 1} is wrong too when its text is sent as a prompt"
    return f"decode, since step {bad.step + 1} is right when its text is sent as a prompt"
