"""Driving a model through a `generate` of transformers' kind. A logits processor is the only thing added."""

import importlib.metadata
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gaudi_models.base.request import Ending, Request, ending_of
from gaudi_models.engines.generation_config import generation_config
from gaudi_models.engines.protocol import Engine, ForcedRequest, GeneratedRow, Observation, Setup
from gaudi_models.engines.steps import generated_rows, observed_rows
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.parallel.group import join_ranks


class GenerateEngine(Engine):
    forces_greedy = True  # a draw cannot be both seen and replaced from a logits processor
    takes_padding = takes_min_p = True
    backend: Backend
    package: str  # the distribution under test

    def __init__(self, setup: Setup, backend: Backend) -> None:
        import transformers

        self.setup, self.options, self.backend = setup, setup.options, backend
        self.group = join_ranks(backend, deepspeed=True)
        transformers.utils.logging.disable_progress_bar()
        self.model = self.load(setup.checkpoint())

    @abstractmethod
    def load(self, checkpoint: Checkpoint) -> Any:
        """The model, on its device."""

    @abstractmethod
    def run(self, inputs: dict[str, Any], settings: dict[str, Any]) -> Tensor:
        """Calls the model's `generate`. `settings` are those of a generation config."""

    def sharded(self, model: Any, **arguments: Any) -> Any:
        import deepspeed

        tensor_parallel = {"tp_size": self.group.size}
        return deepspeed.init_inference(
            model, dtype=self.backend.dtype, tensor_parallel=tensor_parallel, **arguments
        ).module

    def describe(self) -> str:
        packages = [self.package, *(["deepspeed"] if self.group.size > 1 else [])]
        versions = " and ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
        return f"{self.backend.describe()} with {versions}"

    def generate(self, request: Request) -> list[GeneratedRow]:
        if parts := self._one_at_a_time(request):
            return [row for part in parts for row in self.generate(part)]
        return generated_rows(*self._watch(request, lambda step, scores: scores))

    def observe(self, forced: ForcedRequest) -> Observation:
        def force(step: int, scores: Tensor) -> Tensor:
            wanted = self.backend.upload(forced.tokens_at(step), torch.int64)
            return torch.full_like(scores, -torch.inf).scatter(1, wanted[:, None], 0.0)

        if parts := self._one_at_a_time(forced.request):
            rows = zip(parts, forced.token_ids, forced.watched, strict=True)
            seen = [self.observe(ForcedRequest(part, [tokens], [watched])) for part, tokens, watched in rows]
            return Observation([each.rows[0] for each in seen], max(each.steps for each in seen))
        logits, endings = self._watch(forced.request, force)
        return Observation(observed_rows(forced, logits, [step.argmax(-1) for step in logits], endings), len(logits))

    def notes(self) -> list[str]:
        return [] if self.takes_padding else ["this model takes no padding, so each row ran alone"]

    def _one_at_a_time(self, request: Request) -> list[Request]:
        """Returns a request for each row, if they need padding that the model cannot take."""
        if self.takes_padding or all(len(prompt) == request.prompt_width for prompt in request.prompts):
            return []
        sampling = request.sampling
        return [
            replace(
                request, prompts=[prompt], pad_to=0, sampling=sampling and replace(sampling, seed=sampling.seed + row)
            )
            for row, prompt in enumerate(request.prompts)
        ]

    def _watch(self, request: Request, steer: Callable[[int, Tensor], Tensor]) -> tuple[list[Tensor], list[Ending]]:
        from transformers import LogitsProcessorList

        logits: list[Tensor] = []

        def watch(input_ids: Tensor, scores: Tensor) -> Tensor:
            logits.append(scores.cpu().clone())  # a graph reuses its output
            return steer(len(logits) - 1, scores)

        width, pad = request.prompt_width, [request.pad_token_id]
        tokens = [pad * (width - len(prompt)) + prompt for prompt in request.prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in request.prompts]
        inputs = {
            "input_ids": self.backend.upload(tokens, torch.int64),
            "attention_mask": self.backend.upload(mask, torch.int64),
            "logits_processor": LogitsProcessorList([watch]),
        }
        if request.sampling:
            torch.manual_seed(request.sampling.seed)
        rows = self.run(inputs, generation_config(request)).tolist()
        return logits, [ending_of(row[width : width + len(logits)], request.stop_token_ids) for row in rows]
