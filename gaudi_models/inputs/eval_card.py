"""An lm-eval model card, in the layout of vLLM's CI or of vllm-gaudi's. It holds a model's expected scores."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gaudi_models.base.files import read_with_plain_newlines
from gaudi_models.base.records import first_problem
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.yaml_nodes import Node

ALL_ROWS = 100_000  # No task has more.
_USUAL_SHARE = 0.08  # vLLM's test lets a score fall by this share of itself.
_GAUDI_FALL = 0.03  # vllm-gaudi's lets it fall by this much.
_Score = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Metric(BaseModel):
    name: str
    value: _Score


class _Task(BaseModel):
    name: str
    metrics: Annotated[list[_Metric], Field(min_length=1)]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="allow", protected_namespaces=())

    model_name: str
    limit: Annotated[int, Field(gt=0)] | None
    num_fewshot: Annotated[int, Field(ge=0)] | None
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = False
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    gen_kwargs: str | dict[str, Any] | None = None
    max_gen_toks: Annotated[int, Field(gt=0)] | None = None
    max_model_len: Annotated[int, Field(gt=0)] = 4096


class _VllmCard(_Settings):
    tasks: Annotated[list[_Task], Field(min_length=1)]
    rtol: Annotated[float, Field(ge=0, lt=1)] = _USUAL_SHARE


class _GaudiSettings(_Settings):
    tasks: str = "gsm8k"


class _GaudiCard(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    model_card: _GaudiSettings
    metrics: _Metric


@dataclass(frozen=True)
class Target:
    task: str
    metric: str  # with its filter, as in exact_match,strict-match
    value: float
    least: float


@dataclass(frozen=True)
class EvalCard:
    path: str
    model: str
    rows: int  # of each task
    targets: tuple[Target, ...]
    max_length: int
    prompting: dict[str, Any] = field(hash=False)  # keywords of lm-eval's `simple_evaluate`
    template_arguments: dict[str, Any] = field(hash=False)
    unused: tuple[str, ...] = ()  # the keys that set up vLLM, which is the engine's flags' job here

    @property
    def tasks(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(target.task for target in self.targets))


def read_card(name: str) -> EvalCard:
    path = Path(os.path.expanduser(name))
    is_gaudis = "model_card" in Node.read(path).mapping()  # It names the line of what is not YAML.
    try:
        values = yaml.safe_load(read_with_plain_newlines(path))
        settings, targets = _gaudis(_GaudiCard.model_validate(values)) if is_gaudis else _vllms(values)
    except (ValidationError, yaml.YAMLError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else error
        raise GaudiModelsError(f"{path} is not an lm-eval model card ({problem})") from error
    others = settings.model_extra or {}
    if others.get("include_path") or others.get("backend", "vllm") != "vllm":
        raise GaudiModelsError(f"{path}: tasks of its own (include_path) and pictures (backend) are not judged")
    generation = settings.gen_kwargs or (settings.max_gen_toks and {"max_gen_toks": settings.max_gen_toks})
    prompting = settings.model_dump(include={"num_fewshot", "apply_chat_template", "fewshot_as_multiturn"})
    return EvalCard(
        str(path),
        settings.model_name,
        min(settings.limit or ALL_ROWS, ALL_ROWS),
        tuple(targets),
        settings.max_model_len,
        prompting | {"gen_kwargs": generation},
        settings.chat_template_args,
        tuple(map(str, others)),
    )


def _vllms(values: Any) -> tuple[_Settings, list[Target]]:
    card = _VllmCard.model_validate(values)
    metrics = ((task.name, metric) for task in card.tasks for metric in task.metrics)
    return card, [Target(task, each.name, each.value, each.value * (1 - card.rtol)) for task, each in metrics]


def _gaudis(card: _GaudiCard) -> tuple[_Settings, list[Target]]:
    metric = card.metrics
    return card.model_card, [Target(card.model_card.tasks, metric.name, metric.value, metric.value - _GAUDI_FALL)]
