"""Faults that fire only on an input of some size, and faults of the sampler."""

from dataclasses import replace

import torch

from gaudi_models.runtime.generation import generator, sampling
from gaudi_models.runtime.generation.sequences import Sequences
from gaudi_models.runtime.models.decoder import Decoder
from tests.faults import wrapping


def rows_wrap_after_32():
    def extend(original, self, tokens):
        return original(self, tokens[torch.arange(len(tokens)) % 32])

    return wrapping(Sequences, "extend", extend)


def the_129th_step_reads_token_0():
    def extend(original, self, tokens):
        self.steps = getattr(self, "steps", 1) + 1
        return original(self, tokens * (self.steps != 129))

    return wrapping(Sequences, "extend", extend)


def token_ids_in_16_bits():
    return wrapping(Sequences, "extend", lambda original, self, tokens: original(self, tokens & 0xFFFF))


def padding_found_by_its_id():
    def start(original, self, request, *more):
        original(self, request, *more)
        padding = (self.inputs.tokens[:, : request.prompt_width - 1] == request.pad_token_id).sum(1)
        self.inputs = self.inputs._replace(padding=padding.to(self.inputs.padding.dtype))

    return wrapping(Sequences, "__init__", start)


def _scaled(part, layer, factor):
    def build(original, self, *args, **keywords):
        original(self, *args, **keywords)
        getattr(self.layers[layer], part).register_forward_hook(lambda _, __, output: output * factor)

    return wrapping(Decoder, "__init__", build)


def mlp_1_three_percent_large():
    return _scaled("mlp", 1, 1.03)


def attention_0_two_percent_small():
    return _scaled("self_attn", 0, 0.98)


def _sampling_with(change):
    return wrapping(generator, "Sampler", lambda original, asked, *more: original(change(asked), *more))


def top_k_ignored():
    return _sampling_with(lambda asked: replace(asked, top_k=None))


def top_p_ignored():
    return _sampling_with(lambda asked: replace(asked, top_p=1.0))


def min_p_ignored():
    return _sampling_with(lambda asked: replace(asked, min_p=0.0))


def temperature_three_percent_high():
    return _sampling_with(lambda asked: replace(asked, temperature=asked.temperature * 1.03))


def temperature_last():
    def warpers(original, *args):
        found = list(original(*args))
        return found[1:] + found[:1]

    return wrapping(sampling, "warpers", warpers)


def penalty_after_the_filters():
    def build(original, request, sequences, penalize, backend, ends, choose):
        if not (request.sampling and request.penalties):
            return original(request, sequences, penalize, backend, ends, choose)
        choose._warpers.append(lambda _, scores: penalize(scores))

        def unchanged(scores):
            return scores

        unchanged.note = penalize.note
        return original(request, sequences, unchanged, backend, ends, choose)

    return wrapping(generator, "TokenByToken", build)
