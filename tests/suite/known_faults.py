"""Faults that a declaration of a small numerical error must not excuse."""

import contextlib

import torch

from gaudi_models.runtime.backends.base import Backend
from tests.faults import cache_never_reused, scale_six_percent_off, stop_token_missed, wrapping


def attention_is_nan():
    return wrapping(Backend, "attend", lambda original, *args: original(*args) * torch.nan)


def attention_is_noise():
    return wrapping(Backend, "attend", lambda original, *args: torch.randn_like(original(*args)) * 10)


@contextlib.contextmanager
def scale_off_and_cache_never_reused():
    with scale_six_percent_off(), cache_never_reused():
        yield


@contextlib.contextmanager
def scale_off_and_stop_token_missed():
    with scale_six_percent_off(), stop_token_missed():
        yield
