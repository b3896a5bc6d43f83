"""Choosing and counting devices without opening one, and before torch is imported."""

import functools
import shutil
import subprocess
import sys

from gaudi_models.errors import DeviceError

DEVICES = ("auto", "cpu", "cuda", "hpu")


def resolve_device(name: str) -> str:
    if name != "auto":
        return name
    return "cuda" if shutil.which("nvidia-smi") and device_count("cuda") else "cpu"


@functools.cache
def device_count(device: str) -> int | None:
    """None where any number of ranks may share the host."""
    if device == "cpu":
        return None
    # Asked of another process, so that this one never holds a card.
    code = "import torch; print(torch.cuda.device_count())"
    answer = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    return int(answer.stdout.split()[-1]) if answer.returncode == 0 and device == "cuda" else 0


def require_devices(device: str, ranks: int) -> None:
    count = device_count(device)
    if count is not None and count < ranks:
        raise DeviceError(f"--device {device}: {ranks} needed, and this host has {count}")
