"""Faults in one operation of one layer, and on one rank, for triage to find."""

import contextlib
import os
from functools import partial

import torch

from gaudi_models.engines import stock
from gaudi_models.engines.native import engine as native
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.generation import runner
from gaudi_models.runtime.layers.moe import MixtureOfExperts
from tests.faults import wrapping


def _after_loading(spoil, rank=None):
    def load(original, *args):
        model = original(*args)
        if rank in (None, int(os.environ["RANK"])):
            spoil(model)
        return model

    return wrapping(native, "load_decoder", load)


def _scaled(weight, factor, rank=None):
    return _after_loading(lambda model: model.get_parameter(weight).mul_(factor), rank)


def _attribute(module, **values):
    return _after_loading(lambda model: vars(model.get_submodule(module)).update(values))


up_proj_of_layer_1_on_rank_1 = partial(_scaled, "layers.1.mlp.up_proj.weight", 1.5, rank=1)
shared_key_head_on_rank_1 = partial(_scaled, "layers.1.self_attn.k_proj.weight", -1, rank=1)
routed_experts_of_layer_2 = partial(_scaled, "layers.2.mlp.experts.down_proj", 2)
o_proj_of_layer_1 = partial(_scaled, "layers.1.self_attn.o_proj.weight", 1.5)
head_too_large = partial(_scaled, "lm_head.weight", 1.5)
routing_normalised_in_layer_2 = partial(_attribute, "layers.2.mlp", normalize_weights=True)
relu_in_layer_1 = partial(_attribute, "layers.1.mlp", activation="relu")
epsilon_of_layer_1 = partial(_attribute, "layers.1.post_attention_layernorm", eps=0.1)
scale_of_layer_17 = partial(_attribute, "layers.17.self_attn", scale=1.0)


def rope_turns_backwards():
    return wrapping(Backend, "rotate", lambda original, self, x, cos, sin: original(self, x, cos, -sin))


def values_halved_in_the_kernel():
    return wrapping(Backend, "attend", lambda original, self, q, k, v, *rest: original(self, q, k, v / 2, *rest))


def worst_experts_chosen():
    def route(self, tokens, backend):
        weights, chosen = self.gate(tokens, backend).float().softmax(-1).topk(self.experts_per_token, largest=False)
        return chosen, weights

    return wrapping(MixtureOfExperts, "route", lambda _, *args: route(*args))


def graph_replays_a_stale_position():
    def decode(original, self, inputs, *rest):
        return original(self, inputs._replace(last=inputs.last - 1) if self.options.graphs else inputs, *rest)

    return wrapping(runner.StepRunner, "decode", decode)


def earlier_request_leaks():
    """Every request after one with another first prompt is wrong."""

    def observe(original, self, forced):
        first = vars(self).setdefault("first_prompt", forced.request.prompts[0])
        wrong = wrapping(Backend, "rotate", lambda _, self, x, cos, sin: x)
        with contextlib.nullcontext() if first == forced.request.prompts[0] else wrong:
            return original(self, forced)

    return wrapping(native.NativeEngine, "observe", observe)


def in_stock(spoil):
    """`spoil` gets the model that the transformers engine has loaded."""

    def load(original, *args):
        model = original(*args)
        with torch.no_grad():
            spoil(model)
        return model

    return wrapping(stock.StockEngine, "load", load)


def _in_stock_layer(layer, module, spoil):
    def find(model):
        names = (name for name, _ in model.named_modules() if "vision" not in name)
        return model.get_submodule(next(name for name in names if name.endswith(f".{layer}.{module}")))

    return in_stock(lambda model: spoil(find(model)))


def _doubled(name):
    return lambda module: setattr(module, name, 2 * getattr(module, name))


def _forgets_in_decode(mixer):
    """The state decays at once in a step of one token, and as it should in prefill."""
    right = mixer.A_log.clone()

    def before(_, args, keywords):
        tokens = (args[0] if args else keywords["hidden_states"]).shape[1]
        mixer.A_log.copy_(right + 8 if tokens == 1 else right)

    mixer.register_forward_pre_hook(before, with_kwargs=True)


stock_scale_of_layer_1 = partial(_in_stock_layer, 1, "self_attn", _doubled("scaling"))
fused_qkv_of_layer_1 = partial(_in_stock_layer, 1, "attn.c_attn", lambda linear: linear.weight[:, -16:].neg_())
key_norm_of_layer_1 = partial(_in_stock_layer, 1, "self_attn.k_norm", lambda norm: norm.weight.sub_(1))
routed_scale_of_layer_1 = partial(_in_stock_layer, 1, "mlp.gate", _doubled("routed_scaling_factor"))
high_sinks_in_layer_1 = partial(_in_stock_layer, 1, "self_attn", lambda attention: attention.sinks.add_(5))
state_lost_in_layer_0 = partial(_in_stock_layer, 0, "mamba", _forgets_in_decode)


def plug_in_scale_of_layer_1():
    import plugin_engine

    def build(original, self, folder):
        original(self, folder)
        self.model.model.layers[1].self_attn.scaling *= 2

    return wrapping(plugin_engine.UncachedEngine, "__init__", build)


def nan_in(folder, name):
    from safetensors.torch import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    weights[name] = weights[name].clone().index_fill(0, torch.tensor([0]), float("nan"))
    save_file(weights, folder / "model.safetensors")
