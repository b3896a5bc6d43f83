"""Everything that the backend does differently by software release or card generation."""

import enum
import re
from typing import NamedTuple


class Quirk(enum.Enum):
    NO_FUSED_ATTENTION = "FusedSDPA is not supported, so attention is plain torch"
    NO_FP32_SOFTMAX = "FusedSDPA has no fp32 softmax, so bf16 attention is plain torch"
    NO_LENGTHS_WITH_FP32_SOFTMAX = "the fp32 softmax is wrong with valid lengths, so padding is moved to the right"
    NO_FUSED_EXPERTS = "the fused experts op is not supported, so experts are plain torch"
    EAGER_EXPERTS_RUN_ALL = "the fused experts op runs every expert in eager mode, so experts are plain torch there"
    NO_FP16_KERNELS = "FusedSDPA is not known to take float16, so attention is plain torch"
    NO_INT4 = "convert_from_uint4 is not supported, so 4-bit weights are unpacked by plain torch"


class _Row(NamedTuple):
    quirk: Quirk
    before: tuple[int, ...] = ()  # the first release without it
    generation: str = ""


_TABLE = (
    # The bridge's own tests skip these ops on the first Gaudi.
    _Row(Quirk.NO_FUSED_ATTENTION, generation="GAUDI"),
    _Row(Quirk.NO_FUSED_EXPERTS, generation="GAUDI"),
    _Row(Quirk.NO_INT4, generation="GAUDI"),
    # 1.19 takes the word "fp32" and ignores it. HabanaAI/vllm-hpu-extension#113 dates the mode to 1.20.
    _Row(Quirk.NO_FP32_SOFTMAX, before=(1, 20)),
    # HabanaAI/vllm-hpu-extension#113 and #130. On 1.22, optimum-habana passes both.
    _Row(Quirk.NO_LENGTHS_WITH_FP32_SOFTMAX, before=(1, 22)),
    # 1.19 is the only bridge whose source was read; the op may be absent earlier, and later ones may do better.
    _Row(Quirk.NO_FUSED_EXPERTS, before=(1, 19)),
    _Row(Quirk.EAGER_EXPERTS_RUN_ALL, before=(1, 20)),
)


def release_number(release: str | None) -> tuple[int, ...]:
    """Major and minor. A release that cannot be read counts as the oldest, which makes every choice the safe one."""
    found = re.match(r"(\d+)\.(\d+)", release or "")
    return (int(found[1]), int(found[2])) if found else (0, 0)


def quirks_of(release: str | None, generation: str) -> frozenset[Quirk]:
    number = release_number(release)
    return frozenset(row.quirk for row in _TABLE if number < row.before or generation == row.generation)
