"""Faults that only a Gaudi shows. A rank enters one as `tests.hpu.faults:NAME`."""

import os
from dataclasses import replace
from unittest.mock import patch

import torch

from gaudi_models.base.options import RunOptions
from gaudi_models.runtime.backends.hpu import backend
from gaudi_models.runtime.backends.hpu.attention import FusedAttention
from gaudi_models.runtime.generation.runner import StepRunner
from gaudi_models.runtime.generation.sequences import Sequences
from gaudi_models.runtime.models import decoder
from gaudi_models.runtime.opening import open_backend
from tests.faults import wrapping


def default_softmax():
    def run(original, self, *args, **keywords):
        return original(replace(self, softmax_mode="None"), *args, **keywords)

    return wrapping(FusedAttention, "run", run)


def causal_flag_without_lengths():
    return wrapping(FusedAttention, "run", lambda original, *args, lengths=None, **rest: original(*args, **rest))


def causal_flag_in_decode():
    return wrapping(FusedAttention, "run", lambda original, *args, bias=None, **rest: original(*args, **rest))


def quirks_unknown():
    return patch.object(backend, "quirks_of", lambda *_: frozenset())


def mask_built_on_the_host():
    def visible_keys(original, slots, span, padding, *rest):
        return original(slots.cpu(), span, padding.cpu(), *rest)

    return wrapping(decoder, "visible_keys", visible_keys)


def position_read_in_the_step():
    def steps(original, self, inputs, *rest):
        inputs.last.item()
        return original(self, inputs, *rest)

    return wrapping(decoder.Decoder, "_steps", steps)


def position_read_between_steps():
    def decode(original, self, inputs, *rest):
        inputs.last.item()
        return original(self, inputs, *rest)

    return wrapping(StepRunner, "decode", decode)


def graph_output_kept():
    def run(original, self, step, inputs, key, capture):
        original(self, step, inputs, key, capture)
        return self._graphs[key, tuple(inputs.tokens.shape)](*inputs)

    return wrapping(StepRunner, "_run", run)


def a_shape_for_each_prompt():
    def start(original, self):
        torch.zeros(int(self.inputs.padding.sum()) + 1, device="hpu")
        return original(self)

    return wrapping(Sequences, "start", start)


def lazy_collectives_off():
    def load(original):
        with patch.dict(os.environ, PT_HPU_ENABLE_LAZY_COLLECTIVES="false"):
            return original()

    return wrapping(backend, "Bridge", load)


def _a_quarter_too_large(op):
    open_backend(RunOptions(device="hpu-emulated"))  # The ops exist once the card is open.
    return wrapping(torch.ops.hpu, op, lambda original, *args: original(*args) * 1.25)


def kernel_of_experts_off():
    return _a_quarter_too_large("mixture_of_experts")


def kernel_of_fp8_off():
    return _a_quarter_too_large("fp8_gemm_v2")
