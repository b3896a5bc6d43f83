from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gaudi_models.base.buckets import plan_shapes
from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Envelope, Request, Sampling
from gaudi_models.errors import OptionError
from gaudi_models.runtime.backends import create_backend
from gaudi_models.runtime.generation.sampling import Sampler
from gaudi_models.runtime.layers.step import StepInputs
from gaudi_models.runtime.parallel.group import RankGroup
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import CACHE_MODES, PROMPTS, load_engine


def engine_for(family, **options):
    return load_engine(TINY[family].checkpoint().folder, **options)


def test_each_row_ends_at_its_own_stop_token():
    generator = engine_for("mistral").generator
    free = generator.generate(Request(PROMPTS, 20)).token_ids
    stop = next(token for token in free[0][3:] if token not in free[0][:3] + free[1])
    found = generator.generate(Request(PROMPTS, 20, pad_token_id=stop, stop_token_ids=(stop,)))
    assert found.token_ids[:2] == [free[0][: free[0].index(stop) + 1], free[1]]
    assert found.finish_reasons[:2] == ["stop", "length"]


def test_a_reused_cache_keeps_nothing_of_the_last_request():
    generator = engine_for("llama", reuse_cache=True).generator
    expected = generator.generate(Request(PROMPTS, 8)).token_ids
    generator.runner.empty_cache(3, 1).fill(torch.nan)
    assert generator.generate(Request(PROMPTS, 8)).token_ids == expected
    assert generator.runner.cache_allocations == 1


@pytest.mark.parametrize("batch_size", [1, 6])
def test_a_captured_decode_step_reads_nothing_back(batch_size, monkeypatch):
    engine, seen = engine_for("qwen2_moe"), set()
    monkeypatch.setattr(engine.backend, "needs_static_shapes", lambda: True)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), keywords=None):
            seen.update(operation.tags)
            return operation(*args, **(keywords or {}))

    upload, runner = engine.backend.upload, engine.generator.runner
    inputs = StepInputs(upload([[5]] * batch_size), upload([0] * batch_size), upload([3]))
    with Watch():
        runner.decode(inputs, runner.empty_cache(batch_size, 8), 8)
    assert torch.Tag.pointwise in seen
    assert not seen & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def test_a_token_outside_the_vocabulary_is_refused():
    with pytest.raises(OptionError, match="vocabulary of 259"):
        engine_for("llama").generator.generate(Request([[259]], 1))


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(), [0.5, 0.3, 0.2, 0]),
        (Sampling(top_k=2), [0.625, 0.375, 0, 0]),
        (Sampling(top_p=0.4), [1, 0, 0, 0]),
        (Sampling(temperature=0.5), [25 / 38, 9 / 38, 4 / 38, 0]),
    ],
)
def test_draws_follow_the_distribution(sampling, shares):
    logits = torch.tensor([0.5, 0.3, 0.2, 0]).log().expand(10_000, -1)
    counts = Counter(Sampler(sampling, create_backend(RunOptions()), RankGroup())(logits).tolist())
    assert [counts[token] / 10_000 for token in range(4)] == pytest.approx(shares, abs=0.02)
    assert set(counts) == {token for token, share in enumerate(shares) if share}


def test_a_seed_fixes_the_sample():
    generator = engine_for("gemma").generator
    one, same, other = (generator.generate(Request(PROMPTS, 8, sampling=Sampling(seed=n))).token_ids for n in (1, 1, 2))
    assert one == same != other


@pytest.mark.parametrize(
    ("mode", "prefill", "spans", "capacities"),
    [
        ("plain", 15, [34, 34, 34], [34, 34, 34]),
        ("external", 16, [16, 32, 48], [16, 32, 48]),
        ("internal", 16, [16, 32, 48], [48, 48, 48]),
    ],
)
def test_shapes_on_and_past_a_bucket_edge(mode, prefill, spans, capacities):
    plan, used = plan_shapes(Request([[0] * 15], 20), RunOptions(**CACHE_MODES[mode])), (16, 17, 34)
    assert (plan.prefill_width, [*map(plan.span, used)], [*map(plan.capacity, used)]) == (prefill, spans, capacities)


def test_a_request_inside_the_warmed_envelope_takes_its_shapes():
    small, large = Request([[0] * 3], 4), Request([[0] * 10], 20)
    assert plan_shapes(small, RunOptions(), Envelope(1, 10, 20)) == plan_shapes(large, RunOptions())
