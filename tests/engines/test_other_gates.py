"""lm-eval, throughput and signoff, on engines other than ours."""

import contextlib
import json
import re
import shutil
from dataclasses import replace
from statistics import fmean

import pytest

from gaudi_models.engines.protocol import EngineChoice, Server
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.evidence import SCORES, SPEED
from gaudi_models.suite.reference.formats import decoded
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.gptq import Packing, build_gptq
from gaudi_models.suite.samples.specs import custom_spec
from gaudi_models.suite.session import Suite, SuiteSettings
from gaudi_models.suite.store.thresholds import ThroughputBaseline
from tests.architectures.building import build
from tests.engines.faults import PREFILL_SECONDS, STEP_SECONDS
from tests.engines.stand_in import StandIn, our_model, transformers_model
from tests.formats.files import copy_of, edit_tensors
from tests.helpers import edit_json

FAULTS = "tests.engines.faults"
nightly = pytest.mark.nightly


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """This package has no code for its family."""
    return build("gpt2", tmp_path_factory.mktemp("gpt2"), n_positions=2048)


@pytest.fixture
def start(suite, serve, tmp_path, pytestconfig, monkeypatch):
    """Returns a suite for an engine, and the stand-in that serves the folder if that engine is a server."""
    monkeypatch.setattr("gaudi_models.suite.cases.selection.EVAL_ROWS", 4)  # The reference records no more.
    suite.close()
    with contextlib.ExitStack() as stack:

        def start(name, folder, rounds=(), **settings):
            stand_in = StandIn(transformers_model(folder)) if name == "openai" else None
            engine = EngineChoice(name, server=stand_in and Server(serve(stand_in)[0], dtype="float32"), rounds=rounds)
            settings = {"eval_data": pytestconfig.option.eval_data, "workloads": ["mixed"]} | settings
            other = Suite(SuiteSettings(Platform(engine=engine), tmp_path, **settings))
            return stack.enter_context(contextlib.closing(other)), stand_in

        yield start


def plain(spec, **axes):
    return replace(Case(spec, dtype="float32").plain(), **axes)


def piqa_case(folder):
    return plain(replace(custom_spec(str(folder)), tasks=("piqa",)), eval_rows=4)


@pytest.mark.parametrize("engine", ["openai", pytest.param("transformers", marks=nightly)])
def test_lm_eval_passes_and_goes_red(start, eval_data, gpt2, engine):
    (suite, stand_in), case = start(engine, gpt2), piqa_case(gpt2)
    healthy = suite.check_scores(case)
    assert healthy.status is Status.PASS, healthy.summary
    if stand_in:
        stand_in.prompt_temperature = 1.1
    faulty = suite.with_fault(None if stand_in else f"{FAULTS}:logits_a_tenth_too_large").check_scores(case)
    assert (faulty.status, faulty.evidence.symptoms) == (Status.REGRESSION, [SCORES]), faulty.summary


@nightly
def test_lm_eval_allows_for_the_rounding_that_the_user_states(start, eval_data, gpt2):
    (suite, stand_in), case = start("openai", gpt2, rounds=("activations",)), piqa_case(gpt2)
    stand_in.model = transformers_model(gpt2, rounds_activations=True)
    healthy = suite.check_scores(case)
    assert healthy.status is Status.PASS, healthy.summary
    stored = suite.references.stored.scores(case.spec, case.spec.files(), suite.settings.eval_data)
    drift, limit = map(float, re.search(r"mean drift ([\d.]+), limit ([\d.]+)", healthy.details).groups())
    bf16_drift = fmean(each.bf16_drift for each in stored.tasks["piqa"])
    assert (drift > bf16_drift, limit > 3.5 * bf16_drift) == (True, True), healthy.details
    stand_in.prompt_temperature = 1.1
    assert suite.check_scores(case).status is Status.REGRESSION


@nightly
@pytest.mark.parametrize("engine", ["openai", "transformers"])
def test_throughput_is_held_to_the_engines_own_threshold(start, gpt2, tmp_path, engine):
    suite, _ = start(engine, gpt2, baselines=tmp_path)
    case, steady = plain(custom_spec(str(gpt2))), suite.with_fault(f"{FAULTS}:steady_clock")
    assert "no throughput threshold" in steady.check_throughput(case).summary
    steady.settings = replace(steady.settings, update_thresholds=True)
    recorded = steady.check_throughput(case)
    assert recorded.status is Status.PASS, recorded.summary
    [stored] = suite.store.all(ThroughputBaseline).values()
    assert stored.software["engine"].startswith(engine)
    assert (stored.cases[case.id].first_token.seconds, stored.cases[case.id].decode.seconds) == (
        PREFILL_SECONDS,
        STEP_SECONDS,
    )
    assert suite.with_fault(f"{FAULTS}:steady_clock").check_throughput(case).status is Status.PASS
    slower = suite.with_fault(f"{FAULTS}:steps_a_fifth_slower").check_throughput(case)
    assert (slower.status, slower.evidence.symptoms) == (Status.REGRESSION, [SPEED]), slower.summary


def test_no_gate_runs_what_our_models_lack_and_each_names_the_engines_that_can(suite, gpt2, make_tiny):
    edit_json((other_activation := make_tiny("llama")) / "config.json", hidden_act="mish")
    for folder in (gpt2, other_activation):
        case = Case(custom_spec(str(folder)))
        outcomes = [
            suite.check_outputs(case),
            suite.check_scores(replace(case, eval_rows=2)),
            suite.check_throughput(case),
            suite.check_cost(replace(case, fp8="maxabs_hw")),
            suite.check_training(replace(case, training="plain")),
        ]
        assert {outcome.status for outcome in outcomes} == {Status.NOT_RUN}
        assert all("--engine transformers, --engine openai" in outcome.summary for outcome in outcomes)


def test_a_broken_checkpoint_stays_an_error(suite, make_tiny):
    edit_json((folder := make_tiny("llama")) / "config.json", num_key_value_heads=5)
    assert suite.check_outputs(Case(custom_spec(str(folder)))).status is Status.ERROR


@pytest.mark.parametrize("words", [["generate"], ["trace"], ["eval", "-o", "out.json"]], ids=lambda words: words[0])
def test_our_models_commands_name_those_engines_too(command, gpt2, monkeypatch, tmp_path, words):
    monkeypatch.chdir(tmp_path)
    status, output = command(*words, "--model", gpt2, "--device", "cpu")
    assert (status, "--engine transformers" in output) == (2, True), output


@nightly
def test_signoff_on_a_server(command, serve, make_tiny, eval_data, tmp_path):
    original, packed, kept = make_tiny("llama", intermediate_size=160), tmp_path / "packed", tmp_path / "kept"
    packed.mkdir()
    build_gptq(DecoderCheckpoint(original), packed, Packing())
    stand_in, echoes = StandIn(our_model(packed)), [True]
    url, _ = serve(lambda body: stand_in(body | {"echo": body.get("echo") and echoes[0]}))
    words = ["signoff", "--model", packed, "--unquantized", original, "--windows", 3, "--rows", 0, *eval_data]
    words += ["--engine", "openai", "--base-url", url, "--server-dtype", "float32", "--baselines", kept]
    status, output = command(*words, "--rows", 1, "--update_baselines")
    assert status == 0, output
    assert all(each in output for each in ("| KL from the reference", "| piqa acc", "tokens that the engine lists"))
    [stored] = (kept / "cost").iterdir()
    assert stored.name.startswith("llama-custom_packed-gptq-openai_")
    assert all(0 < window["kl"] < 1 for window in json.loads(stored.read_text())["cost"]["windows"])

    stand_in.prompt_temperature = 2.0
    status, output = command(*words)
    assert (status, "REGRESSION: KL: +" in output) == (1, True), output
    echoes[0] = False
    status, output = command(*words)
    assert (status, "no log-probabilities for a prompt" in output) == (2, True), output
    stand_in.model = our_model(original)
    status, output = command(*words)
    assert (status, "the cost was not measured" in output) == (1, True), output


@nightly
@pytest.mark.parametrize("engine", ["gaudi-models", "transformers"])
def test_signoff_of_a_pre_quantised_checkpoint_beside_its_original(engine, command, eval_data, tmp_path):
    packed = copy_of("mxfp4", tmp_path)
    original = shutil.copytree(decoded(Checkpoint(packed)).folder, tmp_path / "original")
    words = ["signoff", "--model", packed, "--unquantized", original, "--windows", 2, "--rows", 0, *eval_data]
    words += ["--device", "cpu", "--max_kl", 0.001, "--engine", engine]
    status, output = command(*words)
    assert (status, "| KL from bf16" in output) == (0, True), output
    edit_tensors(packed, lambda tensors: tensors["model.layers.0.mlp.experts.down_proj_scales"].add_(1))
    status, output = command(*words)
    assert (status, "REGRESSION: KL" in output) == (1, True), output


@nightly
def test_signoff_of_a_family_that_our_models_lack_names_another_engine(command, eval_data, tmp_path):
    packed = copy_of("ct-llama4-experts", tmp_path)
    original = decoded(Checkpoint(packed)).folder
    status, output = command("signoff", "--model", packed, "--unquantized", original, "--device", "cpu", *eval_data)
    assert (status, "--engine transformers" in output) == (2, True), output
