"""`torch.compile(backend="hpu_backend")`: a region is one launch, compiled anew for each set of shapes."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from gaudi_models.runtime.emulator.calls import survey
from gaudi_models.runtime.emulator.card import CARD, CardError
from gaudi_models.runtime.emulator.placement import HPU, on_card

_OPTIONS = {"keep_input_mutations", "force_static_compile"}


class _Blank(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def like(cls, tensor: torch.Tensor) -> "_Blank":
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def make(self) -> torch.Tensor:
        blank = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        blank.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        return blank


def _on_the_card(argument: Any) -> Any:
    return HPU if isinstance(argument, torch.device) else argument


def hpu_backend(
    region: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    if CARD.lazy:
        raise CardError("hpu_backend needs eager mode (PT_HPU_LAZY_MODE=0)")
    if unknown := sorted((options or {}).keys() - _OPTIONS):
        raise CardError(f"hpu_backend has no option {unknown[0]}")
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    if any(map(on_card, tensors)) or not tensors:
        # While tracing, a card tensor's device reads as the CPU. A tensor made with no device stays on the host.
        for node in region.graph.nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), _on_the_card)
        region.recompile()
    code = region.code
    results: dict[Hashable, list[Any]] = {}  # of the shapes that were compiled and not launched

    def run(*args: Any) -> Any:
        with torch._C.DisableTorchFunction():
            CARD.launch((code, shapes := survey(args, [])))
        CARD.in_region = True
        try:
            if CARD.only_compiles and shapes in results:  # A card gives garbage, so all layers but one are spared.
                return [each.make() if isinstance(each, _Blank) else each for each in results[shapes]]
            found = region.forward(*args)
            if CARD.only_compiles:
                results[shapes] = [_Blank.like(each) if isinstance(each, torch.Tensor) else each for each in found]
            return found
        finally:
            CARD.in_region = False

    return run
