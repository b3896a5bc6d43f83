"""Free-running fp32 decoding against transformers' own `generate`."""

import functools

import pytest

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.engines.workers import jobs
from gaudi_models.runtime.models import FAMILIES
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import CACHE_MODES, PROMPTS, load_engine, transformers_tokens

STEPS = 36


@functools.cache
def expected(family):
    return transformers_tokens(TINY[family].checkpoint().folder, PROMPTS, STEPS)


def on_ranks(family, ranks):
    is_quick = ranks <= (2 if family in ("llama", "qwen2_moe", "gemma2") else 1)
    return pytest.param(family, ranks, marks=() if is_quick else pytest.mark.nightly)


@pytest.mark.parametrize(("family", "ranks"), [on_ranks(family, n) for n in (1, 2, 4, 8) for family in FAMILIES])
def test_every_cache_mode(suite, family, ranks):
    folder = str(TINY[family].checkpoint().folder)
    for name, mode in CACHE_MODES.items():
        arguments = (jobs.Setup(folder, RunOptions(**mode)), Request(PROMPTS, STEPS))
        assert (
            suite.workers.pool(ranks).call(jobs.serve_freely, *arguments, seconds=600) == [expected(family)] * ranks
        ), name


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 3.0}, "max_position_embeddings": 24}),
        ("llama", {"rope_scaling": None, "max_position_embeddings": 24}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 8.0, "beta_fast": 8, "attention_factor": 1.1}}),
        ("qwen2_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2}),
        ("qwen2_moe", {"num_experts_per_tok": 8}),
        ("gemma", {"hidden_act": "gelu", "attention_bias": True}),
        ("mistral", {"sliding_window": 4}),
    ],
)
@pytest.mark.parametrize("attention", ["eager", "flash_causal"])
def test_settings_that_the_tiny_tier_lacks(make_tiny, family, settings, attention):
    folder = make_tiny(family, **settings)
    generator = load_engine(folder, attention=attention, **CACHE_MODES["internal"]).generator
    assert generator.generate(Request(PROMPTS, 20)).token_ids == transformers_tokens(folder, PROMPTS, 20)
