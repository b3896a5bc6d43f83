"""What quantisation costs against the same checkpoint unquantised, and whether that has grown since it was stored."""

import hashlib
import math
import operator
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from statistics import fmean, stdev
from typing import Any

from gaudi_models.base.distance import NOT_FINITE
from gaudi_models.base.options import stated_rounding
from gaudi_models.engines.measures import WINDOW, Answer, Answers, Cost, Window
from gaudi_models.engines.protocol import ScoredRow
from gaudi_models.engines.workers.cost import CostOrder, compare_window, measure_cost, measure_one_side, text_windows
from gaudi_models.engines.workers.crew import Workers
from gaudi_models.errors import GaudiModelsError, OptionError, require_extra
from gaudi_models.inputs.fingerprint import is_partial
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.cases.selection import CostLimits
from gaudi_models.suite.evidence import COST, Evidence, Judged, Score
from gaudi_models.suite.gates.ranks import capabilities_for, ranks_for
from gaudi_models.suite.gates.scores import Check, counted, judge_metric, paired, within
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.reference.lookup import References
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.samples.specs import ModelSpec
from gaudi_models.suite.store.folder import Thresholds
from gaudi_models.suite.store.formats import CostBaseline, Origin

STANDARD_ERRORS = 4.0
# A smaller change passes however steady it is: a share of the stored KL, of the tokens, and of the perplexity.
_KL_SHARE, _AGREEMENT, _LOSS = 0.1, 0.005, 0.005
# The unquantised side is the engine's own in bf16 wherever it can run that.
BF16, REFERENCE = "bf16", "the reference"
_REFERENCE_NOTE = (
    "The unquantised side is the reference: transformers in fp32. The cost thus includes the engine's own rounding. "
    "KL is taken over the tokens that the engine lists, so it is a lower bound."
)


def judge_cost(cost: Cost, stored: Cost | None, limits: CostLimits, device: str, basis: str = BF16) -> Outcome:
    if not cost.is_finite:
        evidence = Evidence(device, [COST], {COST: NOT_FINITE}, judged=_judged(cost, None))
        return Outcome(Status.REGRESSION, "the model's scores hold NaN or Inf", evidence=evidence)
    checks = [
        within(found, limit, f"{name}: {found:.3g}, limit {limit:g}")
        for name, found, limit in (
            ("KL", cost.kl, limits.kl),
            ("perplexity's increase in %", cost.perplexity_increase, limits.perplexity_increase),
        )
    ]
    try:
        checks = [*_against_stored(cost, stored), *checks] if stored else checks
    except GaudiModelsError:
        if all(check.ok for check in checks):  # a regression outranks trouble
            raise
    details = "\n".join([*sign_off_table(cost, basis), "", *map(str, checks)])
    scores = [
        Score(task, metric, len(marks), sum(new for _, new in marks), sum(old for old, _ in marks))
        for task, metric, marks in _marks(cost)
    ]
    evidence = Evidence(device, judged=_judged(cost, stored), scores=scores)
    if failures := [check for check in checks if not check.ok]:
        evidence = replace(evidence, symptoms=[COST], sizes={COST: max(check.size for check in failures)})
        return Outcome(Status.REGRESSION, failures[0].line, details, evidence)
    summary = f"KL {cost.kl:.3g} and perplexity {cost.perplexity_increase:+.1f}% against {basis}, on {device}"
    return Outcome(Status.PASS, summary, details, evidence)


def bf16_moved(cost: Cost, stored: Cost) -> bool:
    """Whether the unquantised model scores the text otherwise than it did, which no quantisation can cause."""
    changes = [new.bf16_loss - old.bf16_loss for old, new in zip(stored.windows, cost.windows, strict=False)]
    return cost.is_finite and abs(fmean(changes)) > max(STANDARD_ERRORS * _error(changes), _LOSS)


def _judged(cost: Cost, stored: Cost | None) -> Judged:
    """Every window is held to the ceiling, and a question to its stored answer."""
    held = {task: each[: len(stored.answers.get(task, [])) if stored else 0] for task, each in cost.answers.items()}
    (rows, steps), (all_rows, all_steps) = counted(held), counted(cost.answers)
    reasons = ["no stored cost holds these questions, so they are only scored"] if rows < all_rows else []
    windows = len(cost.windows)
    return Judged(windows + rows, windows * WINDOW + steps, all_rows - rows, all_steps - steps, reasons)


def sign_off_table(cost: Cost, basis: str) -> list[str]:
    """Returns lines of Markdown. `basis` names the unquantised side."""
    windows, (before, after) = cost.windows, cost.perplexities
    agreements, rises = (
        [100 * each.agreement for each in windows],
        [100 * (each.loss - each.bf16_loss) for each in windows],
    )
    text = f"WikiText-2, {len(windows)} x {WINDOW} tokens"
    rows = [
        ("Measure", basis if basis == BF16 else "Reference", "Quantised", "Change, with its standard error"),
        ("---",) * 4,
        (
            f"Perplexity ({text})",
            f"{before:.2f}",
            f"{after:.2f}",
            f"{cost.perplexity_increase:+.1f}% ± {_error(rises) * after / before:.1f}",
        ),
        (f"KL from {basis}", "", f"{cost.kl:.4f}", f"± {_error([each.kl for each in windows]):.4f}"),
        (f"Same top token as {basis}", "", f"{fmean(agreements):.1f}%", f"± {_error(agreements):.1f}"),
    ]
    for task, metric, marks in _marks(cost):
        old, new = (100 * fmean(side) for side in zip(*marks, strict=True))
        change = f"{new - old:+.1f} ± {_error([100 * (b - a) for a, b in marks]):.1f}"
        moved = f"{marks.count((True, False))} lost, {marks.count((False, True))} gained"
        rows.append((f"{task} {metric} ({len(marks)} questions)", f"{old:.1f}", f"{new:.1f}", f"{change} ({moved})"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    return lines if basis == BF16 else [*lines, "", _REFERENCE_NOTE]


def _marks(cost: Cost) -> Iterator[tuple[str, str, list[tuple[bool, bool]]]]:
    for task, answers in cost.answers.items():
        pairs = paired(task, cost.bf16_answers, answers)
        for metric in answers[0].correct:
            yield task, metric, [(old.correct[metric], new.correct[metric]) for old, new in pairs]


def _error(values: list[float]) -> float:
    return stdev(values) / len(values) ** 0.5 if len(values) > 1 else math.nan


def _against_stored(cost: Cost, stored: Cost) -> Iterator[Check]:
    if not stored.is_finite:
        raise GaudiModelsError("the stored cost holds NaN or Inf; store it anew with --update-baselines")
    pairs = list(zip(stored.windows, cost.windows, strict=False))
    if any(old.text != new.text for old, new in pairs):
        raise GaudiModelsError("the stored cost is of other text: the data or the tokenizer has changed")

    def line(name: str, harm: Callable[[Window], float], floor: float) -> Check:
        changes = [harm(new) - harm(old) for old, new in pairs]
        limit = max(STANDARD_ERRORS * _error(changes), floor)
        return within(
            fmean(changes), limit, f"{name}: {fmean(changes):+.3g} from the stored figure, limit {limit:+.3g}"
        )

    yield line("KL", lambda each: each.kl, _KL_SHARE * stored.kl)
    yield line("share of other top tokens", lambda each: 1 - each.agreement, _AGREEMENT)
    yield line("log of perplexity", lambda each: each.loss, _LOSS)
    for task in (task for task in cost.answers if stored.answers.get(task)):
        shared: list[tuple[Answer, Answer]] = paired(
            task, stored.answers, cost.answers[task][: len(stored.answers[task])]
        )
        yield from (judge_metric(task, metric, shared) for metric in shared[0][0].correct)


@dataclass(frozen=True)
class CostPlan:
    unquantized: ModelSpec
    windows: int
    rows: int
    limits: CostLimits = CostLimits()  # noqa: RUF009


def cost_gate(
    scenario: Scenario, references: References, workers: Workers, plan: CostPlan, thresholds: Thresholds
) -> Outcome:
    require_extra("eval", "the cost gate")
    checkpoint, (setup, call) = references.checkpoint(scenario.spec), ranks_for(scenario, references, workers)
    original, engine = references.checkpoint(plan.unquantized), workers.abilities()
    plain = scenario.with_options(dtype="bfloat16", fp8=None, flash_fp8=False, engine_rounds=())
    plain = replace(plain, spec=plan.unquantized)
    if original.quantization or original.vocab_size != checkpoint.vocab_size:
        raise OptionError(f"{shlex.quote(str(original.folder))} is not an unquantised checkpoint of this model")
    if (checkpoint.max_positions or WINDOW) < WINDOW:
        return Outcome(Status.NOT_RUN, f"a window has {WINDOW} tokens, and this model reads {checkpoint.max_positions}")
    name = cost_name(scenario, references, workers.identity())
    texts = text_windows(checkpoint, plan.windows, references.eval_data)
    order = CostOrder(texts, list(scenario.spec.tasks), plan.rows, references.eval_data)
    record_in, missing = thresholds.record_in, thresholds.missing
    store = None if record_in else thresholds.store
    stored = store.find(CostBaseline, checkpoint, name) if store else None
    # An engine that rounds by itself would round the unquantised side too.
    has_both = engine.loads_checkpoints and not stated_rounding(scenario.options)
    if has_both and not capabilities_for(plain, references, workers).cannot:
        bf16, _ = ranks_for(plain, references, workers)
        basis, (device, software, cost) = BF16, call(measure_cost, bf16, setup, order)[0]
    else:
        device, software, scored, answers = call(measure_one_side, setup, order)[0]
        basis, cost = REFERENCE, _against_the_reference(order, scored, answers, plain, references)
    outcome = judge_cost(cost, stored.cost if stored else None, plan.limits, device, basis)
    if stored and outcome.status is Status.REGRESSION and _is_outdated(scenario.spec, stored, cost):
        stored, outcome = None, judge_cost(cost, None, plan.limits, device, basis)
    if stored or outcome.status is not Status.PASS:
        return outcome
    if record_in:
        method = f"{workers.engine.name} on {device}" + ("" if basis == BF16 else f", against {basis}")
        origin = Origin(scenario.spec.provenance, checkpoint.fingerprint(), method, software)
        path = record_in.keep(name, CostBaseline(origin, cost))
        return replace(outcome, summary=f"{outcome.summary}; recorded as {path.stem}")
    if store and store.namesakes(CostBaseline, name):
        summary = f"the checkpoint has changed since the cost {name} was stored; store it anew with --update-baselines"
        return replace(outcome, status=Status.ERROR, summary=summary)
    if missing:
        return replace(outcome, status=Status.ERROR, summary=f"no cost is stored as {name}; {missing}")
    return replace(outcome, summary=f"{outcome.summary}; no earlier cost is stored")


def cost_name(scenario: Scenario, references: References, identity: str) -> str:
    """Another engine's cost, or another server's, is never held to this one's."""
    rounding, packed = references.rounding(scenario), references.checkpoint(scenario.spec).quantization
    words = [rounding.label if rounding else packed, *stated_rounding(scenario.options)]
    if identity:
        words.append(f"{identity.split()[0]}_{hashlib.sha256(identity.encode()).hexdigest()[:8]}")
    return "-".join([scenario.spec.name, *(re.sub(r"\W+", "_", word) for word in words if word)])


def _against_the_reference(
    order: CostOrder, scored: list[ScoredRow], answers: Answers, plain: Scenario, references: References
) -> Cost:
    import torch

    from gaudi_models.engines.steps import scored_row
    from gaudi_models.suite.reference.passes import score
    from gaudi_models.suite.reference.scores import reference_answers

    def compare(item: tuple[list[int], ScoredRow], model: Any) -> Window:
        text, row = item
        listed = [list(step) for step in row.top_logprobs]
        return compare_window(text, scored_row(score(model, text[:1], text[1:])[0], text[1:], 1, listed), row)

    original = references.checkpoint(plain.spec)
    if not all(0 <= token < original.vocab_size for row in scored for step in row.top_logprobs for token in step):
        raise GaudiModelsError("the engine lists tokens outside this model's vocabulary; does it serve another model?")
    with blamed_on_the_reference(f"score {original.folder}"):
        windows = references.model(plain).run("WikiText-2", compare, list(zip(order.texts, scored, strict=True)))
        exact = (
            reference_answers(original, torch.float32, order.tasks, order.rows, order.data_folder) if order.rows else {}
        )
    return Cost(windows, answers, exact)


def _is_outdated(spec: ModelSpec, stored: CostBaseline, cost: Cost) -> bool:
    """A partial fingerprint misses an edit inside a tensor, which the unquantised model's loss shows."""
    return bool(spec.source) and is_partial(stored.origin.fingerprint) and bf16_moved(cost, stored.cost)


def with_judged(outcome: Outcome, more: Judged) -> Outcome:
    judged = Judged(*map(operator.add, astuple(outcome.evidence.judged), astuple(more)))
    return replace(outcome, evidence=replace(outcome.evidence, judged=judged))
