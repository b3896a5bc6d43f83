"""Finding, locking and choosing cards, on a host whose hl-smi is a script."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from gaudi_models.base.fp8_config import Fp8Config
from gaudi_models.base.options import RunOptions
from gaudi_models.devices.cards import require_cards
from gaudi_models.devices.choosing import Reservation, device_count, resolve_device
from gaudi_models.devices.locks import CardLocks
from gaudi_models.devices.mode import choose_mode
from gaudi_models.errors import DeviceError, OptionError
from gaudi_models.runtime.backends.hpu.quirks import Quirk, quirks_of
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.reference.capacity import require_memory
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import TINY
from gaudi_models.suite.session import temporary_suite
from tests.helpers import run_program

FOUR_CARDS = "0, 6, HL-225, 98304\n1, 2, HL-225, 98304\n2, 3, HL-225, 98304\n3, 7, HL-225, 98304\n"
CASE = "gemma-tiny-flash-reuse-bucket_internal-tp{}-bf16"


@pytest.mark.parametrize(
    ("answer", "modules"),
    [
        (FOUR_CARDS, [2, 3, 6, 7]),
        ("0, N/A, HL-338, 131072 MiB\r\n", [0]),
        ("Warning: old driver\n1,5,HL-325L,9\n", [5]),
    ],
)
def test_cards_go_by_module_id(gaudi_host, answer, modules):
    gaudi_host(answer)
    assert [card.module for card in require_cards()] == modules
    assert (resolve_device("auto"), device_count("hpu")) == ("hpu", len(modules))


def test_a_host_with_a_broken_driver_does_not_fall_back_to_the_cpu(gaudi_host):
    gaudi_host("habanalabs driver is not loaded", status=1)
    with pytest.raises(DeviceError, match="driver is not loaded"):
        device_count(resolve_device("auto"))


@pytest.mark.parametrize(
    ("value", "error"), [("", "unset it"), ("2,2", "different"), ("a", "0 to 7"), ("1", "module 1")]
)
def test_a_wrong_visible_list_is_named(gaudi_host, monkeypatch, value, error):
    gaudi_host(FOUR_CARDS)
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", value)
    with pytest.raises(DeviceError, match=f"HABANA_VISIBLE_MODULES.*{error}"):
        require_cards()


def test_reservations_never_share_a_card_and_keep_to_the_visible_ones(gaudi_host, monkeypatch):
    gaudi_host(FOUR_CARDS)
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "7, 6,3")
    with contextlib.closing(Reservation("hpu", 2, "lazy")) as two, contextlib.closing(Reservation("hpu", 1, "")) as one:
        assert [each.environment["HABANA_VISIBLE_MODULES"] for each in (two, one)] == ["7,6", "3"]
        with pytest.raises(DeviceError, match="other runs held the cards"):
            CardLocks([2, 3], 2, wait_seconds=0)
        CardLocks([2], 1, wait_seconds=0).close()  # the failed attempt kept nothing


def test_a_killed_run_frees_its_card(gaudi_host):
    gaudi_host(FOUR_CARDS)
    code = "from gaudi_models.devices.locks import CardLocks; CardLocks([2], 1); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(DeviceError):
            CardLocks([2], 1, wait_seconds=0)
        holder.kill()
        with contextlib.closing(CardLocks([2], 1, wait_seconds=30)) as locks:
            assert locks.modules == [2]


def test_a_model_too_large_for_the_cards_is_named(gaudi_host):
    gaudi_host(FOUR_CARDS)
    big = TINY["llama"].checkpoint()
    big.override({"hidden_size": 8184, "intermediate_size": 28672, "num_hidden_layers": 80})
    options = RunOptions("hpu", "bfloat16")
    require_memory("big", big, options, ranks=2)
    require_memory("big", big, replace(options, fp8=Fp8Config()), ranks=1)
    with pytest.raises(DeviceError, match="big needs about 143 GB in bfloat16, and 1 of these cards hold 96"):
        require_memory("big", big, options, ranks=1)


@pytest.mark.parametrize(
    ("variable", "options", "mode"),
    [
        (None, {}, "eager"),
        (None, {"graphs": True}, "lazy"),
        ("2", {}, "lazy"),
        ("0", {"compile": True}, "eager"),
        ("0", {"hpu_mode": "lazy"}, "lazy"),
    ],
)
def test_the_mode_follows_flags_and_variable(monkeypatch, variable, options, mode):
    monkeypatch.setattr(os, "environ", {} if variable is None else {"PT_HPU_LAZY_MODE": variable})
    assert choose_mode(RunOptions("hpu", **options)) == mode


def test_a_mode_that_contradicts_the_fast_path_is_refused(monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    with pytest.raises(OptionError, match="--torch_compile needs eager mode, and PT_HPU_LAZY_MODE=1"):
        choose_mode(RunOptions("hpu", compile=True))
    with pytest.raises(OptionError, match="neither --use_hpu_graphs"):
        RunOptions("hpu", compile=True, graphs=True)


def test_quirks_by_release_and_generation():
    assert quirks_of("1.22.0.740", "GAUDI3") == frozenset()
    assert quirks_of("1.24.1", "GAUDI") == {Quirk.NO_FUSED_ATTENTION, Quirk.NO_FUSED_EXPERTS, Quirk.NO_INT4}
    assert Quirk.NO_FP32_SOFTMAX in quirks_of("1.9.0", "GAUDI2") & quirks_of(None, "GAUDI2")


@pytest.mark.nightly
def test_two_workers_take_different_cards_and_list_what_needs_more(gaudi_host):
    opened = gaudi_host("0, 6, HL-325L, 131072\n1, 2, HL-325L, 131072\n")
    ids = [CASE.format(1), CASE.format(1) + "-graphs", CASE.format(4)]
    cases = [word for each in ids for word in ("--case", each)]
    done = run_program("pytest", "tests/test_matrix.py", "-pno:cacheprovider", "-n2", "--hpu-mode", "lazy", *cases)
    assert done.returncode == 0, done.stdout
    assert "device hpu," in done.stdout
    assert "1 skipped, not run: --device hpu: 4 needed, and this host has 2" in done.stdout
    assert sorted(opened.read_text().split()) == ["2", "6"]


@pytest.mark.nightly
def test_a_first_run_says_how_to_record_thresholds(gaudi_host):
    gaudi_host(FOUR_CARDS)
    case = CASE.format(1) + "-graphs-lazy_mode"
    done = run_program("pytest", "tests/test_matrix.py", "-pno:cacheprovider", "--gate", "throughput", "--case", case)
    assert done.returncode == 2
    assert f"pytest --gate throughput --update-baselines --device hpu --case {case}" in done.stdout


@pytest.mark.nightly
def test_generate_sets_the_mode_before_torch_is_imported_and_gives_each_rank_a_card(gaudi_host, tmp_path):
    opened = gaudi_host(FOUR_CARDS)
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def watch(event, args):\n"
        "    if event == 'import' and args[0] == 'torch':\n"
        "        assert os.environ['PT_HPU_LAZY_MODE'] == '1'\n"
        "sys.addaudithook(watch)\n"
    )
    flags = ["--model", TINY["gemma"].checkpoint().folder, "--output_dir", tmp_path, "--use_hpu_graphs"]
    flags += "--use_kv_cache --max_new_tokens 4 --warmup 0 --n_iterations 1".split()
    for ranks, modules in ((1, ["3"]), (2, ["3", "7"])):
        opened.write_text("")
        done = run_program("gaudi-models", "generate", *flags, "--world-size", ranks, HABANA_VISIBLE_MODULES="3,7")
        assert done.returncode == 0, done.stderr
        assert sorted(opened.read_text().split()) == modules
        # However it was loaded, the emulator is never passed off as a card.
        assert json.loads((tmp_path / "results.json").read_text())["device"].startswith("hpu-emulated")
        assert "They say nothing of a Gaudi's speed" in done.stdout


def test_make_test_hpu_fails_at_once_with_no_card(gaudi_host, tmp_path):
    gaudi_host("", status=1)
    done = run_program("make", "test_hpu", f"HPU_VENV={tmp_path / 'environment'}", MAKEFLAGS=None, ARGS=None)
    assert done.returncode == 2
    assert "make test_hpu DEVICE=hpu-emulated" in done.stderr
    assert not (tmp_path / "environment").exists()


@pytest.mark.nightly
def test_fp8_on_a_host_asks_the_card_for_its_generation(gaudi_host):
    gaudi_host(FOUR_CARDS)
    done = run_program("pytest", "--case", "gemma-tiny-flash-reuse-bucket_internal-tp1-bf16-fp8-flash_fp8-graphs")
    assert done.returncode == 0, done.stdout
    assert "device hpu," in done.stdout


def test_on_stock_torch_lazy_cases_are_not_run_and_eager_mode_takes_their_turns(gaudi_host, command):
    gaudi_host(FOUR_CARDS, has_fork=False)
    platform, case = Platform("hpu"), Case(TINY["gemma"])
    assert {each.hpu_mode for each in platform.in_turns([case, case])} == {"eager"}
    with temporary_suite(platform) as suite:
        outcome = suite.check_outputs(platform.in_turns([replace(case, fast_path="graphs")])[0])
    assert (outcome.status, "needs Intel's fork of torch" in outcome.summary) == (Status.NOT_RUN, True)
    status, output = command("generate", "--model", TINY["gemma"].checkpoint().folder, "--use_hpu_graphs")
    assert (status, "needs Intel's fork of torch" in output) == (2, True)
