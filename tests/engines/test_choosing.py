"""Engines other than ours, through the same cases: transformers, and a plug-in in an environment of its own."""

import contextlib
import shutil
import site
import venv
from dataclasses import replace

import pytest

from gaudi_models.cli.main import main
from gaudi_models.engines.protocol import EngineChoice, Server
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.selection import check_cases
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import SEGMENTERS, TINY, TINY_GPTQ
from gaudi_models.suite.session import Suite
from tests.helpers import ROOT, run_program

STOCK = Platform(engine=EngineChoice("transformers"))


def plain(family, **axes):
    return replace(Case(TINY[family]).plain(), **axes)


@pytest.fixture(scope="module")
def stock(suite):
    suite.close()
    with contextlib.closing(Suite(replace(suite.settings, platform=STOCK))) as other:
        yield other


def test_transformers_passes_forced_and_replayed_and_shows_its_rounded_scores(stock):
    healthy = [plain("qwen2_moe"), plain("mistral", dtype="float32", reuse_cache=True), plain("gemma", workload="chat")]
    for case in healthy:
        outcome = stock.check_outputs(case)
        assert outcome.status is Status.PASS, outcome.summary
        assert "with transformers" in outcome.summary
    rounded = stock.check_outputs(plain("qwen2", attention="eager"))
    assert rounded.status is Status.REGRESSION
    assert "first bad step 1: KL" in rounded.summary


def test_what_an_engine_cannot_do_is_not_run(stock):
    outcome = stock.check_outputs(Case(TINY["llama"]))
    assert (outcome.status, outcome.summary) == (Status.NOT_RUN, "transformers: it has no buckets")
    assert "GPTQ" in stock.check_outputs(Case(TINY_GPTQ["llama"]).plain()).summary
    assert "FP8" in stock.check_outputs(Case(TINY["llama"], fp8="maxabs_hw")).summary
    assert stock.check_training(plain("llama", training="plain")).summary == "transformers: it does not train"
    assert stock.check_segmentation(Case(SEGMENTERS["tiny"])).summary == "transformers: it does not run CLIPSeg"


def test_check_keeps_its_cases_and_adds_some_that_the_engine_can_run(stock):
    ours, theirs = (check_cases(TINY["llama"], 2, True, platform) for platform in (Platform(), STOCK))
    runnable = [case for case in theirs if not stock.capabilities(stock.scenario(case)).cannot]
    assert set(ours) < set(theirs)
    assert {(case.dtype, case.world_size) for case in runnable} == {("float32", 1), ("bfloat16", 1), ("bfloat16", 2)}


@pytest.mark.nightly
@pytest.mark.parametrize("family", TINY)
def test_transformers_under_autotp(stock, family):
    case = plain(family, world_size=2, dtype="float32")
    has_no_sdpa = family in ("gemma2", "gpt_oss")  # for a soft cap, and for sinks
    outcome = stock.check_outputs(replace(case, attention="eager") if has_no_sdpa else case)
    if family in ("phi3", "gpt_oss", "deepseek_v2", "deepseek_v3"):  # fused projections, sinks and latents
        assert (outcome.status, outcome.summary) == (Status.NOT_RUN, "transformers: AutoTP has no plan for this model")
    else:
        assert (outcome.status, "deepspeed" in outcome.summary) == (Status.PASS, True), outcome.summary


@pytest.mark.nightly
def test_a_plug_in_in_its_own_environment(tmp_path):
    """That environment borrows our libraries, and alone has the entry point."""
    venv.create(folder := tmp_path / "other env", symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shutil.copy(ROOT / "examples/plugin_engine.py", packages)
    (record := packages / "uncached-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: uncached\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[gaudi_models.engines]\nuncached = plugin_engine:UncachedEngine\n")
    cases = [f"--case={plain('llama', dtype=dtype).id}" for dtype in ("float32", "bfloat16")]
    cases.append(f"--case={plain('llama', dtype='float32', workload='chat').id}")
    engine = ["--device", "cpu", "--engine", "uncached", "--engine-python", folder / "bin/python"]
    done = run_program("pytest", "tests/test_matrix.py", *engine, *cases)
    assert done.returncode == 0, done.stdout
    assert "1 passed, 2 skipped" in done.stdout
    assert "not run: uncached: it does not sample" in done.stdout
    assert "not run: uncached: it has one way to run" in done.stdout


def test_the_command_to_run_a_case_again_names_its_engine():
    platform = Platform(engine=EngineChoice("uncached", "/an env/python"))
    assert "--engine uncached --engine-python '/an env/python' --case llama-tiny" in platform.selector(plain("llama"))


def test_an_engine_that_is_not_there_is_one_error(capsys, tmp_path):
    venv.create(tmp_path, symlinks=True)
    for flags, cause in (
        (["--engine", "vlm"], "no engine named 'vlm'; installed are gaudi-models, openai"),
        (["--engine", "transformers", "--device", "hpu-emulated"], "none of the cases: on a Gaudi, use"),
        (["--engine-python", str(tmp_path)], "is not a program"),
        (["--engine", "transformers", "--engine-python", str(tmp_path / "bin/python")], "No module named"),
    ):
        assert main(["check", "--device", "cpu", "--model", str(TINY["llama"].checkpoint().folder), *flags]) == 2
        [error] = capsys.readouterr().err.splitlines()
        assert cause in error


def test_a_server_in_float16_gets_cases_in_it():
    platform = Platform(engine=EngineChoice("openai", server=Server("http://localhost", dtype="float16")))
    assert replace(plain("llama"), dtype="float16") in check_cases(TINY["llama"], 1, False, platform)
