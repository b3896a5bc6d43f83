"""Judging any requests under any options, by the suite's ordinary verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from gaudi_models.request import Request, ending_of
from gaudi_models.suite.baseline import ReferenceRequest, ReferenceRow
from gaudi_models.suite.case import Case, Rig
from gaudi_models.suite.outcome import Outcome
from gaudi_models.suite.output_case import OutputCase
from gaudi_models.suite.reference.passes import greedy_tokens
from gaudi_models.suite.reference.rows import Row, Sweeps, usual_shifts
from gaudi_models.suite.session import Suite
from gaudi_models.suite.subjects import Subject
from gaudi_models.suite.trials import Trial, trials_of

_NOISE_STEPS = 32  # a new prompt's noise is measured on this many, however few are then judged


@dataclass(frozen=True)
class Scenario:
    """Requests, served in turn by one live model."""

    rig: Rig
    requests: tuple[Request, ...]
    eval_rows: int = 0  # if set, lm-eval's questions are judged, and the requests serve only to locate a fault


class Bench:
    def __init__(self, suite: Suite, subject: Subject, plant: str | None = None) -> None:
        self.suite, self._subject, self._plant = suite, subject, plant
        self._new_rows: dict[tuple[tuple[int, ...], str], ReferenceRow] = {}  # by prompt, and by what rounds
        self._workloads = ["mixed"]  # whose rows serve as references

    def scenario_of(self, case: Case, eval_rows: int = 0) -> Scenario:
        rig, self._workloads = self.suite.rig(case), list(dict.fromkeys(["mixed", case.workload]))
        trials = trials_of(self.suite.expectations.of(rig, case.workload)[0], case.workload)
        return Scenario(rig, tuple(trial.request for trial in trials), eval_rows)

    def judge(self, scenario: Scenario, shows_texts: bool = False) -> Outcome:
        def check() -> Outcome:
            if scenario.eval_rows:
                return self.suite.score(scenario.rig, scenario.eval_rows, self._plant)
            searches = not all(each.follows_the_model for each in scenario.requests)
            self.suite.require_served(scenario.rig, searches, samples=any(each.sampling for each in scenario.requests))
            return self.output_case(scenario, shows_texts).run()

        return self.suite.guarded(scenario.rig, check)

    def output_case(self, scenario: Scenario, shows_texts: bool = False) -> OutputCase:
        checkpoint, setup, call = self.suite.prepare(scenario.rig, self._plant)
        case = OutputCase(checkpoint, setup, [], call, self.suite.declaration(scenario.rig), shows_texts)
        case.trials = [Trial(request, []) for request in scenario.requests]
        if case.forces:
            case.stored, case.trials = self._with_references(scenario.requests, scenario.rig)
            case.fp8_scales = self.suite.expectations.of(scenario.rig, "mixed")[1]
        return case

    def sweeps(self, rig: Rig) -> Sweeps:
        fp8, adapter = self.suite.expectations.rounding(rig), self.suite.expectations.with_files(rig).options.adapter
        return Sweeps(self.suite.checkpoint(self._subject), "Reference", fp8=fp8, adapter=adapter)

    def _with_references(self, requests: Sequence[Request], rig: Rig) -> tuple[list[ReferenceRequest], list[Trial]]:
        """Stored rows where they serve. Noise is pooled with a whole workload's, since a few steps may be quiet."""
        workloads, fp8 = (
            [self.suite.expectations.of(rig, name)[0] for name in self._workloads],
            self.suite.expectations.rounding(rig),
        )
        kind = rig.options.precision + (fp8.key if fp8 else "") + rig.options.adapter
        prompts = {tuple(prompt) for request in requests for prompt in request.prompts}

        def rows_of(workload: list[ReferenceRequest]) -> dict[tuple[int, ...], ReferenceRow]:
            return {tuple(row.prompt_token_ids): row for stored in workload for row in stored.rows}

        home = max(workloads, key=lambda each: len(prompts & rows_of(each).keys()))
        stored = rows_of(home)

        def known(prompt: list[int], request: Request) -> ReferenceRow | None:
            rows = filter(None, (stored.get(tuple(prompt)), self._new_rows.get((tuple(prompt), kind))))
            return next(filter(None, (_as_asked(row, request) for row in rows)), None)

        missing = {tuple(prompt) for each in requests for prompt in each.prompts if not known(prompt, each)}
        self._measure(sorted(missing), max(each.max_new_tokens for each in requests), rig, kind)
        trials = [Trial(each, [row for prompt in each.prompts if (row := known(prompt, each))]) for each in requests]
        new = [row for prompt in sorted(prompts - stored.keys()) if (row := self._new_rows.get((prompt, kind)))]
        return [replace(home[0], conversations=[], rows=[*stored.values(), *new])], trials

    def _measure(self, prompts: list[tuple[int, ...]], steps: int, rig: Rig, kind: str) -> None:
        def continue_all(rows: list[Row], model: Any) -> None:
            texts = greedy_tokens(model, [row.prompt for row in rows], max(steps, _NOISE_STEPS))
            for row, text in zip(rows, texts, strict=True):
                row.tokens = text

        if rows := [Row(list(prompt)) for prompt in prompts]:
            sweeps, precision = self.sweeps(rig), rig.options.precision
            sweeps.run("generating", continue_all, [rows])
            sweeps.measure(rows, {precision: usual_shifts(precision)})
            self._new_rows |= {(tuple(row.prompt), kind): row.finish("", "length") for row in rows}


def _as_asked(row: ReferenceRow, request: Request) -> ReferenceRow | None:
    """The row as it ends under this request's budget and stop tokens, if enough of it is known."""
    tokens, reason = ending_of(row.token_ids[: request.max_new_tokens], request.stop_token_ids)
    if reason == "length" and len(tokens) < request.max_new_tokens:
        return None
    steps = len(tokens)
    return replace(
        row,
        token_ids=tokens,
        top_logprobs=row.top_logprobs[:steps],
        finish_reason=reason,
        noise={name: replace(noise, routing=noise.routing[:steps]) for name, noise in row.noise.items()},
    )
