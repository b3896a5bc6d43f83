"""Faults in searches, adapters and training. A rank enters one as `tests.suite.feature_faults:NAME`."""

from dataclasses import replace
from unittest.mock import patch

import torch
import torch.nn.functional as F

from gaudi_models.api import model
from gaudi_models.runtime.adapters.lora import LoraCheckpoint
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.generation import beams, contrastive, penalties, strategy
from gaudi_models.runtime.layers import attention
from gaudi_models.runtime.parallel.group import RankGroup
from gaudi_models.runtime.quant import fp8, meter
from gaudi_models.runtime.training import ulysses
from tests.faults import wrapping


def length_penalty_of_three():
    def answer(original, self, last):
        return replace(original(self, last), score=last.score / (len(self._steps) + 1) ** 3)

    return wrapping(beams._Results, "_answer", answer)


def likeness_not_normalised():
    return patch.object(contrastive, "_unit", lambda hidden: hidden.float())


def bad_words_ignored():
    def start(original, self, *args):
        original(self, *args)
        self._words = []

    return wrapping(penalties.Penalizer, "__init__", start)


def _without(name):
    return patch(f"transformers.{name}.__call__", lambda self, ids, scores: scores)


def repeated_ngrams_allowed():
    """The patch is in the ranks alone, so the reference keeps its processor."""
    return _without("NoRepeatNGramLogitsProcessor")


def typical_p_ignored():
    return _without("TypicalLogitsWarper")


def least_length_not_read():
    def read(original, settings):
        penalties = original(settings)
        return penalties and replace(penalties, min_new_tokens=0)

    return wrapping(strategy, "read_penalties", read)


def padding_measured():
    return patch.object(meter.Meter, "_is_real", lambda self, slots: (slots >= 0) | (self._padding >= 0))


def one_scale_for_all_channels():
    def weights(original, self, *args, **keywords):
        return [each._replace(scale=each.scale.max()) for each in original(self, *args, **keywords)]

    return wrapping(fp8.Fp8Pass, "_weights", weights)


def lora_scale_dropped():
    return patch.object(LoraCheckpoint, "_scale", lambda *args, **keywords: 1.0)


def virtual_tokens_left_out():
    return patch.object(attention, "_with_virtual", lambda own, given, step: own)


def parts_not_summed():
    return patch.object(RankGroup, "start_sum", lambda self, partial: lambda: partial)


def norm_has_no_gradient_through_its_mean():
    def rms_norm(self, x, weight, eps, offset):
        scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps).detach()
        return (x * scale * (weight.float() + offset)).to(x.dtype)

    return patch.object(Backend, "rms_norm", rms_norm)


def mean_of_the_ranks_mean_losses():
    def loss(logits, labels, ranks, count):
        targets = ranks.own(F.pad(labels[:, 1:], (0, 1), value=-100), -100).flatten()
        return ranks.sum(F.cross_entropy(logits.flatten(0, 1), targets)) / ranks.size

    return patch.object(model, "next_token_loss", loss)


def gradient_of_one_ranks_share():
    return patch.object(ulysses._Sum, "backward", staticmethod(lambda context, gradient: (gradient, None)))


def router_loss_without_gradient():
    return wrapping(model, "balance_loss", lambda original, *args: original(*args).detach())


def gradients_never_cleared():
    return patch.object(torch.optim.AdamW, "zero_grad", lambda self: None)
