import json
import shutil
from dataclasses import replace

import pytest
import torch

from gaudi_models.base.fp8_config import Fp8Config, ModuleList, read_fp8_config
from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.inputs.measurements import measurements_path
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.backends.cpu.backend import CpuBackend
from gaudi_models.runtime.backends.fp8 import FP8, Scaled, rounded, scaled_mm_linear
from gaudi_models.runtime.quant.base import held_tensors
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.gates.outputs.gate import output_case
from gaudi_models.suite.reference.fp8 import measure_activations, nearest_e4m3
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import TINY, TINY_GPTQ
from gaudi_models.suite.samples.weights import draw
from tests.helpers import PROMPTS, edit_json, load_engine, run_program

nightly = pytest.mark.nightly
EVERY_VALUE = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8).view(FP8)


def generate(command, spec, *words):
    usual = "--device cpu --warmup 0 --n_iterations 1 --max_new_tokens 4 --use_kv_cache".split()
    return command("generate", "--model", spec.checkpoint().folder, *usual, *words)


@pytest.mark.parametrize("limit", [240.0, 448.0])
def test_the_cast_and_the_references_arithmetic_round_alike_and_saturate(limit):
    values = EVERY_VALUE.float().sort().values
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties * 1.001, ties * 0.999, torch.tensor([500, -1e9, torch.inf])])
    found = rounded(x, torch.tensor(1.0), limit).float()
    assert found.equal(nearest_e4m3(x, limit))
    assert found[-3:].tolist() == [limit, -limit, limit]


@pytest.mark.parametrize("weight_scale", [torch.tensor(0.25), draw("scales", 32).exp()], ids=["tensor", "channel"])
def test_each_route_through_a_linear_equals_the_plain_product(weight_scale):
    backend = CpuBackend(RunOptions())
    weight = Scaled(EVERY_VALUE.repeat(5)[: 32 * 32].view(32, 32), weight_scale)
    x = Scaled(draw("x", 2, 3, 32).to(FP8), torch.tensor(4.0))
    expected = (x.values.double() * 4 @ weight.values.double().T * weight_scale).float()
    routes = backend.fp8_linear(x, weight, None), Backend.fp8_linear(backend, x, weight, None)
    for found in (*routes, *([scaled_mm_linear(x, weight, torch.float32)] if torch.__version__ >= "2.8" else [])):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-2)


def test_weights_and_cache_take_one_byte_a_value():
    folder = TINY["qwen2_moe"].checkpoint().folder
    plain, small = (
        load_engine(folder, dtype="bfloat16", reuse_cache=True, fp8=config)
        for config in (None, Fp8Config("unit_scale"))
    )
    wide = {name for name, tensor in held_tensors(small.model).items() if tensor.dim() > 1 and tensor.dtype != FP8}
    assert {name.split(".")[-2] for name in wide} == {"embed_tokens", "gate", "shared_expert_gate"}
    sizes = []
    for engine in (plain, small):
        engine.generate(Request(PROMPTS, 2))
        sizes.append(sum(each.nbytes for each in engine.generator.runner.kept_caches[0].tensors()))
    assert sizes[0] == 2 * sizes[1]


@pytest.mark.parametrize("family", ["llama", *(pytest.param(each, marks=nightly) for each in list(TINY)[1:])])
def test_in_fp32_most_rows_equal_the_reference_so_both_round_at_the_same_points(suite, family):
    """A row departs only once a last bit tips one rounding, which few short ones meet."""
    scenario = suite.scenario(Case(TINY[family], "eager", dtype="float32", fp8="maxabs_hw"))
    requests = tuple(Request([[1, *range(start, start + 4)]], 2) for start in range(40, 140, 10))
    case = output_case(scenario.with_workload(requests=requests), suite.references, suite.workers)
    [served] = case.serve_forced()
    errors = [
        (
            torch.tensor(seen.rows[0].logprobs)
            - torch.tensor([list(step.values()) for step in asked.rows[0].top_logprobs])
        )
        .abs()
        .max()
        for asked, seen in zip(case.expected, served.observations, strict=True)
    ]
    assert sum(error < 1e-3 for error in errors) >= 7


@pytest.mark.parametrize(
    "config",
    [
        Fp8Config("maxabs_arbitrary", blocked=ModuleList(("KVCache",), ("lm_head", r"layers\.1\.mlp"))),
        pytest.param(Fp8Config(allowed=ModuleList(names=("_cache", "experts"))), marks=nightly),
        pytest.param(Fp8Config(blocked=ModuleList(names=("matmul_av",)), gaudi2_scales=True), marks=nightly),
    ],
)
def test_lists_and_other_scales_are_followed(suite, config):
    options = suite.scenario(Case(TINY["qwen2_moe"], "eager")).options
    outcome = suite.judge(Scenario(TINY["qwen2_moe"], replace(options, fp8=config)))
    assert outcome.status is Status.PASS, outcome.summary


@pytest.mark.parametrize(
    "more",
    [
        [],
        pytest.param(["--world_size", 2, "--bucket_size", 16, "--use_hpu_graphs"], marks=nightly),
        pytest.param(["--world_size", 2, "--device", "hpu-emulated"], marks=nightly),
    ],
)
def test_measurements_equal_transformers_own_whatever_the_padding(command, quant_config, more):
    spec, config, texts = TINY["qwen2_moe"], quant_config("MEASURE"), ["Measure this sentence", "and this"]
    words = ["--quant_config", config, "--max_new_tokens", 1, "--batch_size", 2, "--max_input_tokens", 30]
    assert generate(command, spec, *words, *more, "--prompt", *texts)[0] == 0
    found = json.loads(measurements_path(read_fp8_config(config)).read_text())["maxabs"]
    prompts = list(map(load_tokenizer(spec.checkpoint()).encode, texts))
    assert found == pytest.approx(measure_activations(prompts, load_reference(spec.checkpoint())), rel=2e-3)


def test_measure_then_quantise(command, quant_config, monkeypatch, tmp_path):
    measure, quantise = quant_config("MEASURE"), quant_config()
    monkeypatch.setenv("QUANT_CONFIG", str(quantise))
    status, output = generate(command, TINY["llama"])
    assert status == 2
    assert f"is missing: run the same command with QUANT_CONFIG={measure}" in output

    assert generate(command, TINY["llama"], "--quant_config", measure)[0] == 0
    status, output = generate(command, TINY["llama"], "--bf16", "--debug", "--output_dir", tmp_path)
    assert status == 0
    assert "bfloat16 with FP8" in output
    assert "layers.1.mlp.down_proj.weight_scale" in output

    status, output = generate(command, TINY["gemma"])
    assert status == 2
    assert "was measured on another model" in output


def test_a_module_with_no_measurement_is_named_or_left_alone(command, quant_config):
    measure = quant_config("MEASURE")
    assert generate(command, TINY["llama"], "--quant_config", measure)[0] == 0
    path = measurements_path(read_fp8_config(measure))
    path.write_text(path.read_text().replace('"lm_head"', '"other"'))
    assert "has no measurement of lm_head" in generate(command, TINY["llama"], "--quant_config", quant_config())[1]
    assert generate(command, TINY["llama"], "--quant_config", quant_config(ignore_modules_wo_measures=True))[0] == 0


@pytest.mark.parametrize(
    ("spec", "words", "named"),
    [
        (TINY["llama"], ["--dtype", "float16"], "refuse float16"),
        (TINY["llama"], ["--flash_attention_fp8"], "needs --use_flash_attention"),
        (TINY["llama"], ["--bf16", "--dtype", "float32"], "contradicts"),
        (TINY["llama"], ["--record", "run.jsonl"], "holds no FP8 scales"),
        (TINY["llama"], ["--load_quantized_model_with_autogptq"], "holds no GPTQ weights"),
        (TINY_GPTQ["llama"], ["--load_quantized_model_with_autoawq"], "holds no AWQ weights"),
        (TINY_GPTQ["llama"], [], "unset QUANT_CONFIG"),
    ],
)
def test_what_contradicts_is_refused(command, quant_config, spec, words, named):
    status, output = generate(command, spec, "--quant_config", quant_config(scale_method="unit_scale"), *words)
    assert status == 2
    assert named in output


@nightly
def test_references_are_stored_on_request_then_used_listed_and_diffed(tmp_path, command):
    kept, case = tmp_path / "kept", "gemma-tiny-flash-reuse-bucket_internal-tp1-bf16-fp8"
    words = ["pytest", "--device", "cpu", f"--baselines={kept}", "--case", case]
    assert run_program(*words, "--update-baselines").returncode == 0
    listed = command("baselines", "list", "--baselines", kept)[1]
    assert "variants/gemma-tiny-mixed-bfloat16-fp8_gaudi3_" in listed
    assert "fp8_measurements/gemma-tiny" in listed
    assert "stale" not in listed
    assert run_program(*words).returncode == 0

    shutil.copytree(kept, tmp_path / "before")
    [path] = (kept / "variants").iterdir()
    stored = json.loads(path.read_text())
    edit_json(path, fp8_scales=stored["fp8_scales"] | {"lm_head": 3.0})
    assert "the FP8 scale of lm_head" in run_program(*words).stdout
    assert "lm_head" in command("baselines", "diff", "--baselines", kept, tmp_path / "before")[1]
