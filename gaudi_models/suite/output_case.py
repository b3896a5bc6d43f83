"""Running one case against an outputs baseline, and wording what went wrong."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.engines.protocol import ForcedRequest, Observation
from gaudi_models.generation.text import load_tokenizer
from gaudi_models.options import Request
from gaudi_models.suite import jobs
from gaudi_models.suite.baseline import ReferenceRequest, ReferenceRow
from gaudi_models.suite.case import Case
from gaudi_models.suite.gates.counts import judge_counts
from gaudi_models.suite.gates.draws import judge_draws
from gaudi_models.suite.gates.outputs import RowVerdict, judge_row, limits_for
from gaudi_models.suite.outcome import Outcome, Status
from gaudi_models.suite.workloads import CHAT_REPEATS, CHAT_SAMPLINGS

# Runs a job on every rank, and returns each rank's result.
Call = Callable[[Callable[[Any], Any], Any], list[Any]]

_ROWS_SHOWN = 3
_PROMPT_SHOWN = 120


@dataclass(frozen=True)
class _Trial:
    request: Request
    rows: list[ReferenceRow]

    def forced(self) -> ForcedRequest:
        watched = [[list(step) for step in row.top_logprobs] for row in self.rows]
        return ForcedRequest(self.request, [row.token_ids for row in self.rows], watched)


def _trials(stored: ReferenceRequest) -> list[_Trial]:
    if not stored.conversations:
        return [_Trial(stored.request(), stored.rows)]
    trials = []
    for turn, sampling in enumerate(CHAT_SAMPLINGS):
        rows = (stored.rows[turn:] + stored.rows[:turn]) * CHAT_REPEATS
        trials.append(_Trial(replace(replace(stored, rows=rows).request(), sampling=sampling), rows))
    return trials


@dataclass
class OutputCase:
    case: Case
    checkpoint: Checkpoint
    setup: jobs.Setup
    stored: list[ReferenceRequest]
    call: Call

    def run(self) -> Outcome:
        trials = [trial for request in self.stored for trial in _trials(request)]
        served, *others = self.call(jobs.serve_forced, (self.setup, [trial.forced() for trial in trials]))
        problems, load = self._prompt_problems(), 0.0
        texts: list[str] = []
        for number, (trial, observation) in enumerate(zip(trials, served.observations, strict=True)):
            verdicts = self._judge_rows(trial, observation)
            load = max(load, *(verdict.load for verdict in verdicts))
            bad = {
                row: f"request {number + 1}, row {row + 1}, first bad step {found.step + 1}: {found.reason}"
                for row, verdict in enumerate(verdicts)
                if (found := verdict.finding)
            }
            besides = self._other_problems(trial, observation, [rank.observations[number] for rank in others])
            problems += [*bad.values(), *(f"request {number + 1}: {problem}" for problem in besides)]
            if bad and not texts:
                texts = self._texts(trial, bad)
        where = "; ".join([f"on {served.device}", *served.notes])
        if not problems:
            return Outcome(Status.PASS, f"{load:.0%} of the limit {where}")
        listed = problems[:10] + ([f"and {len(problems) - 10} more"] if len(problems) > 10 else [])
        return Outcome(Status.REGRESSION, problems[0], "\n".join([*texts, f"All findings, {where}:", *listed]))

    def _judge_rows(self, trial: _Trial, observation: Observation) -> list[RowVerdict]:
        workload, precision = [row for request in self.stored for row in request.rows], self.setup.options.precision
        greedy = trial.request.sampling is None
        return [
            judge_row(reference, observed, limits_for(reference, workload, precision), precision, greedy)
            for reference, observed in zip(trial.rows, observation.rows, strict=True)
        ]

    def _other_problems(self, trial: _Trial, observation: Observation, others: list[Observation]) -> list[str]:
        request, layers = trial.request, self.checkpoint.config.num_layers
        problems = [
            problem
            for each in (observation, *others)
            for problem in judge_counts(request, each, self.setup.options, self.case.world_size, layers)
        ]
        if request.sampling and (wrong := judge_draws(trial.rows, observation.rows, request.sampling)):
            problems.append(wrong)
        for rank, other in enumerate(others, 1):
            if [row.chosen for row in other.rows] != [row.chosen for row in observation.rows]:
                problems.append(f"rank {rank} chose other tokens than rank 0")
        return list(dict.fromkeys(problems))

    def _prompt_problems(self) -> list[str]:
        problems = []
        for request in (request for request in self.stored if request.conversations):
            rendered = self.call(jobs.render_prompts, (self.setup.folder, request.conversations))[0]
            problems += [
                f"conversation {number}: the prompt ids differ from transformers': "
                f"{self._text(ids)} against {self._text(row.prompt_token_ids)}"
                for number, (ids, row) in enumerate(zip(rendered, request.rows, strict=True), 1)
                if ids != row.prompt_token_ids
            ]
        return problems

    def _texts(self, trial: _Trial, bad: dict[int, str]) -> list[str]:
        """The failing request again with nothing forced, to show what a user would have read."""
        free = self.call(jobs.serve_freely, (self.setup, trial.request))[0]
        lines = []
        for row, problem in list(bad.items())[:_ROWS_SHOWN]:
            lines += [
                problem,
                f"  prompt ends: {self._text(trial.rows[row].prompt_token_ids, _PROMPT_SHOWN)}",
                f"  reference:   {self._text(trial.rows[row].token_ids)}",
                f"  engine:      {self._text(free[row])}",
            ]
        return lines

    def _text(self, token_ids: list[int], last_characters: int = 0) -> str:
        return repr(self._tokenizer.decode(token_ids)[-last_characters:])  # repr: no raw control characters

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.checkpoint)
