"""Whole commands in processes of their own."""

import json
import socket

import pytest

from gaudi_models.devices.choosing import resolve_device
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.suite.samples.specs import SMALL, TINY
from tests.cli.test_generate import CONVERSATION, FIRST_PROMPT
from tests.helpers import run_program, started_program, transformers_tokens

SCRIPT = "examples/run_generation.py"
UPSTREAM_FLAGS = (
    "--trust_remote_code --n_iterations 1 --warmup 1 --bf16 --trim_logits --batch_size 1 --max_input_tokens 128 "
    "--max_new_tokens 128 --use_kv_cache --reuse_cache --bucket_size 128 --bucket_internal --use_hpu_graphs"
)


@pytest.fixture(autouse=True)
def free_cards(suite):
    """A command would wait for the cards that this worker's own pool holds."""
    suite.close()


@pytest.fixture
def device_flag(suite):
    """Nothing, unless this run was told to use another device than a command would pick."""
    device = suite.settings.platform.device
    return "" if device == resolve_device("auto") else f"--device {device}"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def deepspeed(ranks):
    return f"deepspeed --num_nodes 1 --num_gpus {ranks} --master_addr 127.0.0.1 --master_port {free_port()} {SCRIPT}"


def generate(command, checkpoint, folder):
    done = run_program(*command.split(), "--model_name_or_path", checkpoint.folder, "--output_dir", folder)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("Input/outputs:") == 1
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(
    "launch",
    [
        lambda: deepspeed(2),
        lambda: (
            f"torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {free_port()} {SCRIPT} "
            "--parallel_strategy tp"
        ),
        lambda: "gaudi-models generate --world-size 2",
    ],
    ids=["deepspeed", "torchrun", "world_size"],
)
def test_two_ranks_give_transformers_tokens_in_fp32(launch, tmp_path):
    checkpoint = TINY["qwen2_moe"].checkpoint()
    flags = "--device cpu --use_kv_cache --warmup 0 --n_iterations 1 --max_new_tokens 16"
    results = generate(f"{launch()} {flags}", checkpoint, tmp_path)
    prompt = load_tokenizer(checkpoint).encode(FIRST_PROMPT)
    assert results["token_ids"] == transformers_tokens(checkpoint.folder, [prompt], 16)
    assert (results["world_size"], results["dtype"]) == (2, "float32")


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("launcher", "strategy"),
    [("torchrun --nnodes 2 --nproc_per_node 2", "tp"), ("deepspeed --no_ssh --hostfile {hosts} --num_nodes 2", "none")],
    ids=["torchrun", "deepspeed"],
)
def test_two_nodes_of_two_ranks_give_transformers_tokens(launcher, strategy, tmp_path):
    checkpoint, hosts = TINY["qwen2_moe"].checkpoint(), tmp_path / "hostfile"
    hosts.write_text("localhost slots=2\n127.0.0.1 slots=2\n")
    launch = f"{launcher.format(hosts=hosts)} --master_addr 127.0.0.1 --master_port {free_port()}"
    flags = (
        f"--parallel_strategy {strategy} --device cpu --use_kv_cache --warmup 0 --n_iterations 1 --max_new_tokens 16"
    )
    second = f"{launch} --node_rank 1 {SCRIPT} {flags} --model_name_or_path {checkpoint.folder}"
    with started_program(*second.split()) as other:
        results = generate(f"{launch} --node_rank 0 {SCRIPT} {flags}", checkpoint, tmp_path)
        assert "Input/outputs:" not in other.communicate(timeout=120)[0]
    prompt = load_tokenizer(checkpoint).encode(FIRST_PROMPT)
    assert results["token_ids"] == transformers_tokens(checkpoint.folder, [prompt], 16)
    assert (results["world_size"], other.returncode) == (4, 0)


@pytest.mark.nightly
def test_deepspeed_carries_hccl_inside_graphs_on_the_emulated_card(tmp_path):
    checkpoint = TINY["qwen2_moe"].checkpoint()
    flags = "--device hpu-emulated --use_hpu_graphs --use_kv_cache --warmup 0 --n_iterations 1 --max_new_tokens 16"
    results = generate(f"{deepspeed(2)} {flags}", checkpoint, tmp_path)
    prompt = load_tokenizer(checkpoint).encode(FIRST_PROMPT)
    assert results["token_ids"] == transformers_tokens(checkpoint.folder, [prompt], 16)
    assert results["device"].startswith("hpu-emulated")


@pytest.mark.nightly
@pytest.mark.usefixtures("real_weights")
@pytest.mark.parametrize("flash", ["", "--use_flash_attention"])
def test_large_scores_stay_coherent_under_deepspeed_on_four_ranks(flash, device_flag, tmp_path):
    checkpoint = SMALL["qwen2_moe"].checkpoint()
    results = generate(f"{deepspeed(4)} {UPSTREAM_FLAGS} {flash} {device_flag}", checkpoint, tmp_path)
    [tokens], prompt = results["token_ids"], load_tokenizer(checkpoint).encode(FIRST_PROMPT)
    assert len(tokens) == 128
    assert tokens[:2] == transformers_tokens(checkpoint.folder, [prompt], 2)[0]
    assert len(set(tokens)) > 25  # rounded scores loop on one or two tokens


@pytest.mark.nightly
def test_a_sampled_chat_with_graphs(real_weights, device_flag, tmp_path):
    flags = f"--use_hpu_graphs --use_kv_cache --max_new_tokens 100 --do_sample --chat_template {CONVERSATION} --bf16"
    results = generate(
        f"python {SCRIPT} {flags} --batch_size 2 --warmup 1 --n_iterations 1 {device_flag}", real_weights, tmp_path
    )
    first, second = results["token_ids"]
    assert len(first) == len(second) == 100
    assert first != second
