"""Faults to plant from outside the model code. A rank enters one as `tests.faults:NAME`."""

import contextlib
from dataclasses import replace
from unittest.mock import patch

import torch

from gaudi_models.engines.workers import jobs
from gaudi_models.runtime.backends.attention import eager_attention
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.hpu.attention import FusedAttention
from gaudi_models.runtime.generation import generator, rows, runner
from gaudi_models.runtime.generation.sampling import Sampler
from gaudi_models.runtime.layers import attention
from gaudi_models.runtime.parallel.group import RankGroup


def wrapping(owner, name, wrapper):
    """`wrapper` gets the original function first."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **keywords: wrapper(original, *args, **keywords))


@contextlib.contextmanager
def wrapping_attention(attend):
    """Plain attention, and a Gaudi's fused kernel too. Each call takes one of the two."""
    with wrapping(Backend, "attend", attend), wrapping(FusedAttention, "__call__", attend):
        yield


def scores_rounded_to_bf16():
    def attend(self, q, k, v, visibility, scoring):
        return eager_attention(q, k, v, visibility.mask, scoring, fp32=False)

    return patch.object(Backend, "attend", attend)


def causal_flag_forgets_padding():
    def attend(original, self, q, k, v, visibility, scoring):
        return original(self, q, k, v, replace(visibility, padding=visibility.padding * 0), scoring)

    return wrapping_attention(attend)


def scale_six_percent_off():
    def build(original, self, config):
        original(self, config)
        self.scale *= 1.06

    return wrapping(attention.Attention, "__init__", build)


def norm_epsilon_doubled():
    return wrapping(
        Backend, "rms_norm", lambda original, self, x, w, eps, offset: original(self, x, w, 2 * eps, offset)
    )


def stop_token_missed():
    return wrapping(rows.Rows, "__init__", lambda original, self, size, *_: original(self, size, ()))


def cache_never_reused():
    def empty_cache(original, self, batch_size, capacity):
        self._kept.clear()
        return original(self, batch_size, capacity)

    return wrapping(runner.StepRunner, "empty_cache", empty_cache)


def warm_up_skipped():
    return patch.object(generator.Generator, "warm_up", lambda *args: None)


def needless_collective():
    def total(original, self, partial):
        original(self, torch.zeros_like(partial))
        return original(self, partial)

    return wrapping(RankGroup, "sum", total)


def sampler_too_cold():
    return wrapping(Sampler, "__call__", lambda original, self, logits: original(self, logits * 1.5))


def generation_prompt_missing():
    return patch.object(
        jobs, "render_chat", lambda tokenizer, chat: tokenizer.apply_chat_template(chat, tokenize=False)
    )


def bos_missing():
    from gaudi_models.engines.evaluation import GaudiModelsLM

    return wrapping(GaudiModelsLM, "tok_encode", lambda original, self, text, **_: original(self, text, False))


def layer_raises():
    return patch.object(Backend, "rotate", side_effect=RuntimeError("planted"))
