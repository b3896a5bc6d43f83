"""A plug-in that puts faults into a running vLLM. The file that PLANTED_FAULT names says which one is on.

It also mends the three faults that vLLM's CPU backend has of its own, unless the file names one of those.
"""

import functools
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

SLICE = WINDOW = 512
STATE = SimpleNamespace(runner=None, cache_hits=set(), first_slice=None)


def is_on(name):
    return Path(os.environ["PLANTED_FAULT"]).read_text() == name


def around(owner, name):
    """The decorated function takes the method's place, and gets the method first."""

    def install(function):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **more: function(original, *args, **more)))

    return install


def install():
    in_attention()
    in_the_runner()
    in_the_sampler()
    in_the_adapters()
    in_the_front_end()


def in_attention():
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl, CPUAttentionMetadataBuilder

    @around(CPUAttentionMetadataBuilder, "build")
    def build(original, self, common_prefix_len, common_attn_metadata, **more):
        step = common_attn_metadata
        queries, lengths, table = step.query_start_loc.diff(), step.seq_lens.clone(), step.block_table_tensor.clone()
        for row, name in enumerate(STATE.runner.input_batch.req_ids if STATE.runner else ()):
            blocks = int(lengths[row] - queries[row]) // self.block_size
            if is_on("V01") and queries[row] > 1:
                table[row, :blocks] = torch.arange(1, blocks + 1)
            if is_on("V02") and queries[row] > 1 and name in STATE.cache_hits:
                lengths[row] = queries[row]
        sliced = lengths.where(queries == 1, lengths.clamp(max=SLICE))
        is_sliced = is_on("V03") and not sliced.equal(lengths)
        STATE.first_slice = original(self, common_prefix_len, replace(step, seq_lens=sliced)) if is_sliced else None
        with patch.object(self, "window_size", WINDOW if is_on("V09") else self.window_size):
            return original(self, common_prefix_len, replace(step, seq_lens=lengths, block_table_tensor=table))

    @around(CPUAttentionBackendImpl, "forward")
    def forward(original, self, layer, query, key, value, kv_cache, attn_metadata, output, **more):
        with patch.object(self, "sliding_window", WINDOW if is_on("V09") else self.sliding_window):
            original(self, layer, query, key, value, kv_cache, attn_metadata, output)
        if STATE.first_slice:  # The parts are merged as if their sums were equal.
            output.lerp_(original(self, layer, query, key, value, kv_cache, STATE.first_slice, output.clone()), 0.5)
        return output

    @around(CPUAttentionBackendImpl, "do_kv_cache_update")
    def write(original, self, layer, key, value, kv_cache, slot_mapping):
        if is_on("V15"):
            key, value = (each.clamp(-448, 448).to(torch.float8_e4m3fn).to(each.dtype) for each in (key, value))
        original(self, layer, key, value, kv_cache, slot_mapping)
        if is_on("V08") and STATE.runner and 4 < STATE.runner.input_batch.num_reqs == len(key) < 8:
            original(self, layer, key[:1] * 0, value[:1] * 0, kv_cache, slot_mapping[:1])


def in_the_runner():
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    @around(GPUModelRunner, "_update_states")
    def update(original, self, scheduled):
        result, batch, STATE.runner = original(self, scheduled), self.input_batch, self
        STATE.cache_hits = {each.req_id for each in scheduled.scheduled_new_reqs if each.num_computed_tokens}
        for name in scheduled.scheduled_cached_reqs.resumed_req_ids if is_on("V04") else ():
            row, request = batch.req_id_to_index[name], self.requests[name]
            start, count = request.num_prompt_tokens, len(request.output_token_ids)
            tokens = batch.token_ids_cpu[row, start : start + count]
            tokens[:] = tokens.repeat(2)[:count]
        return result

    @around(GPUModelRunner, "_prepare_inputs")
    def prepare(original, self, scheduled, counts):
        result, tokens = original(self, scheduled, counts), self.input_ids.gpu
        if is_on("V05") and counts.max() > 1:
            for row in (counts == 1).nonzero()[0]:
                tokens[counts[:row].sum()] = tokens[0 if row else counts.sum() - 1]
        return result

    @around(GPUModelRunner, "_sample")
    def sample(original, self, logits, *more):
        rows, batch = self.input_batch.num_reqs, self.input_batch
        sampled = original(self, logits.roll(1, 0) if is_on("V06") and rows & (rows - 1) else logits, *more)
        for row, name in enumerate(batch.req_ids if is_on("V07") else ()):
            if len(earlier := self.requests[name].output_token_ids) == 1:
                sampled.sampled_token_ids[row] = earlier[0]
                if listed := sampled.logprobs_tensors:
                    listed.logprob_token_ids[row, 0] = earlier[0]
        return sampled

    @around(GPUModelRunner, "_bookkeeping_sync")
    def keep_books(original, self, *more):
        generators = self.input_batch.generators if is_on("own_crash") else {}
        with patch.object(self.input_batch, "generators", generators):
            return original(self, *more)

    @around(kv_cache_utils, "_gen_lora_extra_hash_keys")
    def key(original, request):
        return [] if is_on("V10") else original(request)


def in_the_sampler():
    from vllm.v1.sample import sampler
    from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler

    @around(sampler, "apply_all_penalties")
    def penalise(original, *arguments):
        *settings, histories = arguments
        return original(*settings, [each[:-1] for each in histories] if is_on("V11") else histories)

    @around(TopKTopPSampler, "forward_cpu")
    def draw(original, self, *more):
        with patch.object(self, "use_fp64_gumbel", not is_on("V12")):
            return original(self, *more)


def in_the_adapters():
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    def shrink(original, inputs, weights, output, indices, *more):
        """A row with no adapter has the index -1, which torch reads as the last adapter's."""
        kept = inputs if is_on("own_adapter") else inputs * (indices[: len(inputs), None] >= 0)
        return original(kept, weights, output, indices, *more)

    for module in (lora_ops, punica_cpu):
        around(module, "bgmv_shrink")(shrink)


def in_the_front_end():
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.v1.engine.detokenizer import FastIncrementalDetokenizer

    @around(ChatCompletionRequest, "build_tok_params")
    def encode(original, self, *more, **named):
        self.add_special_tokens |= is_on("V13")
        return original(self, *more, **named)

    @around(FastIncrementalDetokenizer, "decode_next")
    def decode(original, self, token):
        text = original(self, token)
        return self.tokenizer.id_to_token(token) if is_on("V14") else text
