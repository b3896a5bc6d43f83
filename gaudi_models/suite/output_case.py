"""Running one case against an outputs baseline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.engines.protocol import NATIVE, ForcedRequest, GeneratedRow, Observation
from gaudi_models.engines.recording import RecordedRow, recorded_rows
from gaudi_models.engines.registry import Declaration
from gaudi_models.errors import GaudiModelsError
from gaudi_models.generation.text import load_tokenizer, stop_token_ids
from gaudi_models.options import Request
from gaudi_models.suite import jobs
from gaudi_models.suite.baseline import ReferenceRequest, ReferenceRow
from gaudi_models.suite.findings import ROWS_SHOWN, Findings
from gaudi_models.suite.gates.counts import judge_counts
from gaudi_models.suite.gates.draws import judge_draws
from gaudi_models.suite.gates.outputs import judge_row, limits_for
from gaudi_models.suite.outcome import Outcome
from gaudi_models.suite.workloads import CHAT_REPEATS, CHAT_SAMPLINGS

# Runs a job on every rank, and returns each rank's result.
Call = Callable[[Callable[[Any], Any], Any], list[Any]]


@dataclass(frozen=True)
class Trial:
    request: Request
    rows: list[ReferenceRow]

    def forced(self) -> ForcedRequest:
        watched = [[list(step) for step in row.top_logprobs] for row in self.rows]
        return ForcedRequest(self.request, [row.token_ids for row in self.rows], watched)


def _trials(stored: ReferenceRequest) -> list[Trial]:
    if not stored.conversations:
        return [Trial(stored.request(), stored.rows)]
    trials = []
    for turn, sampling in enumerate(CHAT_SAMPLINGS):
        rows = (stored.rows[turn:] + stored.rows[:turn]) * CHAT_REPEATS
        trials.append(Trial(replace(replace(stored, rows=rows).request(), sampling=sampling), rows))
    return trials


@dataclass
class OutputCase:
    checkpoint: Checkpoint
    setup: jobs.Setup
    stored: list[ReferenceRequest]
    call: Call
    engine: Declaration = Declaration()  # noqa: RUF009

    @cached_property
    def trials(self) -> list[Trial]:
        return [trial for request in self.stored for trial in _trials(request)]

    def run(self) -> Outcome:
        sampled = any(trial.request.sampling for trial in self.trials)
        if self.engine.forces_sampled if sampled else self.engine.forces_greedy:
            return self.judge_forced(self.serve_forced())
        return self._run_free()

    def serve_forced(self) -> list[jobs.Served]:
        """One answer from each rank."""
        return self.call(jobs.serve_forced, (self.setup, [trial.forced() for trial in self.trials]))

    def judge_forced(self, ranks: Sequence[jobs.Served]) -> Outcome:
        findings, precision = Findings(self.checkpoint), self.setup.options.precision
        workload = [row for request in self.stored for row in request.rows]
        if self.setup.engine.name == NATIVE:  # the others are given token ids
            self._check_prompts(findings)
        for number, trial in enumerate(self.trials, 1):
            observations, bad = [rank.observations[number - 1] for rank in ranks], {}
            for row, (reference, observed) in enumerate(zip(trial.rows, observations[0].rows, strict=True)):
                limits = limits_for(reference, workload, precision)
                verdict = judge_row(reference, observed, limits, precision, greedy=trial.request.sampling is None)
                if problem := findings.add_row(f"request {number}, row {row + 1}", verdict):
                    bad[row] = problem
            findings.problems += [f"request {number}: {each}" for each in self._other_problems(trial, observations)]
            if bad and not findings.shows_texts:
                self._show_texts(trial, bad, findings)
        return findings.outcome(ranks[0].device, ranks[0].notes)

    def _run_free(self) -> Outcome:
        from gaudi_models.suite.replay import judge_replayed

        requests = [trial.request for trial in self.trials]
        if not self.engine.reports_raw_logprobs:
            requests = [each for each in requests if not (each.sampling and each.sampling.reshapes)]
        if not self.engine.takes_stop_tokens:
            eos = stop_token_ids(load_tokenizer(self.checkpoint), self.checkpoint)
            requests = [replace(each, stop_token_ids=eos) for each in requests]
        ranks: list[jobs.Generated] = self.call(jobs.serve_unforced, (self.setup, requests))
        findings = Findings(self.checkpoint)
        rows: dict[str, RecordedRow] = {}
        for number, request in enumerate(requests, 1):
            answers = [rank.answers[number - 1] for rank in ranks]
            rows |= self._as_recorded(f"request {number}", request, answers[0], ranks[0].device)
            parted = _parted_ranks([[row.token_ids for row in answer] for answer in answers])
            findings.problems += [f"request {number}: {each}" for each in parted]
        if not rows:
            raise GaudiModelsError(f"{self.setup.engine.name} reported no step that could be read")
        judge_replayed(self.checkpoint, rows, findings)
        return findings.outcome(ranks[0].device, ranks[0].notes)

    def _as_recorded(
        self, label: str, request: Request, answer: list[GeneratedRow], device: str
    ) -> dict[str, RecordedRow]:
        name, rows = self.setup.engine.name, {}
        if len(answer) != len(request.prompts):
            raise GaudiModelsError(f"{name} answered {len(request.prompts)} prompts with {len(answer)} rows")
        for number, row in enumerate(recorded_rows(request, answer, self.setup.options, device), 1):
            if row.token_ids or row.finish_reason != "unknown":
                if flaw := row.flaw(self.checkpoint.config.vocab_size):
                    raise GaudiModelsError(f"{name}, {label}, row {number}: {flaw}")
                rows[f"{label}, row {number}"] = row
        return rows

    def _other_problems(self, trial: Trial, ranks: list[Observation]) -> list[str]:
        request, setup, config = trial.request, self.setup, self.checkpoint.config
        widest = max(each.request.prompt_width for each in self.trials)
        problems = [
            problem
            for each in ranks
            for problem in judge_counts(request, each, setup.options, setup.world_size, config.num_layers, widest)
        ]
        if request.sampling and (wrong := judge_draws(trial.rows, ranks[0].rows, request.sampling, config.vocab_size)):
            problems.append(wrong)
        problems += _parted_ranks([[row.chosen for row in each.rows] for each in ranks])
        return list(dict.fromkeys(problems))

    def _check_prompts(self, findings: Findings) -> None:
        for request in (request for request in self.stored if request.conversations):
            rendered = self.call(jobs.render_prompts, (self.setup.folder, request.conversations))[0]
            findings.problems += [
                f"conversation {number}: the prompt ids differ from transformers': "
                f"{findings.text(ids)} against {findings.text(row.prompt_token_ids)}"
                for number, (ids, row) in enumerate(zip(rendered, request.rows, strict=True), 1)
                if ids != row.prompt_token_ids
            ]

    def _show_texts(self, trial: Trial, bad: dict[int, str], findings: Findings) -> None:
        """The failing request again with nothing forced, to show what a user would have read."""
        free = self.call(jobs.serve_freely, (self.setup, trial.request))[0]
        for row, problem in list(bad.items())[:ROWS_SHOWN]:
            findings.show(problem, trial.rows[row].prompt_token_ids, trial.rows[row].token_ids, free[row])


def _parted_ranks(choices: Sequence[object]) -> list[str]:
    return [f"rank {rank} chose other tokens than rank 0" for rank, each in enumerate(choices) if each != choices[0]]
