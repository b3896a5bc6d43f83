"""What the ranks do for a ticket: hold each call of a fused op to plain fp32, and save the first that is wrong."""

import contextlib
import inspect
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor

from gaudi_models.base.request import Request
from gaudi_models.engines.protocol import NATIVE, Engine
from gaudi_models.engines.workers.jobs import Setup, generate_all, loaded
from gaudi_models.runtime.opening import open_backend
from gaudi_models.triage.ticket.reproduce import KERNELS, error_and_limit, replay, with_tensors

FORMAT = {"format": "gaudi-models/call", "version": "1"}


@dataclass(frozen=True)
class WrongCall:
    kernel: str
    number: int  # of the checked calls, from 1
    arguments: list[str]
    error: float
    limit: float
    path: str
    error_alone: float = 0.0  # when it is run again from its file


@dataclass(frozen=True)
class Capture:
    device: str
    torch: str
    checked: int
    settings: dict[str, str]  # the bridge's variables, as the rank had them
    wrong: WrongCall | None


def capture(setup: Setup, requests: list[Request], folder: str) -> Capture:
    watch = _Watch(Path(folder, f"rank{os.environ['RANK']}.safetensors"))
    loaded.drop()
    open_backend(setup.options, guest=setup.engine.name != NATIVE)
    with contextlib.ExitStack() as stack:
        stack.callback(loaded.drop)  # The engine keeps some of the kernels that it was opened with.
        for name, kernel in KERNELS.items():
            with contextlib.suppress(AttributeError):  # An older release lacks some.
                place = kernel.place(name)
                stack.enter_context(patch.object(*place, _Watched(name, getattr(*place), watch)))
        device = generate_all(setup, requests, watch.armed).device
    wrong = watch.wrong and replace(watch.wrong, error_alone=replay(watch.path)[1])
    settings = {name: value for name, value in sorted(os.environ.items()) if name.startswith("PT_HPU_")}
    return Capture(device, str(torch.__version__), watch.checked, settings, wrong)


class _Watch:
    def __init__(self, path: Path) -> None:
        self.path, self.checked, self._is_armed = path, 0, False
        self.wrong: WrongCall | None = None

    @contextlib.contextmanager
    def armed(self, engine: Engine, index: int) -> Iterator[None]:
        """Warm-up's inputs are no user's, so its calls are left alone."""
        with patch.object(self, "_is_armed", True):
            yield

    def see(self, name: str, args: tuple[Any, ...], keywords: dict[str, Any], result: Any) -> None:
        if self.wrong or not self._is_armed:
            return
        try:
            bound = inspect.signature(KERNELS[name].plain).bind(*args, **keywords)
        except TypeError:  # Another engine may use a form of the kernel that has no plain one here.
            return
        self.checked += 1
        error, limit = error_and_limit(name, args, keywords, result)
        if error > limit:
            _save(self.path, name, args, keywords)
            named = dict(zip(bound.arguments, args, strict=False)) | keywords
            words = [f"{key}: {_in_words(value)}" for key, value in named.items()]
            self.wrong = WrongCall(name, self.checked, words, error, limit, str(self.path))


@dataclass(frozen=True)
class _Watched:
    name: str
    kernel: Any
    watch: _Watch

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        result = self.kernel(*args, **keywords)
        self.watch.see(self.name, args, keywords, result)
        return result

    def __getattr__(self, overload: str) -> Any:
        return getattr(self.kernel, overload)


def _save(path: Path, kernel: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}

    def kept(tensor: Tensor) -> dict[str, str]:
        tensors[key := f"tensor{len(tensors)}"] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": key}

    call = {"kernel": kernel, **with_tensors({"args": args, "keywords": keywords}, kept)}
    text = json.dumps(call, default=lambda dtype: {"torch_dtype": _named(dtype)})
    save_file(tensors, path, FORMAT | {"call": text})


def _in_words(value: Any) -> str:
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return f"{len(value)} of {_in_words(value[0])}"
    if not isinstance(value, Tensor):
        return repr(value)
    layout = "" if value.is_contiguous() else f", strides {list(value.stride())}"
    return f"{_named(value.dtype)} {list(value.shape)}{layout}"


def _named(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
