"""What the ranks do for a training case: a training loop as a user of the Python API writes it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed
from safetensors.torch import save_file
from torch import Tensor

from gaudi_models.api.model import CausalLM
from gaudi_models.engines.measures import Recipe
from gaudi_models.engines.workers.jobs import Setup, loaded
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.opening import open_backend
from gaudi_models.runtime.parallel.group import RankGroup, join_ranks, start_deepspeed
from gaudi_models.runtime.training.losses import IGNORED


@dataclass(frozen=True)
class Way:
    zero_stage: int  # 0: without DeepSpeed's engine
    ulysses: bool  # if not, the ranks share out the rows
    checkpointing: bool


def train(setup: Setup, recipe: Recipe, way: Way, path: str) -> tuple[str, list[float]]:
    """The device and the losses. The first step's gradients go to the named file."""
    loaded.drop()
    checkpoint, backend = DecoderCheckpoint(Path(setup.folder)), open_backend(setup.options)
    checkpoint.override({"attention_dropout": 0.0, "resid_pdrop": 0.0, "router_jitter_noise": 0.0, "fused_qkv": False})
    group, model = join_ranks(backend), CausalLM(checkpoint, backend, RankGroup()).train()
    if way.checkpointing:
        model.gradient_checkpointing_enable()
    if way.ulysses:
        model.enable_sequence_parallel()
    optimizer = torch.optim.AdamW(model.parameters(), recipe.learning_rate)
    if way.zero_stage:
        start_deepspeed(backend, group.rank, group.size)
    stepper = _Zero(model, optimizer, way.zero_stage) if way.zero_stage else _Plain(model, optimizer)
    losses = []
    for step in range(recipe.steps):
        batch = {name: torch.tensor(rows) for name, rows in vars(recipe.batches[step % len(recipe.batches)]).items()}
        if not way.ulysses and group.size > 1:
            labelled = (batch["labels"][:, 1:] != IGNORED).sum()
            batch = {name: rows[group.rank :: group.size] for name, rows in batch.items()}
            batch["num_items_in_batch"] = labelled / group.size
        loss = stepper.model(**batch, output_router_logits=recipe.router_loss).loss
        stepper.backward(loss)
        if step == 0:
            gradients = {name: stepper.gradient(each).cpu().contiguous() for name, each in model.named_parameters()}
            if group.rank == 0:
                save_file({f"{place:05} {name}": gradients[name] for place, name in enumerate(gradients)}, path)
        stepper.step()
        backend.flush()
        losses.append((loss if way.ulysses else _mean_over_ranks(loss.detach())).item())
    stepper.close()
    return backend.describe(), losses


def _mean_over_ranks(x: Tensor) -> Tensor:
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(x)
        x /= torch.distributed.get_world_size()
    return x


class _Plain:
    def __init__(self, model: Any, optimizer: torch.optim.Optimizer) -> None:
        self.model, self._optimizer = model, optimizer

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        for weight in self.model.parameters():
            _mean_over_ranks(weight.grad)

    def gradient(self, weight: Any) -> Tensor:
        return weight.grad

    def step(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()

    def close(self) -> None:
        pass


class _Zero:
    def __init__(self, model: CausalLM, optimizer: torch.optim.Optimizer, stage: int) -> None:
        import deepspeed

        buffers = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
        zero = {"stage": stage, "stage3_param_persistence_threshold": 0} | dict.fromkeys(buffers, 100_000)
        config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0}
        config["bf16"] = {"enabled": model.dtype == torch.bfloat16}
        self.model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        self.backward, self.step, self.close = self.model.backward, self.model.step, self.model.destroy
        self.gradient = deepspeed.utils.safe_get_full_grad
