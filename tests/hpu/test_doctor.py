import functools

from gaudi_models.cli.main import main
from gaudi_models.engines.workers.pool import RankPool

DOCTOR = ["doctor", "--device", "hpu-emulated", "--hpu-mode", "lazy"]


def test_a_healthy_card_has_nothing_to_fix(capsys):
    assert main([*DOCTOR, "--emulated-card", "gaudi3"]) == 0
    output = capsys.readouterr().out
    assert "standing in for GAUDI3, release 1.24.1, lazy mode), 128 GB" in output
    assert output.count(" ok ") == 20
    assert "Nothing to fix" in output


def test_a_wrong_kernel_is_named_with_its_switch(capsys, monkeypatch):
    planted = functools.partialmethod(RankPool.call, fault="tests.hpu.faults:causal_flag_without_lengths")
    monkeypatch.setattr(RankPool, "call", planted)
    assert main(DOCTOR) == 1
    output = capsys.readouterr().out
    assert output.count("WRONG") == 2
    assert "in lazy mode, leave out --flash_attention_causal_mask" in output


def test_a_plugin_built_for_another_torch_is_explained(gaudi_host, tmp_path, capsys):
    gaudi_host("0, 0, HL-225, 98304\n")
    (tmp_path / "habana_frameworks.py").write_text("assert False, 'compiled for torch 2.7'")
    assert main(["doctor", "--hpu-mode", "eager"]) == 2
    output = capsys.readouterr().out
    assert "module 0 (HL-225, 96 GB)" in output
    assert "(compiled for torch 2.7); it needs Intel's habana-torch-plugin and the torch that came with it" in output


def test_stock_torch_is_tried_in_eager_mode_alone_and_deepspeeds_maker_is_named(gaudi_host, capsys):
    gaudi_host("0, 0, HL-225, 98304\n", has_fork=False)
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "hpu lazy: not run: lazy mode needs Intel's fork of torch" in output
    assert "(upstream, not Habana's fork)" in output
    assert main(["doctor", "--hpu-mode", "lazy"]) == 2
