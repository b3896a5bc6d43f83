"""A scenario's run on the engine with hooks, and the reference's tensors to compare it with."""

import itertools
from dataclasses import dataclass, replace

from gaudi_models.base.options import ROUNDINGS, RunOptions
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.quantization import declared_rounding
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.evidence import NUMBERS, BadRow
from gaudi_models.suite.gates.outputs.gate import output_case
from gaudi_models.suite.results import Outcome
from gaudi_models.suite.session import Suite
from gaudi_models.triage.hooks import watchable
from gaudi_models.triage.locate import jobs
from gaudi_models.triage.locate.readout import Query
from gaudi_models.triage.locate.recorder import Values, load_rows
from gaudi_models.triage.locate.reference import Expected, Text, expected_values
from gaudi_models.triage.locate.sites import Survey
from gaudi_models.triage.locate.watch import Watch

_ROWS = 3
# Of each row, its first positions and those around its first bad step: all of a long one would not fit in memory.
_FIRST, _BEFORE, _AFTER = 16, 40, 8


@dataclass(frozen=True)
class Recorded:
    ranks: list[dict[int, Values]]  # each by row
    texts: dict[int, Text]  # by row
    vanished: bool  # Whether the numbers were wrong without hooks, and are right with them.


def _rounds_to_fp8(options: RunOptions, checkpoint: Checkpoint) -> bool:
    """Whether the noise holds FP8's. With nothing stated, a 16-bit run rounds what the checkpoint declares."""
    rounds = options.engine_rounds or (() if options.dtype == "float32" else declared_rounding(checkpoint))
    return bool(options.quantizes or set(rounds) & set(ROUNDINGS))


class TracedRun:
    def __init__(self, suite: Suite, scenario: Scenario, outcome: Outcome, folder: str) -> None:
        self.failed, self.world_size = NUMBERS in outcome.evidence.symptoms, scenario.world_size
        self._prepare(suite, scenario, outcome, folder)
        self.reference_model, self.fp8 = suite.references.model(scenario), _rounds_to_fp8(self.options, self.checkpoint)

    def _prepare(self, suite: Suite, scenario: Scenario, outcome: Outcome, folder: str) -> None:
        scenario, self._evaluates = replace(scenario, options=watchable(scenario.options)), scenario.workload.eval_rows
        self.case = output_case(scenario, suite.references, suite.workers, shows_texts=False)
        self.options, self.checkpoint = self.case.setup.options, self.case.checkpoint
        last = len(scenario.requests) - 1
        unsuspected = [BadRow(last, row, 0) for row in range(len(scenario.requests[last].prompts))]
        bad = outcome.evidence.bad_rows or unsuspected
        # The outcome counts the requests as they were served, and a free run may have split some.
        served = scenario.requests if self.case.forces or self._evaluates else self.case.free_requests
        self.request = served[bad[0].request]
        self._steps = {each.row: each.step for each in bad if each.request == bad[0].request}
        kept = {row: self._positions(row) for row in itertools.islice(self._steps, _ROWS)}
        self._watch = Watch(bad[0].request, kept, folder)

    def record(self, survey: Survey | None = None) -> Recorded:
        """Records a survey's sites, or else the usual points."""
        tokens, still_fails = self._serve(replace(self._watch, survey=survey), judged=self.failed)
        ranks, prompts = self._recorded(), self.request.prompts
        texts = {
            row: Text(prompts[row], tokens[row][: self._steps[row] + _AFTER], set(kept), ranks[0][row])
            for row, kept in self._watch.kept.items()
        }
        return Recorded(ranks, texts, self.failed and not still_fails)

    def reads_attention(self, position: int, prompt: list[int]) -> bool:
        """An engine that runs free would choose other tokens once its values are replaced."""
        return self.case.forces or position < len(prompt)

    def attention_weights(self, query: Query, row: int, rank: int) -> Values:
        self._serve(replace(self._watch, kept={row: [query.position]}, query=query))
        return self._recorded()[rank][row]

    def expected(self, texts: dict[int, Text], what: Query | Survey | None) -> dict[int, Expected]:
        found = expected_values(self.reference_model, list(texts.values()), self.options.precision, what)
        return dict(zip(texts, found, strict=True))

    def _positions(self, row: int) -> list[int]:
        bad = len(self.request.prompts[row]) - 1 + self._steps[row]
        return sorted({*range(_FIRST), *range(max(0, bad - _BEFORE), bad + _AFTER)})

    def _serve(self, watch: Watch, judged: bool = False) -> tuple[list[list[int]], bool]:
        """Returns the watched request's new tokens, and if `judged`, whether the numbers are still wrong."""
        case = self.case
        if self._evaluates:
            case.call(jobs.score_prompts, case.setup, self.request, watch)
            return [[0] for _ in self.request.prompts], True  # one step, whose own token no pass reads
        if case.forces:
            served = case.call(jobs.serve_forced, case.setup, [asked.forced() for asked in case.expected], watch)
            tokens = [row.token_ids for row in case.expected[watch.request].rows]
            return tokens, judged and NUMBERS in case.judge_forced(served).evidence.symptoms
        generated = case.call(jobs.serve_unforced, case.setup, case.free_requests, watch)
        tokens = [row.token_ids for row in generated[0].answers[watch.request]]
        return tokens, judged and NUMBERS in case.judge_free(generated).evidence.symptoms

    def _recorded(self) -> list[dict[int, Values]]:
        return [load_rows(self._watch.path(rank)) for rank in range(self.world_size)]
