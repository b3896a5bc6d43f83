"""Faults of quantisation, planted from outside."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

from gaudi_models.base.fp8_config import FP8_LIMITS
from gaudi_models.runtime.backends import base
from gaudi_models.runtime.backends.fp8 import Scaled
from gaudi_models.runtime.backends.hpu.backend import HpuBackend
from gaudi_models.runtime.layers import attention_core
from gaudi_models.runtime.quant.formats import gptq
from gaudi_models.runtime.quant.fp8_modules import Fp8CacheCore, Fp8Linear, Fp8MatmulCore, Quantizer
from gaudi_models.runtime.quant.scales import ACTIVATION_BACKOFF, scale_of
from tests.faults import wrapping


def flash_bypasses_fp8():
    def attend(original, self, q, k, v, visibility, scoring, backend):
        if backend.attention_path == "eager":
            return original(self, q, k, v, visibility, scoring, backend)
        pairs = ((q, self.queries), (k, self.keys), (v, self.values))
        return backend.attend(*(backend.from_fp8(Scaled(x, each.scale)) for x, each in pairs), visibility, scoring)

    return wrapping(Fp8MatmulCore, "attend", attend)


def probabilities_rounded_with_a_fixed_scale():
    """As an activation whose largest value is 1, which is how Neural Compressor treats them."""

    def attend_fp8(original, self, *args):
        scale = scale_of(torch.tensor(1.0), ACTIVATION_BACKOFF, self.options.fp8.method.activations, self.fp8_card)

        def softmax(original, *args):
            on_device = scale.to(self.device)
            return self.from_fp8(Scaled(self.to_fp8(original(*args), on_device), on_device))

        with wrapping(base, "masked_softmax", softmax):
            return original(self, *args)

    return wrapping(base.Backend, "attend_fp8", attend_fp8)


def fp8_kernel_takes_any_length():
    return patch("gaudi_models.runtime.backends.hpu.backend.MOST_FP8_KEYS", 2**30)


def cache_bypasses_fp8():
    def to_stored(self, k, v, backend):
        return k / self.keys.scale, v / self.values.scale

    return patch.multiple(Fp8CacheCore, cache_dtype=None, to_stored=to_stored)


def gaudi2_doubles_8_bit_scales():
    def pack(original, self, weight):
        doubled = weight.bits == 8 and self.fp8_card == "gaudi2"
        return original(self, replace(weight, scales=weight.scales * 2) if doubled else weight)

    return wrapping(HpuBackend, "pack", pack)


def gaudi2_taken_to_reach_448():
    return patch.dict(FP8_LIMITS, gaudi2=448.0)


def v2_zeros_read_as_v1():
    return wrapping(gptq, "zero_points", lambda original, stored, bits, version: original(stored, bits, 1))


def zero_of_zero_does_not_wrap():
    return patch.object(gptq, "zero_points", lambda stored, bits, version: (stored + (version == 1)).clamp(max=15))


def groups_taken_as_contiguous():
    return wrapping(gptq, "layer_groups", lambda original, *args: original(*args).sort().values)


def tiles_see_only_their_own_keys():
    def tiles(original, *args):
        for queries, keys, tile in original(*args):
            yield queries, keys, replace(tile, mask=tile.mask & (tile.span >= queries.start))

    return wrapping(attention_core, "tiles", tiles)


def _twice_on_both_sides(point):
    def build(original, self, name, scale):
        original(self, name, scale * (2 if name == point else 1))

    return wrapping(Quantizer, "__init__", build)


def _twice_when_rounding(point):
    """The stored scale is right, so only the numbers can tell."""

    def forward(original, self, x, backend):
        return original(self, x / 2 if self.point == point else x, backend)

    return wrapping(Quantizer, "forward", forward)


def _weight_twice(name):
    def build(original, self, stored_name, weight, *rest):
        original(self, stored_name, Scaled(weight.values, weight.scale * (2 if stored_name == name else 1)), *rest)

    return wrapping(Fp8Linear, "__init__", build)


def __getattr__(name):
    """A plant for any place, as in `twice_when_rounding__model__layers__P0__self_attn__keys`."""
    kind, _, place = name.partition("__")
    if f"_{kind}" not in globals():
        raise AttributeError(name)
    return partial(globals()[f"_{kind}"], place.replace("__P", ".").replace("__", "."))


def at(kind, place):
    words = (f"P{word}" if word.isdigit() else word for word in place.split("."))
    return f"{__name__}:{'__'.join([kind, *words])}"
