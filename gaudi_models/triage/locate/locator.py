"""One traced run beside the reference, and a second if attention is to blame."""

import itertools
import tempfile
from collections.abc import Sequence
from dataclasses import replace

import torch

from gaudi_models.base.distance import NOT_FINITE, brief, spell
from gaudi_models.errors import GaudiModelsError, first_line
from gaudi_models.inputs.adapters import virtual_tokens
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.evidence import CHOICE, NUMBERS, SCORES, BadRow, Departure, LayerError, Location
from gaudi_models.suite.gates.outputs.gate import output_case, spelt_out
from gaudi_models.suite.results import Outcome
from gaudi_models.suite.session import Suite
from gaudi_models.triage.hooks import watchable
from gaudi_models.triage.locate import jobs
from gaudi_models.triage.locate import operations as op
from gaudi_models.triage.locate.compare import Comparison, Layout, compare
from gaudi_models.triage.locate.operations import Point
from gaudi_models.triage.locate.readout import Query, explain
from gaudi_models.triage.locate.recorder import Values, load_rows
from gaudi_models.triage.locate.reference import Expected, Text, expected_values
from gaudi_models.triage.trace.flags import score_flags

_ROWS = 3
# Of each row, its first positions and those around its first bad step: all of a long one would not fit in memory.
_FIRST, _BEFORE, _AFTER = 16, 40, 8


def in_the_layers(outcome: Outcome) -> bool:
    """Whether a layer may be at fault."""
    return bool({NUMBERS, CHOICE, SCORES}.intersection(outcome.evidence.symptoms))


def locate(suite: Suite, scenario: Scenario, outcome: Outcome) -> Location:
    """`outcome` is the scenario's. If that is a pass, the first rows of the last request are looked at."""
    symptoms = outcome.evidence.symptoms
    if symptoms and not in_the_layers(outcome):
        return Location(f"no layer is compared, since the fault shows as {symptoms[0]}")
    if suite.settings.platform.engine.server:
        return Location("a server's layers cannot be seen")
    if any(request.search for request in scenario.requests):
        return Location(
            "no layer is compared, since a search moves rows about; if it is needed, suspect its reordering"
        )
    if virtual_tokens(suite.references.with_files(scenario).options.adapter):
        return Location("no layer is compared under a prefix-tuning adapter")
    try:
        with tempfile.TemporaryDirectory(prefix="gaudi-models-trace-") as folder:
            return _Locator(suite, spelt_out(scenario, suite.references), outcome, folder).run()
    except GaudiModelsError as error:
        return Location(f"the engine could not be traced: {error}")
    except Exception as error:  # the failure itself must still be reported
        return Location(f"the reference could not be traced: {type(error).__name__}: {first_line(error)}")


class _Locator:
    def __init__(self, suite: Suite, scenario: Scenario, outcome: Outcome, folder: str) -> None:
        options = scenario.options
        self._had_graphs, self._failed = options.graphs or options.compile, NUMBERS in outcome.evidence.symptoms
        self._scenario = replace(scenario, options=watchable(options))
        self._case = output_case(self._scenario, suite.references, suite.workers, shows_texts=False)
        self._options, self._config = self._case.setup.options, scenario.spec.checkpoint().config
        self._reference_model = suite.references.model(self._scenario)

        last = len(scenario.requests) - 1
        unsuspected = [BadRow(last, row, 0) for row in range(len(scenario.requests[last].prompts))]
        bad = outcome.evidence.bad_rows or unsuspected
        self._request = scenario.requests[bad[0].request]
        self._steps = {each.row: each.step for each in bad if each.request == bad[0].request}
        kept = {row: self._positions(row) for row in itertools.islice(self._steps, _ROWS)}
        self._watch = jobs.Watch(bad[0].request, kept, folder)

    def run(self) -> Location:
        tokens, still_fails = self._serve(self._watch, judged=self._failed)
        if self._failed and not still_fails:
            cause = "graphs or compiled regions" if self._had_graphs else "timing, or memory that is not initialised"
            how = "runs without graphs and waits for each tensor"
            return Location(f"the fault vanishes under tracing, which {how}: suspect {cause}", vanishes=True)
        ranks = self._recorded()
        texts = {
            row: Text(self._request.prompts[row], tokens[row][: self._steps[row] + _AFTER], set(kept), ranks[0][row])
            for row, kept in self._watch.kept.items()
        }
        found = expected_values(self._reference_model, list(texts.values()), self._options.precision)
        expected = dict(zip(texts, found, strict=True))
        fp8 = bool(self._options.quantizes)
        # Only our engine shows its rotated queries.
        ours = any(Point(0, op.ROTATED_QUERIES) in values for values in ranks[0].values())
        comparisons = compare(ranks, expected, Layout(self._options.dtype, self._config.head_dim, ours, fp8))
        by_layer = self._by_layer(comparisons)
        first = next((each.point for each in comparisons if each.departs), None)
        if first is None and fp8:
            return Location("no operation departs by more than FP8's noise, which can hide a fault", None, by_layer)
        if first is None:
            beyond = ": look after lm_head, at which position's logits are used and how" if self._failed else ""
            return Location(
                f"no operation departs from the reference by more than the dtype explains{beyond}", None, by_layer
            )
        departing = [each for each in comparisons if each.point == first and each.departs]
        return replace(self._describe(departing, texts, expected), by_layer=by_layer)

    def _positions(self, row: int) -> list[int]:
        bad = len(self._request.prompts[row]) - 1 + self._steps[row]
        return sorted({*range(_FIRST), *range(max(0, bad - _BEFORE), bad + _AFTER)})

    def _serve(self, watch: jobs.Watch, judged: bool = False) -> tuple[list[list[int]], bool]:
        """The watched request's new tokens, and if `judged`, whether the numbers are still wrong."""
        case = self._case
        if self._scenario.workload.eval_rows:
            case.call(jobs.score_prompts, case.setup, self._request, watch)
            return [[0] for _ in self._request.prompts], True  # one step, whose own token no pass reads
        if case.forces:
            served = case.call(jobs.serve_forced, case.setup, [asked.forced() for asked in case.expected], watch)
            tokens = [row.token_ids for row in case.expected[watch.request].rows]
            return tokens, judged and NUMBERS in case.judge_forced(served).evidence.symptoms
        generated = case.call(jobs.serve_unforced, case.setup, case.free_requests, watch)
        tokens = [row.token_ids for row in generated[0].answers[watch.request]]
        return tokens, judged and NUMBERS in case.judge_free(generated).evidence.symptoms

    def _recorded(self) -> list[dict[int, Values]]:
        return [load_rows(self._watch.path(rank)) for rank in range(self._scenario.world_size)]

    def _by_layer(self, comparisons: Sequence[Comparison]) -> list[LayerError]:
        inside = (each for each in comparisons if 0 <= each.point.layer < self._config.num_layers)
        worst = (
            max(alike, key=lambda each: each.error / each.limit)
            for _, alike in itertools.groupby(inside, lambda each: each.point.layer)
        )
        return [LayerError(*each.point, brief(each.error), brief(each.limit)) for each in worst]

    def _describe(self, departing: list[Comparison], texts: dict[int, Text], expected: dict[int, Expected]) -> Location:
        def step_of(each: Comparison, position: int) -> int:
            return max(0, position - len(texts[each.row].prompt) + 1)

        over = [(each, at) for each in departing for at, error in each.errors.items() if error > each.limit]
        step = min(step_of(*pair) for pair in over)
        worst, position = max(
            (pair for pair in over if step_of(*pair) == step), key=lambda pair: pair[0].errors[pair[1]]
        )
        (layer, operation), ranks = worst.point, sorted({each.rank for each in departing if each.rank is not None})
        error, rounding = worst.errors[position], "FP8" if self._options.quantizes else self._options.dtype
        facts = [worst.misshapen or f"relative error {spell(error)}, where {rounding} explains up to {worst.limit:.2g}"]
        # An engine that runs free would choose other tokens once its values are replaced. FP8's weights are too noisy.
        readable = (self._case.forces or step == 0) and not (self._options.quantizes or self._config.fused_qkv)
        if operation == op.ATTENTION and not worst.misshapen and readable:
            finite = error < NOT_FINITE  # rounding makes no NaN
            operation, shown = self._read_attention(worst, position, texts[worst.row])
            facts.append(shown)
            if operation == op.SCORES and finite:
                facts += self._large_scores(layer, expected[worst.row].exact)

        inside = 0 <= layer < self._config.num_layers
        departure = Departure(layer if inside else None, operation, "decode" if step else "prefill", ranks)
        when = f"in decode, at new token {step + 1}" if step else "in prefill"
        where = f"{f'layer {layer}, ' if inside else ''}{operation}, {when}, {self._ranks_in_words(ranks)}"
        return Location(f"{where}: {'; '.join(facts)}", departure)

    def _ranks_in_words(self, ranks: list[int]) -> str:
        size = self._scenario.world_size
        if not ranks:
            return f"in the sum over the {size} ranks"
        if len(ranks) == size > 1:
            return "on both ranks" if size == 2 else f"on all {size} ranks"
        listed = f"on {'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, ranks))}"
        return f"{listed} of {size}" if size > 1 else listed

    def _read_attention(self, worst: Comparison, position: int, text: Text) -> tuple[str, str]:
        layer, head_dim = worst.point.layer, self._config.head_dim
        window = self._config.windows[layer]
        query = Query(layer, position, max(0, position - window + 1) if window else 0, head_dim)
        self._serve(replace(self._watch, kept={worst.row: [position]}, query=query))
        found = self._recorded()[worst.rank or 0][worst.row][query.point][position]
        # Later layers now get nonsense, and the engine's routing there means nothing.
        earlier = {point: values for point, values in text.engine.items() if point.layer < layer}
        alone = replace(text, kept={position}, engine=earlier)
        [wanted] = expected_values(self._reference_model, [alone], self._options.precision, query)
        exact, *noisy = (each[query.point][position][worst.columns] for each in (wanted.exact, *wanted.noisy))
        by_head = (each.unflatten(-1, (-1, head_dim)) for each in (found, exact, torch.stack(noisy)))
        return explain(next(by_head), next(by_head), next(by_head), self._options.dtype)

    def _large_scores(self, layer: int, exact: Values) -> list[str]:
        head_dim = self._config.head_dim
        q, k = (
            torch.stack(list(exact[Point(layer, operation)].values())).unflatten(1, (-1, head_dim)).transpose(0, 1)
            for operation in (op.ROTATED_QUERIES, op.ROTATED_KEYS)
        )
        largest = (q @ k.repeat_interleave(len(q) // len(k), 0).mT).tril().abs().max().item()
        largest *= self._config.attention_scale or head_dim**-0.5
        return [f"they reach {largest:.0f}, {flag}" for flag in score_flags(largest, self._options.dtype)]
