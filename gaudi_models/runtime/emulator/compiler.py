"""`torch.compile(backend="hpu_backend")`: a region is one launch, compiled anew for each set of shapes."""

from collections.abc import Callable
from typing import Any

import torch

from gaudi_models.runtime.emulator.calls import survey
from gaudi_models.runtime.emulator.card import CARD, CardError
from gaudi_models.runtime.emulator.placement import HPU, on_card

_OPTIONS = {"keep_input_mutations", "force_static_compile"}


def _on_the_card(argument: Any) -> Any:
    return HPU if isinstance(argument, torch.device) else argument


def hpu_backend(
    region: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    if CARD.lazy:
        raise CardError("hpu_backend needs eager mode (PT_HPU_LAZY_MODE=0)")
    if unknown := sorted((options or {}).keys() - _OPTIONS):
        raise CardError(f"hpu_backend has no option {unknown[0]}")
    if any(isinstance(value, torch.Tensor) and on_card(value) for value in inputs):
        # While tracing, a card tensor's device reads as the CPU. A tensor made with no device stays on the host.
        for node in region.graph.nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), _on_the_card)
        region.recompile()
    code = region.code

    def run(*args: Any) -> Any:
        with torch._C.DisableTorchFunction():
            CARD.launch((code, survey(args, [])))
        CARD.in_region = True
        try:
            return region.forward(*args)
        finally:
            CARD.in_region = False

    return run
