"""Recording an lm-eval baseline with lm-eval's own `hf` model."""

import gc
from dataclasses import replace
from importlib.metadata import version

import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM

from gaudi_models.engines.measures import Answers, answers_from, drift
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.tasks import load_tasks
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.suite.reference.model import fits_in_memory, load_reference, origin
from gaudi_models.suite.samples.specs import ModelSpec
from gaudi_models.suite.store.formats import ScoreBaseline

_BATCH_SIZE = 16


def record_scores(
    spec: ModelSpec, checkpoint: Checkpoint, task_names: list[str], rows: int, data_folder: str | None
) -> ScoreBaseline:
    exact, rounded = (
        reference_answers(checkpoint, dtype, task_names, rows, data_folder) for dtype in (torch.float32, torch.bfloat16)
    )
    tasks = {
        task: [replace(a, bf16_drift=round(drift(a, b), 5)) for a, b in zip(answers, rounded[task], strict=True)]
        for task, answers in exact.items()
    }
    method = "lm-eval's hf model in float32 on the CPU, zero-shot"
    return ScoreBaseline(origin(spec, checkpoint, method, lm_eval=version("lm-eval")), tasks)


def reference_answers(
    checkpoint: Checkpoint, dtype: torch.dtype, task_names: list[str], rows: int, data_folder: str | None
) -> Answers:
    gc.collect()
    tasks, manager = load_tasks(task_names, data_folder)
    reference = load_reference(checkpoint, dtype, by_layer=not fits_in_memory(checkpoint))
    model = HFLM(
        reference,
        backend="causal",
        tokenizer=load_tokenizer(checkpoint),
        batch_size=_BATCH_SIZE,
        softmax_dtype="float32",
    )
    results = simple_evaluate(model, tasks=tasks, task_manager=manager, limit=rows, bootstrap_iters=0)
    return answers_from(results["samples"])
