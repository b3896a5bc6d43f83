"""Changes that a user makes to a checkpoint."""

from safetensors.torch import load_file, save_file


def edit_middle_rows(folder):
    """Of an unsharded tiny checkpoint's embedding, which the two ends of the tensor do not show."""
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][66:90] *= -1
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
