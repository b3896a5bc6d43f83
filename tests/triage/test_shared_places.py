"""Locating in models that have none of our families' names. The engine runs in this process, to save starting ranks."""

import re
from dataclasses import replace

import pytest
import torch
import transformers

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.engines.protocol import EngineChoice
from gaudi_models.engines.registry import Capabilities
from gaudi_models.engines.workers import jobs
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.evidence import Departure
from gaudi_models.suite.gates.outputs.expected import ExpectedRequest
from gaudi_models.suite.gates.outputs.gate import OutputCase
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.samples.specs import custom_spec
from gaudi_models.suite.session import temporary_suite
from gaudi_models.triage.locate import traced
from gaudi_models.triage.locate.locator import locate
from gaudi_models.triage.locate.shared_places import LAYER_ITSELF, WHOLE_LAYER
from tests.architectures.building import build
from tests.formats.files import copy_of
from tests.triage.faults import in_stock

nightly = pytest.mark.nightly
REQUEST = Request([[3 + (start + 7 * at) % 250 for at in range(length)] for start, length in ((0, 23), (90, 12))], 8)
KINDS = ("gpt2", "phi3", "gemma3", "deepseek_v3", "gpt_oss", "llama4_text", "bamba", "qwen3_next", "olmo2", "phimoe")


@pytest.fixture
def located(tmp_path, monkeypatch):
    def in_this_process(scenario, references, workers, shows_texts):
        checkpoint = references.checkpoint(scenario.spec)
        setup, free = workers.setup(checkpoint, scenario.options, 1), Capabilities(forces_greedy=False)
        case = OutputCase(checkpoint, setup, [], lambda job, *arguments: [job(*arguments)], free)
        case.expected = [ExpectedRequest(request, []) for request in scenario.requests]
        return case

    def run(kind, spoil=lambda model: None, dtype="float32", request=REQUEST):
        folder = tmp_path / kind
        if not folder.exists() and kind not in transformers.CONFIG_MAPPING:
            pytest.skip(f"this transformers has no {kind}")
        if not folder.exists():
            build(kind, folder)
        scenario = Scenario(custom_spec(str(folder)), RunOptions(dtype=dtype)).with_workload(requests=(request,))
        with in_stock(spoil):
            return locate(suite, scenario, Outcome(Status.PASS, ""))

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(traced, "output_case", in_this_process)
    with temporary_suite(Platform(engine=EngineChoice("transformers"))) as suite:
        yield run
    jobs.loaded.drop()


def scaled(name, factor=1.5):
    return lambda model: model.get_parameter(name).mul_(factor)


def changed(name, change):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda _, args, result: change(result))


def rerouted(name, topk):
    """The module's own calls of topk go to `topk`, which gets the real one first."""

    def spoil(model):
        module = model.get_submodule(name)

        def forward(*args, forward=module.forward):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(torch, "topk", lambda *args, real=torch.topk, **more: topk(real, *args, **more))
                return forward(*args)

        module.forward = forward

    return spoil


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=() if kind == "deepseek_v3" else nightly) for kind in KINDS])
def test_a_healthy_run_in_bf16_departs_nowhere(located, kind):
    location = located(kind, dtype="bfloat16")
    assert location.summary.startswith("no operation departs"), location.summary
    assert len(location.by_layer) == 2


@nightly
@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_weight_is_blamed_on_its_module_or_one_around_it(located, kind):
    names = []
    located(kind, lambda model: names.extend(name for name, _ in model.named_parameters() if "vision" not in name))
    inside = [found for name in names if (found := re.fullmatch(r".*?\.(\d+)\.(.*)", name)) and "bias" not in name]
    for found in inside[1 :: len(inside) // 3]:
        departure = (location := located(kind, scaled(found[0]))).departure
        assert departure, f"{found[0]}: {location.summary}"
        assert departure.layer == int(found[1]), f"{found[0]}: {location.summary}"
        assert found[2].startswith(f"{departure.operation}."), f"{found[0]}: {location.summary}"


@pytest.mark.parametrize(
    ("kind", "spoil", "layer", "operation"),
    [
        ("gpt2", scaled("transformer.wpe.weight"), None, "embedding"),
        pytest.param("gpt2", scaled("transformer.ln_f.weight"), None, "final norm", marks=nightly),
        pytest.param("gpt2", changed("lm_head", lambda logits: logits * 1.1), None, "lm_head", marks=nightly),
        pytest.param(
            "granitemoe",
            lambda model: setattr(model.model.layers[1], "residual_multiplier", 0.5),
            1,
            LAYER_ITSELF,
            marks=nightly,
        ),
        pytest.param(
            "gpt_oss",
            rerouted("model.layers.1.mlp.router", lambda real, *args, **more: real(*args, **more, largest=False)),
            1,
            "mlp.router",
            marks=nightly,
        ),
    ],
)
def test_a_fault_outside_any_weight_of_a_layer_is_placed(located, kind, spoil, layer, operation):
    assert located(kind, spoil).departure == Departure(layer, operation, "prefill", [0])


@nightly
def test_a_quantised_checkpoint_is_traced_beside_its_decoded_weights(located, tmp_path):
    name, module = copy_of("mxfp4", tmp_path).name, "mlp.experts"
    assert located(name, dtype="bfloat16").summary.startswith("no operation departs")
    location = located(name, changed(f"model.layers.1.{module}", lambda result: 2 * result), "bfloat16")
    assert location.departure == Departure(1, module, "prefill", [0]), location.summary


def renamed(module, old, new):
    """The model's code still finds the child under its old name, and a search by name does not."""
    vars(module)[old] = module._modules[new] = module._modules.pop(old)


@pytest.mark.parametrize(
    ("kind", "names", "operation"),
    [
        ("gpt2", ("transformer.h.1.mlp.c_fc", "c_fc"), "mlp"),
        pytest.param("gpt2", ("transformer.h.1.mlp.c_fc", "mlp"), WHOLE_LAYER, marks=nightly),
        pytest.param("llama", ("model.layers.1.mlp.up_proj", "embed_tokens"), "mlp.up_proj", marks=nightly),
    ],
)
def test_a_module_under_another_name_widens_the_place(located, kind, names, operation):
    def spoil(model):
        scaled(f"{names[0]}.weight")(model)
        for module in [each for each in model.modules() if names[1] in each._modules]:
            renamed(module, names[1], "other")

    location = located(kind, spoil)
    assert location.departure == Departure(1, operation, "prefill", [0])
    assert ("could not be compared" in location.summary) == (kind == "gpt2")


@nightly
def test_a_prompt_as_long_as_the_heads_are_many_is_not_read_across_them(located):
    request = replace(REQUEST, prompts=[prompt[:4] for prompt in REQUEST.prompts])
    assert located("gemma3", request=request).summary.startswith("no operation departs")


@nightly
def test_an_engine_whose_layers_cannot_be_found_says_so(located):
    def spoil(model):
        vars(model.transformer)["h"] = list(model.transformer._modules.pop("h"))

    location = located("gpt2", spoil)
    assert (location.departure, "has no list of 2 layers" in location.summary) == (None, True)
