"""Building kernels.cpp for this processor, once, and calling it."""

import ctypes
import functools
import hashlib
import platform
import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from gaudi_models.base.files import locked, replacing
from gaudi_models.devices.choosing import NO_CXX, find_cxx
from gaudi_models.errors import DeviceError, GaudiModelsError
from gaudi_models.inputs.hub import cache_folder

DTYPES = (torch.float32, torch.bfloat16)
_SOURCE = Path(__file__).with_name("kernels.cpp")
_FLAGS = ("-std=c++17", "-O3", "-shared", "-fPIC", "-fopenmp", "-fno-math-errno", "-fno-trapping-math")
_AVX2 = ("-mavx2", "-mfma")
# By torch's name for what it uses here, so that ATEN_CPU_CAPABILITY limits these kernels too.
_INSTRUCTIONS = {"AVX2": _AVX2, "AVX512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq")}
_CALL_BYTES = 192


class Call:
    """A kernel with its fields, in the order of its struct. The first is the tensor that it writes."""

    def __init__(self, kernel: str, out: Tensor, *fields: Tensor | int | float | None) -> None:
        self.out, self._fields = out, fields  # The call holds only their addresses.
        words = [each.data_ptr() if isinstance(each, Tensor) else 0 if each is None else each for each in fields]
        layout = "QQ" + "".join("d" if isinstance(word, float) else "Q" for word in words)
        self.packed = struct.pack(layout, _address(kernel, out.dtype), out.data_ptr(), *words).ljust(_CALL_BYTES)

    def __call__(self) -> Tensor:
        Calls([self])()
        return self.out


class Calls:
    """They run one after the other, with no Python between them."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls, self._packed = calls, b"".join(call.packed for call in calls)

    def __call__(self) -> None:
        if library().run(self._packed, len(self._calls), torch.get_num_threads()):
            raise IndexError("a step wrote to a slot that the KV cache lacks")


@functools.cache
def library() -> ctypes.CDLL:
    if not (compiler := find_cxx()):
        raise DeviceError(NO_CXX)
    command = [compiler, *_FLAGS, *_INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), ())]
    recipe = repr((command, platform.platform(), _SOURCE.read_bytes()))
    path = cache_folder() / "kernels" / f"{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    if not path.exists():
        with locked(path):
            if not path.exists():  # Another rank may have built it meanwhile.
                _build(command, path)
    return ctypes.CDLL(str(path))


@functools.cache
def can_build() -> bool:
    try:
        return bool(library())
    except GaudiModelsError:
        return False


def _build(command: list[str], path: Path) -> None:
    with replacing(path) as partial:
        done = subprocess.run([*command, _SOURCE, "-o", partial], capture_output=True, text=True, check=False)
        if done.returncode:
            raise DeviceError(f"{command[0]} cannot build kernels that need C++17 and OpenMP:\n{done.stderr}")


@functools.cache
def _address(kernel: str, dtype: torch.dtype) -> int | None:
    return ctypes.cast(library()[f"{kernel}_{str(dtype).removeprefix('torch.')}"], ctypes.c_void_p).value
