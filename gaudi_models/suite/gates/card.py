"""Gate 3 with a model card: lm-eval's scores against the card's own, by the rule of the CI that it was written for."""

from dataclasses import replace

from gaudi_models.base.distance import brief
from gaudi_models.engines.measures import Measured
from gaudi_models.engines.workers import jobs
from gaudi_models.engines.workers.crew import Workers
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.eval_card import EvalCard, Target
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.evidence import SCORES, Evidence, Judged, Score
from gaudi_models.suite.gates.ranks import ranks_for
from gaudi_models.suite.reference.lookup import References
from gaudi_models.suite.results import Outcome, Status


def card_gate(scenario: Scenario, card: EvalCard, references: References, workers: Workers) -> Outcome:
    setup, call = ranks_for(scenario, references, workers)
    asked = replace(card, rows=scenario.workload.eval_rows)
    device, measured = call(jobs.evaluate_card, setup, asked, references.eval_data)[0]
    outcome = judge_card(asked, measured)
    evidence = replace(outcome.evidence, device=device)
    return replace(outcome, summary=f"{outcome.summary}, on {device}", evidence=evidence)


def judge_card(card: EvalCard, measured: dict[str, Measured]) -> Outcome:
    lines, scores, falls = [], [], {}
    for target in card.targets:
        found = measured.get(target.task, Measured(0, {}))
        if (score := found.scores.get(target.metric)) is None:
            known = ", ".join(found.scores) or "none"
            raise GaudiModelsError(f"{card.path}: {target.task} has no metric {target.metric}; it has {known}")
        lines.append(line := _line(target, score, found.questions))
        if not score >= target.least:
            falls[line] = brief((target.value - score) / max(target.value - target.least, 1e-12))
        if found.questions and 0 <= min(score, target.value) <= max(score, target.value) <= 1:
            counts = (round(each * found.questions) for each in (score, target.value))
            scores.append(Score(target.task, target.metric, found.questions, *counts))
    rows = sum(measured[task].questions for task in card.tasks)
    reasons = [f"these keys of the card set up vLLM, and were not applied: {', '.join(card.unused)}"]
    evidence = Evidence(scores=scores, judged=Judged(rows, rows, reasons=reasons if card.unused else []))
    details = "\n".join(f"{'FAIL' if line in falls else 'ok  '} {line}" for line in lines)
    if falls:
        evidence = replace(evidence, symptoms=[SCORES], sizes={SCORES: max(falls.values())})
        return Outcome(Status.REGRESSION, next(iter(falls)), details, evidence)
    if all(target.least <= 0 for target in card.targets):
        return Outcome(Status.ERROR, f"{card.path} lets every score fall to 0, so a pass would mean nothing", details)
    return Outcome(Status.PASS, "; ".join(lines), details, evidence)


def _line(target: Target, score: float, questions: int) -> str:
    return (
        f"{target.task} {target.metric}: {score:.3f} on {questions:,} questions, where the card has "
        f"{target.value:.3f} and lets it fall to {target.least:.3f}"
    )
