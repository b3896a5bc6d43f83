"""Recognising how a checkpoint was quantised."""

from gaudi_models.inputs.checkpoint import Checkpoint


def quantization_of(checkpoint: Checkpoint) -> str:
    """Returns the format's short name, which stored costs carry. It is empty for plain weights."""
    return "gptq" if checkpoint.gptq else ""
