"""Choosing and counting devices without opening one, and before torch is imported."""

import functools
import os
import shutil
import subprocess
import sys

from gaudi_models.base.options import EMULATED, EMULATED_CARD_COUNT, GAUDI_DEVICES
from gaudi_models.devices.cards import VISIBLE_VARIABLE, require_cards, too_few_cards, visible_modules
from gaudi_models.devices.locks import CardLocks
from gaudi_models.devices.mode import mode_environment, why_unusable
from gaudi_models.errors import DeviceError

DEVICES = ("auto", "cpu", "cuda", *GAUDI_DEVICES)
NO_CXX = "graphs and --torch_compile need a C++ compiler on a CPU: install g++, or set CXX"
_ASK_TORCH = (
    "import torch; gpus = range(torch.cuda.device_count()); "
    "print('\\nGPUs', *(torch.cuda.get_device_properties(index).total_memory for index in gpus))"
)


class SmallHostError(DeviceError):
    """The devices answer, and are too few or too small, or their software lacks the mode."""


def resolve_device(name: str) -> str:
    """A host with Gaudi's tools means hpu even if its cards are broken: a nightly must not pass on the CPU."""
    if name != "auto":
        return name
    if shutil.which("hl-smi"):
        return "hpu"
    return "cuda" if shutil.which("nvidia-smi") and device_count("cuda") else "cpu"


@functools.cache
def card_memories(device: str) -> list[int]:
    """Bytes, for each card of a real accelerator."""
    if device == "hpu":
        try:
            return [card.memory for card in require_cards()]
        except DeviceError as error:
            raise DeviceError(f"--device hpu: {error}. With no card, use --device {EMULATED}") from error
    # Asked of another process, so that this one never holds a card.
    answer = subprocess.run([sys.executable, "-c", _ASK_TORCH], capture_output=True, text=True, check=False)
    return [] if answer.returncode else [int(word) for word in answer.stdout.rpartition("GPUs")[2].split()]


def emulated_card_count() -> int:
    return len(visible_modules() or range(EMULATED_CARD_COUNT))


def device_count(device: str) -> int | None:
    """None where any number of ranks may share the host."""
    if device == EMULATED:
        return emulated_card_count()
    return None if device == "cpu" else len(card_memories(device))


def require_devices(device: str, ranks: int, hpu_mode: str = "") -> None:
    count = device_count(device)
    if count is not None and count < ranks:
        kind = SmallHostError if count else DeviceError  # with no card at all, the driver has failed
        raise kind(f"--device {device}: {ranks} needed, and this host has {count}")
    if reason := why_unusable(device, hpu_mode):
        raise SmallHostError(reason)


def require_expected(device: str, cards: int) -> None:
    """Fewer cards than a run expects is a fault of the host, and excuses no case."""
    if cards and (count := device_count(device)) is not None and count < cards:
        raise too_few_cards(cards, count)


def find_cxx() -> str | None:
    """The compiler that torch.compile would call. It builds our own kernels too."""
    return shutil.which(os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++"))


class Reservation:
    """The devices of `ranks` processes, held until `close`, and the variables that those processes need."""

    def __init__(self, device: str, ranks: int, hpu_mode: str, launched_rank: int | None = None) -> None:
        """Under a launcher each rank reserves for itself: one card, the one at its `launched_rank`."""
        self.environment = mode_environment(hpu_mode) if device in GAUDI_DEVICES else {}
        self._locks = None
        if device == EMULATED:
            self.environment["PT_HPU_AUTOLOAD"] = "0"  # or a Gaudi host would load the real plugin
        elif device == "hpu":
            modules = [card.module for card in require_cards()]
            mine = modules if launched_rank is None else modules[launched_rank : launched_rank + 1]
            self._locks = CardLocks(mine, ranks)
            visible = self._locks.modules if launched_rank is None else modules
            self.environment[VISIBLE_VARIABLE] = ",".join(map(str, visible))

    def close(self) -> None:
        if self._locks:
            self._locks.close()
