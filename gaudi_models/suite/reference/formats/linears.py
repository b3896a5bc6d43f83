"""Fitting the packed linears of GPTQ and AWQ back into the modules that they were made from."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from torch import Tensor, nn

from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.reference.formats.encoded import Encoded


def tail(name: str) -> str:
    """Returns a module's path from its list of layers on, since transformers renames what comes before."""
    return found[0] if (found := re.search(r"\w+\.\d+\..*", name)) else name.rpartition(".")[2]


def layer_of(name: str) -> int | None:
    return int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else None


class Linears:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.packed = [name.removesuffix(".qweight") for name in checkpoint.tensor_files if name.endswith(".qweight")]
        self._modules: dict[str, list[nn.Module]] = defaultdict(list)
        for name, module in checkpoint.architecture.skeleton.named_modules():
            self._modules[tail(name)].append(module)

    def encoded(self, name: str, parts: Iterable[str], values: int, decode: Callable[[], Tensor]) -> Encoded:
        """`decode` returns [out, in]."""
        from transformers.pytorch_utils import Conv1D

        checkpoint, modules = self._checkpoint, self._modules[tail(name)]
        stored = [f"{name}.{part}" for part in parts]
        # Old packers give every linear a bias of zeros. Stacked experts have no module here.
        has_place = (
            all(getattr(each, "bias", None) is not None for each in modules) if modules else "expert" not in name
        )
        if not has_place and f"{name}.bias" in checkpoint.tensor_files and not checkpoint.read(f"{name}.bias").any():
            stored.append(f"{name}.bias")
        transposed = any(isinstance(each, Conv1D) for each in modules)  # GPT-2 keeps [in, out].
        return Encoded(f"{name}.weight", tuple(stored), 4 * values, (lambda: decode().T) if transposed else decode)
