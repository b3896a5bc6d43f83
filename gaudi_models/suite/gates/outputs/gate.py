"""Runs a scenario's requests on the engine, and collects what is wrong with its rows."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gaudi_models.base.progress import progress
from gaudi_models.base.request import Request
from gaudi_models.engines.protocol import GeneratedRow, Observation
from gaudi_models.engines.recording import RecordedRow, recorded_rows
from gaudi_models.engines.registry import Capabilities
from gaudi_models.engines.workers import jobs
from gaudi_models.engines.workers.crew import Call, Workers
from gaudi_models.engines.workers.pool import RankCrash
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.adapters import virtual_tokens
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.text import load_tokenizer, positions_of, stop_token_ids
from gaudi_models.suite.cases.edges import sent_by
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.cases.workloads import GENERATED, MEASURE, PROMPTS
from gaudi_models.suite.evidence import CHOICE, COUNTS, DRAWS, FP8, PROMPT
from gaudi_models.suite.gates.counts import UNCOUNTED, judge_counts
from gaudi_models.suite.gates.outputs.draws import beyond_top_k, forced_draws, judge_draws
from gaudi_models.suite.gates.outputs.expected import ExpectedRequest, expected_for, expected_requests
from gaudi_models.suite.gates.outputs.findings import ROWS_SHOWN, Findings
from gaudi_models.suite.gates.outputs.fp8 import judge_fp8, judge_measurements
from gaudi_models.suite.gates.outputs.prompts import places_of, portions, prompt_requests, render_steadily
from gaudi_models.suite.gates.outputs.rows import Finding
from gaudi_models.suite.gates.outputs.sampler import compare_draws, trials
from gaudi_models.suite.gates.outputs.texts import unread_steps, wrong_text
from gaudi_models.suite.gates.ranks import capabilities_for, ranks_for
from gaudi_models.suite.reference.limits import Noises
from gaudi_models.suite.reference.lookup import References
from gaudi_models.suite.reference.outputs import chat_prompts, rendered
from gaudi_models.suite.reference.rows import ReferenceModel
from gaudi_models.suite.reference.stored import record_command
from gaudi_models.suite.results import NotRun, Outcome
from gaudi_models.suite.store.formats import ReferenceRequest

_NO_DIRECTIONS = (
    "the baseline has no directions, so small faults were not sought; `gaudi-models baselines record` adds them"
)


def outputs_gate(scenario: Scenario, references: References, workers: Workers, shows_texts: bool = True) -> Outcome:
    def run(part: Scenario, findings: Findings | None) -> Outcome:
        if workers.abilities().takes_traffic:
            from gaudi_models.suite.gates.serving.gate import judge_case, record_case

            recorded, reports = record_case(part, references, workers), Path(workers.reports) if shows_texts else None
            return judge_case(recorded, findings or Findings(references.checkpoint(part.spec), shows_texts), reports)
        case = output_case(part, references, workers, shows_texts)
        case.so_far = findings
        return case.run()

    file = None if scenario.requests or scenario.workload.traffic else scenario.workload.prompts
    requests = prompt_requests(file, references.checkpoint(scenario.spec)) if file else scenario.requests
    if scenario.workload.traffic or not requests:
        return run(scenario, None)
    findings = Findings(references.checkpoint(scenario.spec), shows_texts, places_of(file, requests) if file else ())
    parts, done = list(portions(requests)), 0
    for part in progress(parts, "Portions of the prompts", quiet=len(parts) == 1):
        try:
            outcome = run(scenario.with_workload(requests=part), findings)
        except GaudiModelsError as error:
            if done and not findings.is_clean:  # A regression outranks the trouble that came after it.
                for index, request in enumerate(requests[done:]):
                    for row in range(len(request.answered_prompts)):
                        findings.leave_out(findings.label(index, row), request.max_new_tokens, str(error))
                return findings.outcome(outcome.evidence.device)
            if file and not isinstance(error, NotRun | RankCrash):
                error.args = (f"{error}; {findings.label(0, 0)} and those after it were not judged",)
            raise
        done += len(part)
    return outcome


def output_case(scenario: Scenario, references: References, workers: Workers, shows_texts: bool = True) -> "OutputCase":
    workload = scenario.workload
    if not workload.requests:
        references.require(scenario)
    engine = capabilities_for(scenario, references, workers)
    if engine.cannot or (workload.samples and not engine.can_sample):
        raise NotRun(f"{workers.engine.name}: {engine.cannot or 'it does not sample'}")
    checkpoint, (setup, call) = references.checkpoint(scenario.spec), ranks_for(scenario, references, workers)
    case = OutputCase(checkpoint, setup, [], call, engine, shows_texts, workload=workload.name)
    if workload.requests:
        case.expected = [ExpectedRequest(request, []) for request in workload.requests]
        if case.forces:
            pooled, rows = references.exact_rows(scenario)
            case.stored, case.expected = [pooled], list(map(ExpectedRequest, workload.requests, rows))
            case.fp8_scales = references.requests(scenario)[1] if scenario.options.quantizes else {}
        return case
    case.stored, case.fp8_scales = references.requests(scenario)
    if case.stored:
        case.expected = expected_for(scenario, references, engine)
        return case
    if workload.name == "chat":
        chat_prompts(load_tokenizer(checkpoint), positions_of(checkpoint))  # It raises if there can be none.
    raise GaudiModelsError(f"the baseline has no {workload.name} workload; run: {record_command(scenario.spec)}")


def spelt_out(scenario: Scenario, references: References, workers: Workers) -> Scenario:
    """Returns the scenario with its workload as exact requests, or for a server as exact traffic."""
    if not scenario.requests and (file := scenario.workload.prompts):
        scenario = scenario.with_workload(requests=prompt_requests(file, references.checkpoint(scenario.spec)))
    is_served = workers.abilities().takes_traffic
    if is_served and not scenario.workload.eval_rows:
        from gaudi_models.suite.gates.serving.gate import traffic_of

        return scenario.with_workload(traffic=tuple(traffic_of(scenario, references, workers)[0]))
    if scenario.requests or is_served:
        return scenario
    expected = expected_for(scenario, references, workers.abilities())
    return scenario.with_workload(requests=tuple(each.request for each in expected))


@dataclass
class OutputCase:
    checkpoint: Checkpoint
    setup: jobs.Setup
    stored: list[ReferenceRequest]
    call: Call
    engine: Capabilities = Capabilities()  # noqa: RUF009
    shows_texts: bool = True
    fp8_scales: dict[str, float] = field(default_factory=dict)  # the reference's
    workload: str = ""
    so_far: Findings | None = None  # of the earlier portions of a long workload

    @cached_property
    def expected(self) -> list[ExpectedRequest]:
        return expected_requests(self.stored, self.workload)

    @property
    def forces(self) -> bool:
        if not all(asked.request.follows_the_model for asked in self.expected):
            return False
        sampled = any(asked.request.sampling for asked in self.expected)
        return self.engine.forces_sampled if sampled else self.engine.forces_greedy

    def run(self) -> Outcome:
        if self.forces:
            return self.judge_forced(self.serve_forced())
        return self.judge_free(self.call(jobs.serve_unforced, self.setup, self.free_requests))

    def serve_forced(self) -> list[jobs.Served]:
        """One answer from each rank."""
        return self.call(jobs.serve_forced, self.setup, [asked.forced() for asked in self.expected])

    def judge_forced(self, ranks: Sequence[jobs.Served]) -> Outcome:
        findings, precision = self.so_far or Findings(self.checkpoint, self.shows_texts), self.setup.options.precision
        workload = [row for request in self.stored for row in request.rows]
        noises = Noises(workload, precision)
        if precision != "float32" and not (self.setup.options.quantizes or workload[0].noise[precision].rerun):
            findings.note_untested(_NO_DIRECTIONS)
        if self.engine.renders_prompts:
            self._check_prompts(findings)
        if (config := self.setup.options.quantizes) and (uses := [rank.fp8 for rank in ranks if rank.fp8]):
            findings.add(FP8, judge_fp8(self.fp8_scales, uses, config))
        if self.workload == MEASURE:
            found = self.call(jobs.measure_for_fp8, self.setup, self.expected[0].forced())[0]
            findings.add(FP8, judge_measurements(self.checkpoint, self.expected[0].rows, found))
        for index, asked in enumerate(self.expected):
            observations, bad = [rank.observations[index] for rank in ranks], []
            for row, (reference, observed) in enumerate(zip(asked.rows, observations[0].rows, strict=True)):
                is_greedy = asked.request.sampling is None
                verdict = findings.judge(findings.label(index, row), reference, observed, noises, is_greedy)
                if verdict.finding:
                    bad.append(row)
                unseen = len(reference.token_ids) - len(verdict.errors)
                findings.leave_out(
                    findings.label(index, row), unseen, "the engine reported no figures for a row's last steps"
                )
            self._check_counts(findings, index, asked.request, observations)
            for symptom, problems in self._other_problems(asked, observations):
                findings.add_to_request(index, symptom, problems)
            if bad and findings.wants_texts:
                self._show_texts(index, bad, observations[0], findings)
        answers = [[row.token_ids for row in asked.rows] for asked in self.expected]
        return self._outcome(findings, [asked.request for asked in self.expected], answers, ranks[0])

    @cached_property
    def free_requests(self) -> list[Request]:
        """What an engine that cannot be given tokens is asked."""
        requests = [asked.request for asked in self.expected]
        if not self.engine.reports_raw_logprobs:
            requests = [part for each in requests for part in _in_any_order(each)]
        if not self.engine.takes_stop_tokens:
            eos = stop_token_ids(load_tokenizer(self.checkpoint), self.checkpoint)
            requests = [replace(each, stop_token_ids=eos) for each in requests]
        return requests

    def judge_free(self, ranks: Sequence[jobs.Generated]) -> Outcome:
        from gaudi_models.suite.gates.outputs.replay import Effort, judge_replayed

        findings = self.so_far or Findings(self.checkpoint, self.shows_texts)
        rows: dict[str, RecordedRow] = {}
        others: dict[str, list[Finding | None]] = {}
        for index, request in enumerate(self.free_requests):
            answers = [rank.answers[index] for rank in ranks]
            rows |= self._as_recorded(findings, index, request, answers[0], ranks[0].device)
            for number, (prompt, row) in enumerate(zip(request.answered_prompts, answers[0], strict=True)):
                label = findings.label(index, number)
                others[label] = [_wrong_prompt(prompt, row), wrong_text(findings.tokenizer, prompt, row)]
                unread = unread_steps(row, request.max_new_tokens, request.stop_token_ids)
                findings.leave_out(label, unread, "the engine's answer lacks some of a row's tokens")
            parted = _parted_ranks([[row.token_ids for row in answer] for answer in answers])
            findings.add_to_request(index, CHOICE, parted)
        reference_model = ReferenceModel(self.checkpoint, "Reference", adapter=self.setup.options.adapter)
        effort = Effort.BY_LAYER if self.workload in ("", "mixed", PROMPTS) else Effort.BY_BAND
        judge_replayed(self.checkpoint, rows, findings, reference_model, others, effort)
        self._check_searches(ranks[0].answers, findings, reference_model)
        for index, counted in enumerate(zip(*(rank.counted for rank in ranks), strict=True)):
            self._check_counts(findings, index, self.free_requests[index], counted)
        tokens = [[row.token_ids for row in answer] for answer in ranks[0].answers]
        return self._outcome(findings, self.free_requests, tokens, ranks[0])

    def _check_searches(
        self, answers: list[list[GeneratedRow]], findings: Findings, reference_model: ReferenceModel
    ) -> None:
        from gaudi_models.suite.gates.outputs.searches import broken_penalties, wrong_answers

        tokens = [[row.token_ids for row in answer] for answer in answers]
        requests = {index: each for index, each in enumerate(self.free_requests) if not each.follows_the_model}
        for index, request in requests.items():
            findings.add_to_request(index, CHOICE, broken_penalties(request, tokens[index]))
        repeatable = [index for index, request in requests.items() if not request.sampling]
        if repeatable and self.setup.options.precision == "float32" and findings.is_clean:
            error = max(verdict.step_limit for verdict in findings.verdicts.values())

            def compare(index: int, model: Any) -> None:
                problems = wrong_answers(model, requests[index], tokens[index], error)
                findings.add_to_request(index, CHOICE, problems)

            reference_model.run("searching", compare, repeatable)

    def _outcome(
        self,
        findings: Findings,
        requests: list[Request],
        answers: list[list[list[int]]],
        rank: jobs.Served | jobs.Generated,
    ) -> Outcome:
        if self.engine.shows_draws and (sampled := [each for each in requests if each.sampling]):
            ranks = self.call(compare_draws, self.setup, trials(sampled[0]))
            findings.add(DRAWS, dict.fromkeys(problem for problems in ranks for problem in problems))
            findings.visible.append("one wrong draw")
        findings.note_sent(sent_by(requests, answers), self.setup.options.bucket_size)
        findings.close(requests)
        return findings.outcome(rank.device, rank.notes)

    def _as_recorded(
        self, findings: Findings, index: int, request: Request, answer: list[GeneratedRow], device: str
    ) -> dict[str, RecordedRow]:
        name, rows = self.setup.engine.name, {}
        if len(answer) != len(request.answered_prompts):
            raise GaudiModelsError(f"{name} answered {len(request.prompts)} prompts with {len(answer)} rows")
        for number, row in enumerate(recorded_rows(request, answer, self.setup.options, device)):
            if row.token_ids or row.finish_reason != "unknown":
                if flaw := row.flaw(self.checkpoint.vocab_size):
                    raise GaudiModelsError(f"{name}, {findings.label(index, number)}: {flaw}")
                if not self.engine.reports_raw_logprobs and row.sampling and row.sampling.reshapes:
                    row = replace(row, top_logprobs=[{} for _ in row.token_ids])  # Its draws are still judged.
                if not self.engine.takes_stop_tokens:
                    row = replace(row, stop_token_ids=None)  # It ends rows at the checkpoint's own EOS.
                rows[findings.label(index, number)] = row
        return rows

    def _other_problems(self, asked: ExpectedRequest, ranks: list[Observation]) -> Iterator[tuple[str, list[str]]]:
        """By symptom."""
        sampling, vocab_size = asked.request.sampling, self.checkpoint.vocab_size
        if sampling:
            pairs = enumerate(zip(asked.rows, ranks[0].rows, strict=True), 1)
            draws = {f"row {number}": forced_draws(*pair, sampling) for number, pair in pairs}
            yield DRAWS, judge_draws(draws, sampling, vocab_size) + beyond_top_k(ranks[0].rows, sampling)
        yield CHOICE, _parted_ranks([[row.chosen for row in each.rows] for each in ranks])

    def _check_counts(self, findings: Findings, index: int, request: Request, ranks: Sequence[Observation]) -> None:
        setup, virtual = self.setup, virtual_tokens(self.setup.options.adapter)
        widest = max(each.request.prompt_width for each in self.expected) + virtual
        shared = setup.options, setup.world_size, self.checkpoint.num_layers, widest
        problems = (judge_counts(request.after_virtual(virtual), each, *shared) for each in ranks)
        findings.add_to_request(index, COUNTS, itertools.chain(*problems))
        if any(each.counts and each.counts.compiled_shapes is None for each in ranks):
            findings.note_untested(UNCOUNTED)

    def _check_prompts(self, findings: Findings) -> None:
        for request in (request for request in self.stored if request.conversations):
            found = self.call(render_steadily, self.setup, request.conversations)[0]
            # The stored prompts may hold the date of their recording.
            wanted = rendered(findings.tokenizer, request.conversations)
            problems = (
                f"conversation {number}: the prompt ids differ from transformers': "
                f"{findings.text(ids)} against {findings.text(right)}"
                for number, (ids, right) in enumerate(zip(found, wanted, strict=True), 1)
                if ids != right
            )
            findings.add(PROMPT, problems)

    def _show_texts(self, index: int, bad: list[int], seen: Observation, findings: Findings) -> None:
        """Runs the failing request again with nothing forced, to show what a user would have read."""
        asked = self.expected[index]
        if self.workload in GENERATED:  # Its texts are not the model's own, so each side's choices are shown.
            wanted = [[next(iter(top)) for top in row.top_logprobs] for row in asked.rows]
            found = [row.chosen for row in seen.rows]
        else:
            wanted = [row.token_ids for row in asked.rows]
            found = self.call(jobs.serve_freely, self.setup, asked.request)[0]
        for row in bad[:ROWS_SHOWN]:
            findings.show(findings.label(index, row), asked.rows[row].prompt_token_ids, wanted[row], found[row])


def _in_any_order(request: Request) -> list[Request]:
    """Servers differ in whether top_p comes before the temperature or after, so each gets a request of its own."""
    if not (sampling := request.sampling) or 1 in (sampling.temperature, sampling.top_p):
        return [request]
    halves = replace(sampling, top_p=1.0), replace(sampling, temperature=1.0, top_k=None)
    return [replace(request, sampling=half) for half in halves]


def _wrong_prompt(prompt: list[int], row: GeneratedRow) -> Finding | None:
    if row.prompt_length in (None, len(prompt)):
        return None
    return Finding(0, f"was given a prompt of {len(prompt)} tokens, and says that it read {row.prompt_length}", PROMPT)


def _parted_ranks(choices: Sequence[object]) -> list[str]:
    return [f"rank {rank} chose other tokens than rank 0" for rank, each in enumerate(choices) if each != choices[0]]
