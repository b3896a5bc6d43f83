"""The GPU's works cannot be timed without one, but their code runs on a CPU, at a small size."""

import pytest

from benchmarks.contenders import Ours
from benchmarks.random_weights import RandomCheckpoint
from benchmarks.verdict_cost import judge_one_row
from benchmarks.works import SHAPES
from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.engines.native.engine import NativeEngine
from gaudi_models.runtime.models import read_config
from gaudi_models.runtime.models.decoder import Decoder

BILLIONS = {
    "Llama-2-7B": 6.74,
    "Llama-13B": 13.02,
    "Llama-2-70B": 68.98,
    "Mistral-7B": 7.24,
    "Gemma-2B": 2.51,
    "Qwen2-0.5B": 0.49,
    "Qwen1.5-MoE-A2.7B": 14.32,
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_has_the_published_number_of_weights(name):
    config = read_config(SHAPES[name], name)
    count = sum(weight.numel() for weight in Decoder(config).parameters())
    count -= config.tie_embeddings * config.vocab_size * config.hidden_size
    assert round(count / 1e9, 2) == BILLIONS[name]


def test_the_limit_counts_the_chosen_experts_and_packed_weights(tmp_path):
    def bytes_a_step(name, gptq=False, **changes):
        small = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 64} | changes
        checkpoint = RandomCheckpoint(tmp_path / str(len(list(tmp_path.iterdir()))), SHAPES[name] | small, gptq)
        ours = Ours(NativeEngine(checkpoint, RunOptions(dtype="bfloat16")), Request([[1, 2]], 2))
        assert len(ours()[0]) == 2
        return ours.bytes_a_step

    four, five = (bytes_a_step("Qwen1.5-MoE-A2.7B", moe_intermediate_size=8, num_experts_per_tok=n) for n in (4, 5))
    assert five - four == pytest.approx(3 * 8 * 256 * 2)
    assert 0.25 < bytes_a_step("Llama-2-7B", gptq=True) / bytes_a_step("Llama-2-7B") < 0.33


def test_a_verdicts_cost_counts_each_pass_of_the_reference():
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    tokens, seconds = judge_one_row(SHAPES["Llama-2-7B"] | narrow | {"num_hidden_layers": 2, "vocab_size": 1000}, 0)
    # The exact pass, a shifted one, five directions, two samples of noise and a rerun.
    assert tokens["head"] // 64 == tokens["layers"] // (2 * 79) == 10
    assert seconds.keys() == {"head", "layers"}
