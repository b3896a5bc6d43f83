"""The matrix holds long prompts to the reference (`tiled`, `32k`). Here: their memory."""

import re
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from gaudi_models.base.fp8_config import Fp8Config
from gaudi_models.base.request import Request
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import ROOT, load_engine, run_program

FLAGS = (
    "--attn_softmax_bf16 --use_hpu_graphs --trim_logits --use_kv_cache --reuse_cache --bf16 --batch_size 4 "
    "--max_new_tokens 512 --max_input_tokens 32000"
)
FLASH = "--use_flash_attention --flash_attention_recompute --flash_attention_causal_mask"


class LargestTensor(TorchFunctionMode):
    values = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.values = max(self.values, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma", {"attention": "eager"}),
        ("mistral", {"attention": "flash_causal"}),
        pytest.param("gemma", {"attention": "flash"}, marks=pytest.mark.nightly),
        pytest.param(
            "gemma",
            {"attention": "flash_causal", "fp8": Fp8Config("unit_scale"), "flash_fp8": True},
            marks=pytest.mark.nightly,
        ),
    ],
)
def test_no_tensor_is_square_in_the_length(family, options):
    engine, length = load_engine(TINY[family].checkpoint().folder, **options), 4500
    with LargestTensor() as largest:
        engine.generator.generate(Request([[5] * length], 2))
    assert largest.values < length**2 / 2


@pytest.mark.nightly
@pytest.mark.parametrize("more", ["", FLASH], ids=["eager", "flash"])
def test_32000_tokens_in_fp8_within_4_gib(tmp_path, more):
    words = [
        sys.executable,
        ROOT / "examples" / "run_generation.py",
        "--model_name_or_path",
        TINY["mistral"].checkpoint().folder,
    ]
    words += f"{FLAGS} {more} --device cpu --warmup 1 --n_iterations 1".split()
    for config in ("maxabs_measure.json", "maxabs_quant.json"):
        done = run_program(*words, cwd=tmp_path, QUANT_CONFIG=str(ROOT / "examples" / "quantization_config" / config))
        assert done.returncode == 0, done.stderr
        assert float(re.search(r"Max memory allocated += ([\d.]+) GB", done.stdout)[1]) < 4
    assert "with FP8" in done.stdout
