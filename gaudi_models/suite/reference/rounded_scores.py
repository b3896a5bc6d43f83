"""How far an engine's own rounding may move lm-eval's log-likelihoods. A baseline holds only what bf16 costs."""

from typing import Any

from lm_eval.models.huggingface import HFLM

from gaudi_models.engines.measures import Answers, answers_from
from gaudi_models.inputs.tasks import evaluate, load_tasks
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.reference.lookup import References
from gaudi_models.suite.reference.precisions import PRECISIONS

_ROWS = 32  # of each task, which is enough for a mean


def rounded_answers(scenario: Scenario, references: References) -> Answers:
    """Returns the reference's answers to the first questions, when it rounds as the scenario's engine does."""
    checkpoint, rows = references.checkpoint(scenario.spec), min(scenario.workload.eval_rows, _ROWS)

    def answer(name: str, model: Any) -> Answers:
        tasks, manager = load_tasks([name], references.eval_data)
        scorer = HFLM(model, backend="causal", tokenizer=load_tokenizer(checkpoint), softmax_dtype="float32")
        results = evaluate(scorer, tasks, manager, bootstrap_iters=0, num_fewshot=scenario.spec.shots, limit=rows)
        return answers_from(results["samples"])

    precision = scenario.options.precision
    with blamed_on_the_reference(f"score {checkpoint.folder} in {precision}"):
        found = references.model(scenario).run(
            f"noise in {precision}", answer, scenario.spec.tasks, PRECISIONS[precision]
        )
    return {task: answers for each in found for task, answers in each.items()}
