import re
import shlex
import shutil

import pytest

from gaudi_models.base.request import Request, Sampling
from gaudi_models.cli.main import build_parser
from gaudi_models.cli.model_flags import run_options
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.selection import Selection
from gaudi_models.suite.samples.specs import TINY
from gaudi_models.triage.command import generate_flags, read_requests, replay_command, with_fp8_files
from tests.helpers import ROOT

nightly = pytest.mark.nightly
K01 = "tests.faults:scores_rounded_to_bf16"
HEALTHY = "llama-tiny-flash-reuse-bucket_internal-tp1-bf16"
FOUR_RANKS = (
    *("--model_name_or_path", "qwen2_moe-tiny", "--world_size", 4, "--bf16", "--use_kv_cache", "--reuse_cache"),
    *("--use_flash_attention", "--bucket_size", 128, "--bucket_internal", "--trim_logits", "--batch_size", 2),
)


def line(output, label):
    return re.search(rf"^{label}: +(.*)", output, re.MULTILINE)[1]


def replay_words(output):
    return shlex.split(line(output, "Replay"))[1:]


@pytest.mark.parametrize(("ranks", "spared"), [(1, ""), pytest.param(4, "TP, ", marks=nightly)])
def test_large_scores_shrink_to_one_rank_and_are_located(command, ranks, spared):
    status, output = command("triage", "--plant", K01, "--", *FOUR_RANKS, "--device", "cpu", "--world_size", ranks)
    assert status == 1
    assert line(output, "Cause").startswith(f"needs bf16; {spared}reuse_cache, buckets, flash")
    assert line(output, "Where").startswith("layer 0, attention scores, in prefill, on rank 0")
    words = replay_words(output)
    assert "--world_size" not in words
    assert command(*words)[0] == 1
    assert command(*(word for word in words if word not in ("--plant", K01)))[0] == 0


@nightly
def test_the_fused_kernels_default_softmax_needs_flash_and_the_card(command):
    card = ("--device", "hpu-emulated", "--use_hpu_graphs")
    status, output = command("triage", "--plant", "tests.hpu.faults:default_softmax", "--", *FOUR_RANKS, *card)
    assert status == 1
    assert line(output, "Cause").startswith("needs bf16, flash and hpu-emulated; graphs, TP, reuse_cache, buckets")
    assert line(output, "Where").startswith("layer 0, attention scores")


@nightly
@pytest.mark.usefixtures("eval_data")
@pytest.mark.parametrize(
    ("plant", "case", "cause"),
    [
        (
            "faults:causal_flag_forgets_padding",
            HEALTHY.replace("flash", "flash_causal"),
            "the causal flag, flash and padding;",
        ),
        ("triage.faults:earlier_request_leaks", HEALTHY, "an earlier request"),
        ("detection.plants:no_eos_read_as_eos_at_zero", HEALTHY, "stop tokens, a batch of 2"),
        ("detection.plants:bias_added_before_the_sum", HEALTHY.replace("tp1", "tp4"), "2 ranks;"),
        ("detection.plants:window_ignored", HEALTHY.replace("llama", "mistral"), "37 new tokens"),
        ("faults:sampler_too_cold", f"{HEALTHY}-chat", "sampling"),
        ("faults:layer_raises", HEALTHY, "no flag;"),
        ("faults:bos_missing", "gemma-tiny-flash-reuse-bucket_internal-tp1-fp32-rows16", "no flag;"),
    ],
)
def test_the_printed_command_replays_each_kind_of_failure(command, plant, case, cause):
    status, output = command("triage", "--device", "cpu", "--plant", f"tests.{plant}", case)
    assert status == 1
    assert line(output, "Cause").startswith(f"needs {cause}"), output
    words = replay_words(output)
    assert command(*words)[0] == 1
    assert command(*(word for word in words if word not in ("--plant", f"tests.{plant}")))[0] == 0


@nightly
def test_a_plug_in_that_runs_one_row_at_a_time(command, tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples/plugin_engine.py", tmp_path)
    (record := tmp_path / "uncached-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: uncached\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[gaudi_models.engines]\nuncached = plugin_engine:UncachedEngine\n")
    monkeypatch.syspath_prepend(tmp_path)
    engine = ("--device", "cpu", "--engine", "uncached", "--plant", "tests.triage.faults:plug_in_scale_of_layer_1")
    status, output = command("triage", *engine, "llama-tiny-flash-no_reuse-bucket_none-tp1-fp32")
    assert status == 1
    assert line(output, "Cause").endswith("flash and the KV cache could not be left out")
    assert line(output, "Where").startswith("layer 1, attention scores, in prefill")


def test_a_case_that_passes_exits_with_0(command):
    status, output = command("triage", "--device", "cpu", "--bisect", HEALTHY)
    assert (status, "Shrinking" in output) == (0, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["llama-tiny-nonsense"], "is not a case id"),
        (["qwen2-full_7b-flash-reuse-bucket_internal-tp1-bf16", "--device", "cpu"], "gaudi-models baselines record"),
        ([], "either a case id"),
        ([HEALTHY, "--no-such-flag"], "unrecognized"),
        ([HEALTHY, "--plant", "tests.faults:misspelt"], "cannot import"),
        (["--", "--model", "llama-tiny", "--no-such-flag"], "unrecognized"),
        (["--requests", "[{", "--", "--model", "llama-tiny", "-d", "cpu"], "not valid JSON"),
        (
            ["--requests", '[{"prompts":[[999]],"max_new_tokens":1}]', "--", "--model", "llama-tiny", "-d", "cpu"],
            "vocabulary",
        ),
    ],
)
def test_could_not_run_is_2_or_for_git_bisect_125(command, words, message):
    status, output = command("triage", *words)
    assert (status, message in output) == (2, True), output
    assert command("triage", "--bisect", *words)[0] == 125


def test_the_flags_of_every_case_parse_back_to_its_options(suite, tmp_path):
    parser = build_parser()
    for case in Selection().output_cases():
        scenario = suite.references.with_files(Platform().scenario(case))
        if case.fp8:
            scenario = with_fp8_files(scenario, suite.references.checkpoint(case.spec), tmp_path / case.id)
        args = parser.parse_args(["generate", *generate_flags(scenario)])
        assert (run_options(args), args.world_size or 1) == (scenario.options, scenario.world_size)


@pytest.mark.parametrize("length", [3, 3000])
def test_requests_that_flags_cannot_say_travel_as_json(length, tmp_path):
    requests = (Request([[5] * length], 2, 0, 9, (9,)), Request([[0], [7, 8]], 1, 6, sampling=Sampling(0.5, 4, seed=0)))
    scenario = Platform().scenario(Selection().output_cases()[0]).with_workload(requests=requests)
    words = shlex.split(replay_command(scenario, TINY["gemma"].checkpoint(), [], tmp_path / "long one.json"))
    assert tuple(read_requests(words[words.index("--requests") + 1])) == requests
    assert max(map(len, words)) < 2000


def test_a_case_is_not_replayed_in_a_shell_that_asks_for_fp8(command, monkeypatch):
    monkeypatch.setenv("QUANT_CONFIG", "maxabs_quant.json")
    status, output = command("triage", "--replay", "gemma-tiny-flash-reuse-bucket_internal-tp1-bf16")
    assert (status, "QUANT_CONFIG is set" in output) == (2, True)
