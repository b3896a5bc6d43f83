"""Whether a host can hold a case at all, judged from the config so that no weights are fetched in vain."""

import psutil
import torch

from gaudi_models.base.options import EMULATED, EMULATED_CARDS, RunOptions
from gaudi_models.devices.choosing import SmallHostError, card_memories
from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.models.config import ModelConfig
from gaudi_models.runtime.models.decoder import Decoder

_HEADROOM = 1.1  # caches, activations and graphs, for the suite's short requests


def _weight_count(config: ModelConfig) -> int:
    values = sum(parameter.numel() for parameter in Decoder(config).parameters())
    return values - config.tie_embeddings * config.vocab_size * config.hidden_size


def require_memory(name: str, checkpoint: Checkpoint, options: RunOptions, ranks: int) -> None:
    bits = 8 if options.quantizes else _gptq_bits(checkpoint) or 8 * getattr(torch, options.dtype).itemsize
    needed = _HEADROOM * _weight_count(DecoderCheckpoint(checkpoint.folder).config) * bits / 8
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


def _gptq_bits(checkpoint: Checkpoint) -> int | None:
    try:
        return checkpoint.gptq.bits if checkpoint.gptq else None
    except CheckpointError:  # the weights have not been fetched
        bits = (checkpoint.settings.get("quantization_config") or {}).get("bits")
        return bits if isinstance(bits, int) else None
