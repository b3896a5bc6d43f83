"""The whole command, on checkpoints that only transformers can run."""

import json

import pytest

from tests.architectures.building import build
from tests.triage.test_triage_command import line, replay_words

nightly = pytest.mark.nightly
STOCK = ("--engine", "transformers")
PLAIN = "eager-no_reuse-bucket_none-tp1-fp32"


def without(words, fault):
    return [word for word in words if word not in ("--plant", fault)]


@pytest.mark.parametrize(
    ("kind", "fault", "place"),
    [
        ("gpt2", "fused_qkv_of_layer_1", "layer 1, attn.c_attn, in prefill"),
        pytest.param("gemma3", "key_norm_of_layer_1", "layer 1, self_attn.k_norm, in prefill", marks=nightly),
        pytest.param("deepseek_v3", "routed_scale_of_layer_1", "layer 1, mlp.gate, in prefill", marks=nightly),
        pytest.param("gpt_oss", "high_sinks_in_layer_1", "layer 1, self_attn, in prefill", marks=nightly),
        pytest.param("bamba", "state_lost_in_layer_0", "layer 0, mamba, in decode", marks=nightly),
    ],
)
def test_a_fault_is_shrunk_located_and_replayed(command, tmp_path, kind, fault, place):
    fault, flags = f"tests.triage.faults:{fault}", ("--device", "cpu", "--bf16", "--batch_size", 2)
    model = ("--model", build(kind, tmp_path / kind), "--max_new_tokens", 8)
    status, output = command("triage", *STOCK, "--plant", fault, "--", *model, *flags)
    assert status == 1, output
    assert "the batch" in line(output, "Cause").partition(";")[2]
    assert line(output, "Where").startswith(place), output
    assert command(*replay_words(output))[0] == 1
    assert command(*without(replay_words(output), fault))[0] == 0


@nightly
@pytest.mark.parametrize("start", ["case", "flags"])
def test_the_users_prompts_and_trust_reach_the_replay(command, tmp_path, start):
    folder, prompts = build("gpt2", tmp_path / "mine"), tmp_path / "prompts.jsonl"
    rows = [{"prompt": "Quokkas are"}, {"messages": [{"role": "user", "content": "Quote a quokka"}]}]
    prompts.write_text("\n".join(map(json.dumps, rows)))
    fault, model = "tests.triage.faults:fused_qkv_of_layer_1", ("--model", folder, "--device", "cpu")
    words = (*model, f"gpt2-custom_mine-{PLAIN}-prompts") if start == "case" else ("--", *model)
    own = ("--prompts", prompts, "--max_new_tokens", 4, "--trust_remote_code")
    status, output = command("triage", *STOCK, "--plant", fault, *own, *words)
    assert status == 1, output
    assert line(output, "Where").startswith("layer 1, attn.c_attn")
    replay = replay_words(output)
    assert "--trust_remote_code" in replay
    assert "Quokkas are".startswith(replay[replay.index("--prompt") + 1])
    assert command(*replay)[0] == 1


def test_our_own_engine_names_those_that_can_run_it(command, tmp_path):
    status, output = command("triage", "--", "--model", build("gpt2", tmp_path), "--device", "cpu")
    assert (status, "--engine transformers" in output) == (2, True), output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--prompts", "a.txt", "--", "--prompt", "Hello"], "keep one"),
        (["--", "--prompts", "no-such-file.txt"], "no-such-file.txt"),
        (["--label", "mine", "--"], "goes with a case id"),
    ],
)
def test_flags_that_contradict_are_refused(command, words, message):
    status, output = command("triage", *words, "--model", "llama-tiny", "--device", "cpu")
    assert (status, message in output) == (2, True), output
