"""Seeded random inputs, each held to a plain statement of what must be true."""

import json
import random

import pytest
import torch

from gaudi_models.base.buckets import plan_shapes
from gaudi_models.base.options import ATTENTION_PATHS, RunOptions
from gaudi_models.base.request import BeamSearch, Envelope, Request
from gaudi_models.runtime.backends.attention import mask_of
from gaudi_models.runtime.layers.attention_core import tiles
from gaudi_models.runtime.layers.step import visible_keys
from gaudi_models.runtime.models import FAMILIES
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.parallel.plan import deal, deal_heads
from gaudi_models.runtime.quant.packed import PackedLinear
from gaudi_models.suite.reference.formats.gptq import dequantized
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.passes import score
from gaudi_models.suite.samples.gptq import Packing, build_gptq
from tests.helpers import CACHE_MODES, load_engine


def draws(count):
    return map(random.Random, range(count))


def test_every_step_fits_its_shapes_with_less_than_a_bucket_to_spare():
    for draw in draws(500):
        bucket, width, new = draw.choice([0, 1, 7, 32, 128]), draw.randint(1, 300), draw.randint(1, 200)
        options = RunOptions(bucket_size=bucket, bucket_internal=bool(bucket) and draw.random() < 0.5)
        warmed = draw.choice([None, Envelope(1, draw.randint(1, 400), draw.randint(1, 300))])
        plan = plan_shapes(Request([[0] * width], new), options, warmed)
        assert width <= plan.prefill_width <= plan.capacity(width)
        for used in range(width, width + new):
            assert used <= plan.span(used) <= plan.capacity(used) <= plan.total
            assert not bucket or (plan.span(used) % bucket == 0 and plan.span(used) - used < bucket)


def test_a_query_sees_itself_and_the_earlier_real_keys_in_its_window():
    for draw in draws(200):
        length, window = draw.randint(1, 40), draw.choice([None, draw.randint(1, 50)])
        padding = torch.tensor([draw.randrange(length) for _ in range(3)])
        slots = torch.arange(length) if draw.random() < 0.5 else torch.tensor([draw.randrange(length)])
        wanted = [
            [[k == q or max(pad, q - (window or q + 1) + 1) <= k <= q for k in range(length)] for q in slots.tolist()]
            for pad in padding.tolist()
        ]
        assert visible_keys(slots, length, padding, window, causal_flag=False).mask[:, 0].tolist() == wanted


def test_tiles_add_up_to_the_whole_mask():
    for draw in draws(8):
        length, window = draw.randint(2049, 2600), draw.choice([None, draw.randint(1, 1500)])
        slots, padding = torch.arange(length), torch.tensor([draw.randrange(length)])
        joined = torch.zeros(1, 1, length, length, dtype=torch.bool)
        visibility = visible_keys(slots, length, padding, window, causal_flag=False)
        for queries, keys, tile in tiles(visibility, draw.randint(1, 64), 2**23):
            joined[..., queries, keys] = tile.mask
        assert torch.equal(joined, mask_of(slots, slots, padding, window))


def test_no_whole_tile_is_larger_than_the_one_before():
    visibility = visible_keys(torch.arange(4096), 4096, torch.tensor([0]), None, causal_flag=False)
    sizes = [tile.mask.numel() for _, _, tile in tiles(visibility, 8, 2**21)]
    assert sizes == sorted(sizes, reverse=True)
    assert 8 * sizes[0] == 2**21


def test_a_shard_plan_deals_everything_once_and_each_head_with_its_key():
    for draw in draws(500):
        kv_heads, group = draw.randint(1, 12), draw.randint(1, 9)
        ranks, width = draw.randint(1, kv_heads * group), draw.randint(1, 500)
        parts = deal(width, ranks)
        assert [index for part in parts for index in part] == list(range(width))
        assert max(map(len, parts)) - min(map(len, parts)) <= 1
        shares = deal_heads(kv_heads * group, kv_heads, ranks)
        assert len(shares) == ranks
        assert [head for heads, _ in shares for head in heads] == list(range(kv_heads * group))
        for heads, keys in shares:
            assert [keys[index // (len(heads) // len(keys))] for index in range(len(heads))] == [
                h // group for h in heads
            ]


@pytest.mark.parametrize("seed", range(10))
def test_packed_weights_are_within_half_a_step_and_multiply_as_they_unpack(seed, make_tiny, tmp_path):
    draw = random.Random(seed)
    source = DecoderCheckpoint(make_tiny("mistral", num_hidden_layers=1, intermediate_size=8 * draw.randint(2, 30)))
    switches = (draw.random() < 0.5 for _ in range(2))
    packing = Packing(draw.choice([4, 8]), draw.choice([-1, 8, 16, 32, 64]), *switches, draw.choice([1, 2]))
    build_gptq(source, tmp_path, packing)
    packed, engine = DecoderCheckpoint(tmp_path), load_engine(tmp_path)
    linears = {f"model.{name}": each for name, each in engine.model.named_modules() if isinstance(each, PackedLinear)}
    assert len(linears) == 7
    for name, linear in linears.items():
        weight = dequantized(packed, name)
        half_steps = packed.read(f"{name}.scales").float()[packed.read(f"{name}.g_idx")].T / 2
        # The largest code may also lose what rounding the scale to fp16 cost.
        assert ((weight - source.read(f"{name}.weight")).abs() <= half_steps * (1.01 + 2**packing.bits / 1024)).all()
        torch.testing.assert_close(linear(torch.eye(weight.shape[1]), engine.backend), weight.T)


def random_settings(draw, family):
    kv_heads, head_dim = draw.randint(1, 3), 2 * draw.randint(2, 12)
    heads, theta = kv_heads * draw.randint(1, 4), draw.choice([100.0, 1e4, 1e6])
    scalings = [None, {"rope_type": "linear", "factor": 3.0}, {"rope_type": "yarn", "factor": 4.0}]
    settings = {"num_key_value_heads": kv_heads, "num_attention_heads": heads, "hidden_size": heads * head_dim}
    settings |= {
        "num_hidden_layers": draw.randint(1, 3),
        "intermediate_size": draw.randint(5, 90),
        "head_dim": head_dim,
    }
    settings |= {"rope_theta": theta, "rope_scaling": draw.choice(scalings), "tie_word_embeddings": draw.random() < 0.5}
    if family == "phi3":  # LongRoPE is its only scaling.
        factors = {key: [draw.uniform(1, 9) for _ in range(head_dim // 2)] for key in ("short_factor", "long_factor")}
        settings |= {"rope_scaling": {"type": "longrope"} | factors, "partial_rotary_factor": 1.0}
    if family.startswith("deepseek"):
        settings |= {"num_key_value_heads": heads, "qk_rope_head_dim": head_dim}
    choices = {
        "original_max_position_embeddings": draw.randint(2, 50),
        "v_head_dim": draw.randint(1, 40),
        "sliding_window": draw.randint(2, 40),
        "attention_bias": draw.random() < 0.5,
        "mlp_bias": draw.random() < 0.5,
        "num_experts_per_tok": draw.randint(1, 4),
        "norm_topk_prob": draw.random() < 0.5,
        "decoder_sparse_step": draw.randint(1, 2),
    }
    return settings | {key: value for key, value in choices.items() if key in FAMILIES[family].SAMPLE}


@pytest.mark.parametrize("seed", [*range(27), *(pytest.param(n, marks=pytest.mark.nightly) for n in range(27, 270))])
def test_any_config_lengths_and_options_give_the_references_numbers(seed, make_tiny):
    draw, family = random.Random(seed), list(FAMILIES)[seed % len(FAMILIES)]
    folder = make_tiny(family, **random_settings(draw, family))
    options = {"attention": draw.choice(ATTENTION_PATHS), "trim_logits": draw.random() < 0.5}
    options |= {"batch_split": draw.randint(1, 3), "input_embeds": draw.random() < 0.3}
    options |= draw.choice(list(CACHE_MODES.values()))
    options |= {"bucket_size": draw.randint(1, 20)} if "bucket_size" in options else {}
    engine, reference = load_engine(folder, **options), load_reference(DecoderCheckpoint(folder))
    tolerance = 0.02 if family.startswith("qwen2") else 1e-3  # fp32 rounds their scores of 2,048 by 1e-4
    for _ in range(2):
        prompts = [draw.choices(range(259), k=draw.randint(1, 45)) for _ in range(draw.randint(1, 4))]
        search = draw.choice([None, None, BeamSearch(2)])
        request = Request(prompts, draw.randint(1, 12), draw.choice([0, 50]), draw.randrange(259), search=search)
        for prompt, row in zip(prompts, engine.generate(request), strict=True):
            for wanted, top in zip(score(reference, prompt, row.token_ids)[0], row.top_logprobs, strict=True):
                context = options, json.loads((folder / "config.json").read_text())
                assert list(top.values()) == pytest.approx(wanted[list(top)].tolist(), abs=tolerance), context
