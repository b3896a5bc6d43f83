"""Recording an lm-eval baseline with lm-eval's own `hf` model."""

import gc
from dataclasses import replace
from importlib.metadata import version

import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.evaluation.tasks import load_tasks
from gaudi_models.generation.text import load_tokenizer
from gaudi_models.suite.gates.scores import Answers, ScoreBaseline, answers_from, drift, judge_scores
from gaudi_models.suite.outcome import Status
from gaudi_models.suite.reference.model import fits_in_memory, load_reference, origin
from gaudi_models.suite.subjects import Subject

_BATCH_SIZE = 16


def record_scores(
    subject: Subject, checkpoint: Checkpoint, task_names: list[str], rows: int, data_folder: str | None
) -> ScoreBaseline:
    exact, rounded = (
        _evaluate(checkpoint, dtype, task_names, rows, data_folder) for dtype in (torch.float32, torch.bfloat16)
    )
    tasks = {
        task: [replace(a, bf16_drift=round(drift(a, b), 5)) for a, b in zip(answers, rounded[task], strict=True)]
        for task, answers in exact.items()
    }
    method = "lm-eval's hf model in float32 on the CPU, zero-shot"
    return ScoreBaseline(origin(subject, checkpoint, method, lm_eval=version("lm-eval")), tasks)


def scores_hold(stored: ScoreBaseline, checkpoint: Checkpoint, asked: Answers, data_folder: str | None) -> bool:
    """Whether transformers still gives the stored answers, as far as the last of the `asked` questions."""
    questions = {answer.question for answers in asked.values() for answer in answers}
    rows = max(
        number for task in asked for number, each in enumerate(stored.tasks[task], 1) if each.question in questions
    )
    found = _evaluate(checkpoint, torch.float32, list(asked), rows, data_folder)
    return judge_scores(stored, found, "float32").status is Status.PASS


def _evaluate(
    checkpoint: Checkpoint, dtype: torch.dtype, task_names: list[str], rows: int, data_folder: str | None
) -> Answers:
    gc.collect()
    tasks, manager = load_tasks(task_names, data_folder)
    reference = load_reference(checkpoint, dtype, by_layer=not fits_in_memory(checkpoint))
    model = HFLM(reference, tokenizer=load_tokenizer(checkpoint), batch_size=_BATCH_SIZE, softmax_dtype="float32")
    results = simple_evaluate(model, tasks=tasks, task_manager=manager, limit=rows, bootstrap_iters=0)
    return answers_from(results["samples"])
