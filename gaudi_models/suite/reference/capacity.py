"""Whether a host can hold a case at all, judged from the config so that no weights are fetched in vain."""

import contextlib
import json
import re

import psutil
import torch

from gaudi_models.base.options import EMULATED, EMULATED_CARDS, RunOptions
from gaudi_models.devices.choosing import SmallHostError, card_memories
from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint

_HEADROOM = 1.1  # caches, activations and graphs, for the suite's short requests


def require_memory(name: str, checkpoint: Checkpoint, options: RunOptions, ranks: int) -> None:
    bits = 8 if options.quantizes else _stored_bits(checkpoint) or 8 * getattr(torch, options.dtype).itemsize
    needed = _HEADROOM * checkpoint.architecture.weight_count * bits / 8
    on_host = options.device in ("cpu", EMULATED)
    limits = [("this host has", psutil.virtual_memory().total)] if on_host else []
    if options.device != "cpu":
        each = EMULATED_CARDS[options.emulated_card] if on_host else min(card_memories(options.device))
        limits.append((f"{ranks} of these cards hold", ranks * each))
    for holder, limit in limits:
        if needed > limit:
            raise SmallHostError(
                f"{name} needs about {needed / 2**30:.0f} GB in {options.dtype}, and {holder} {limit / 2**30:.0f}"
            )


def _stored_bits(checkpoint: Checkpoint) -> int | None:
    """Returns the fewest bits that a quantised checkpoint may take for a weight, so that no host is refused in vain."""
    with contextlib.suppress(CheckpointError):  # The weights may not have been fetched.
        if checkpoint.gptq:
            return checkpoint.gptq.bits
    if not (stated := checkpoint.settings.get("quantization_config")):
        return 8 if (checkpoint.folder / "hf_quant_config.json").is_file() else None
    widths = re.findall(r'"(?:num_|w_)?bits": (\d+)', text := json.dumps(stated).lower())
    return min(map(int, widths), default=8 if "fp8" in text else 4)
