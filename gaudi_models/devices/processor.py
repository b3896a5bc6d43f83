"""The host's processor, and which of torch's libraries multiply well on it."""

import functools
import platform
from pathlib import Path


@functools.cache
def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


@functools.cache
def lacks_a_bf16_library() -> bool:
    """As on x86 before AVX-512, where torch falls back on a plain loop."""
    import torch

    return torch.backends.mkldnn.is_available() and not torch.ops.mkldnn._is_mkldnn_bf16_supported()


@functools.cache
def prefers_onednn() -> bool:
    """torch multiplies fp32 with MKL, which on AMD's processors is up to twice as slow as oneDNN."""
    import torch

    return "AMD" in processor_name() and torch.backends.mkldnn.is_available()
