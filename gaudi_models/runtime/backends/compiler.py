"""torch.compile for the parts of one model, with a count of what was compiled."""

import types
from collections.abc import Callable
from typing import Any

import torch

# torch gives up on a function after 8 variants; every bucket may be one.
_MAX_VARIANTS = 4096


def _call(region: Callable[..., Any], *args: Any) -> Any:
    return region(*args)


class RegionCompiler:
    """Runs `region(*args)` compiled. Layers that are alike share their code, so depth costs no compile time."""

    def __init__(self, backend: str, static: bool, options: dict[str, Any] | None = None) -> None:
        self.graph_count = 0
        self._static = static
        compile_graph = torch._dynamo.lookup_backend(backend)
        keywords = {"options": options} if options else {}

        def counting(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            self.graph_count += 1
            return compile_graph(graph, inputs, **keywords)

        config = torch._dynamo.config
        config.cache_size_limit = max(config.cache_size_limit, _MAX_VARIANTS)
        config.accumulated_cache_size_limit = max(config.accumulated_cache_size_limit, _MAX_VARIANTS)
        # torch keeps compiled code per code object: a private copy keeps models apart.
        entry = types.FunctionType(_call.__code__.replace(), globals())
        # On a Gaudi host transformers replaces torch.compile, and its own would drop our backend.
        self.run = torch._dynamo.optimize(counting, nopython=True, dynamic=False)(entry)

    def mark_length(self, tensor: torch.Tensor, dim: int) -> None:
        """This axis changes from bucket to bucket; one compilation may serve them all."""
        if not self._static and tensor.shape[dim] > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
