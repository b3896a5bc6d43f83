"""Recording an lm-eval baseline with lm-eval's own `hf` model."""

import gc
from dataclasses import replace
from importlib.metadata import version

import torch
from lm_eval.models.huggingface import HFLM

from gaudi_models.engines.measures import Answers, answers_from, drift
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.tasks import evaluate, load_tasks
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.suite.reference.model import fits_in_memory, load_reference, origin
from gaudi_models.suite.samples.specs import ModelSpec
from gaudi_models.suite.store.formats import ScoreBaseline

_BATCH_SIZE = 16


def record_scores(
    spec: ModelSpec, checkpoint: Checkpoint, task_names: list[str], rows: int, data_folder: str | None
) -> ScoreBaseline:
    exact = rounded = reference_answers(checkpoint, torch.float32, task_names, rows, data_folder, spec.shots)
    # Generated answers have no log-likelihoods to drift. lm-eval names a group's tasks after the group.
    scored = [task for task, answers in exact.items() if any(answer.loglikelihoods for answer in answers)]
    if names := [name for name in task_names if any(task.startswith(name) for task in scored)] or scored:
        rounded = exact | reference_answers(checkpoint, torch.bfloat16, names, rows, data_folder, spec.shots)
    tasks = {
        task: [replace(a, bf16_drift=round(drift(a, b), 5)) for a, b in zip(answers, rounded[task], strict=True)]
        for task, answers in exact.items()
    }
    shots = "each task's own number of" if spec.shots is None else spec.shots
    method = f"lm-eval's hf model in float32 on the CPU, with {shots} examples"
    return ScoreBaseline(origin(spec, checkpoint, method, lm_eval=version("lm-eval")), tasks)


def reference_answers(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    task_names: list[str],
    rows: int,
    data_folder: str | None,
    shots: int | None = None,
) -> Answers:
    gc.collect()
    tasks, manager = load_tasks(task_names, data_folder, needs_examples=bool(shots))
    reference = load_reference(checkpoint, dtype, by_layer=not fits_in_memory(checkpoint))
    model = HFLM(
        reference,
        backend="causal",
        tokenizer=load_tokenizer(checkpoint),
        batch_size=_BATCH_SIZE,
        softmax_dtype="float32",
    )
    results = evaluate(model, tasks, manager, num_fewshot=shots, limit=rows, bootstrap_iters=0)
    return answers_from(results["samples"])
