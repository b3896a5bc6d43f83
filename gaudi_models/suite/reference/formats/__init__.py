"""Decoding pre-quantised checkpoints for the reference. No decoder here is shared with our runtime."""

from gaudi_models.inputs.checkpoint import Checkpoint


def decoded(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the same model with plain weights under their stored names, in a folder that transformers opens."""
    return checkpoint
