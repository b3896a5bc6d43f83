"""Faults from the public record, put back from outside the model code. tests/faults.py has the others."""

from dataclasses import replace
from unittest.mock import patch

import torch

from gaudi_models.base import buckets
from gaudi_models.runtime import cache
from gaudi_models.runtime.generation import generator, rows, runner, sampling
from gaudi_models.runtime.layers import rope
from gaudi_models.runtime.models import decoder
from gaudi_models.runtime.parallel import plan
from tests.faults import wrapping, wrapping_attention


def decode_softmax_with_a_constant_maximum():
    def attend(original, self, q, k, v, visibility, scoring):
        if q.shape[2] > 1:
            return original(self, q, k, v, visibility, scoring)
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for each in (k, v))
        powers = (q.float() @ k.mT * scoring.scale - 10).exp() * visibility.mask
        return (powers / powers.sum(-1, keepdim=True) @ v).to(q.dtype)

    return wrapping_attention(attend)


def scale_applied_twice():
    def attend(original, self, q, k, v, visibility, scoring):
        return original(self, q * scoring.scale, k, v, visibility, scoring)

    return wrapping_attention(attend)


def flash_scale_six_percent_off():
    def attend(original, self, q, k, v, visibility, scoring):
        scale = scoring.scale * (1 if getattr(self, "attention_path", "fused") == "eager" else 1.06)
        return original(self, q, k, v, visibility, scoring._replace(scale=scale))

    return wrapping_attention(attend)


def no_causal_mask_outside_generate():
    def visible_keys(original, slots, span, padding, *rest):
        return original(torch.full_like(slots, span - 1), span, padding, None, False)

    def score(original, *args):
        with wrapping(decoder, "visible_keys", visible_keys):
            return original(*args)

    return wrapping(runner.StepRunner, "score", score)


def window_ignored():
    def visible_keys(original, slots, span, padding, window, causal_flag):
        return original(slots, span, padding, None, causal_flag)

    return wrapping(decoder, "visible_keys", visible_keys)


def one_unused_slot_visible():
    def visible_keys(original, slots, *rest):
        found = original(slots, *rest)
        return replace(found, mask=found.mask | (found.span == slots + 1)) if len(slots) == 1 else found

    return wrapping(decoder, "visible_keys", visible_keys)


def growing_the_rope_table_crashes():
    def generate(original, self, request, *rest):
        if request.prompt_width + request.max_new_tokens > self.model.config.max_positions:
            rope.Rotary.max_position_embeddings  # noqa: B018  an attribute that is gone
        return original(self, request, *rest)

    return wrapping(generator.Generator, "generate", generate)


def reused_cache_not_cleared():
    def clear(original, self):
        if not getattr(self, "used", False):
            original(self)
        self.used = True

    return wrapping(cache.KVCache, "clear", clear)


def prefill_over_the_output_slots():
    def plan_shapes(*args):
        shapes = buckets.plan_shapes(*args)
        return replace(shapes, prefill_width=shapes.total) if args[1].reuse_cache else shapes

    return patch.object(generator, "plan_shapes", plan_shapes)


def warm_up_skips_the_samplers():
    return wrapping(generator.Generator, "warm_up", lambda original, self, envelope, _: original(self, envelope))


def warm_up_stops_below_the_top_bucket():
    def generate(original, self, request, *rest):
        return original(self, replace(request, max_new_tokens=min(3, request.max_new_tokens)), *rest)

    def warm_up(original, *args):
        with wrapping(generator.Generator, "generate", generate):
            return original(*args)

    return wrapping(generator.Generator, "warm_up", warm_up)


def logits_of_the_last_position_only():
    def prefill(original, self, inputs, *rest):
        if not self.options.trim_logits:
            inputs = inputs._replace(last=torch.full_like(inputs.last, inputs.tokens.shape[1] - 1))
        return original(self, inputs, *rest)

    return wrapping(runner.StepRunner, "prefill", prefill)


def eos_sought_in_the_last_slot():
    """That slot holds padding until the last step."""

    def generate(original, self, request, *rest):
        def read(original, self):
            original(self)
            self.stopped[:] = [request.pad_token_id in request.stop_token_ids] * len(self.stopped)

        with wrapping(rows.Rows, "read", read):
            return original(self, request, *rest)

    return wrapping(generator.Generator, "generate", generate)


def no_eos_read_as_eos_at_zero():
    def generate(original, *args):
        done = original(*args)
        if "stop" not in done.finish_reasons:
            return done
        return replace(done, token_ids=[row if reason == "stop" else row[:1] for row, reason in done.endings])

    return wrapping(generator.Generator, "generate", generate)


def sampler_sums_in_bf16():
    """Small probabilities then vanish from the running sum, and draws beyond it fall on the last token."""

    def draw(self, logits):
        for warper in self._warpers:
            logits = warper(None, logits)
        shares = logits.softmax(-1).bfloat16()
        total, cumulative = torch.zeros_like(shares[:, 0]), []
        for share in shares.T:
            cumulative.append(total := total + share)
        draws = torch.tensor([[self._random.random()] for _ in shares])
        return (torch.stack(cumulative, 1) < draws).sum(-1).clamp(max=shares.shape[1] - 1).int()

    return patch.object(sampling.Sampler, "__call__", draw)


def bias_added_before_the_sum():
    def by_input(original, self, linear, indices):
        original(self, linear, indices)
        self.shares.pop(linear.bias, None)

    return wrapping(plan._Planner, "_by_input", by_input)


def experts_summed_twice():
    def experts(original, self, block):
        original(self, block)
        block.combine = lambda partial: self.group.sum(self.group.sum(partial))

    return wrapping(plan._Planner, "_experts", experts)


def shared_expert_whole_on_every_rank():
    def experts(original, self, block):
        original(self, block)
        for parameter in block.shared_expert.parameters():
            del self.shares[parameter]

    return wrapping(plan._Planner, "_experts", experts)


def router_split_over_ranks():
    def experts(original, self, block):
        original(self, block)
        self._by_output(block.gate, self._mine(block.gate.weight.shape[0]))

    return wrapping(plan._Planner, "_experts", experts)


def cache_sized_for_all_kv_heads():
    def allocate_cache(self, batch_size, capacity, backend):
        config = self.config
        shapes = [(config.num_kv_heads, config.head_dim)] * 2
        return cache.KVCache([backend.dtype] * config.num_layers, shapes, batch_size, capacity, backend)

    return patch.object(decoder.Decoder, "allocate_cache", allocate_cache)


def flash_without_the_soft_cap():
    def attend(original, self, q, k, v, visibility, scoring):
        cap = scoring.cap if self.attention_path == "eager" else None
        return original(self, q, k, v, visibility, scoring._replace(cap=cap))

    return wrapping_attention(attend)


def beams_keep_their_cache_rows():
    return patch.object(cache.KVCache, "reorder", lambda self, rows: None)
