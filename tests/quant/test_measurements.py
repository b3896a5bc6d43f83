"""A calibration serves the model and adapter that it was made on, and no run loses it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from gaudi_models.base.fp8_config import read_fp8_config
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.adapters import WEIGHTS_FILE
from gaudi_models.inputs.measurements import Measurements, add_measurements, measurements_path
from gaudi_models.suite.samples.adapters import build_adapter
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import edit_json


@pytest.fixture
def run(command, quant_config, tmp_path):
    def run(mode, *words, name="generate", family="llama"):
        own = ["-o", tmp_path / "trace.json"] if name == "trace" else ["--warmup", 0, "--n_iterations", 1]
        model = ["--model", TINY[family].checkpoint().folder, "--device", "cpu", "--max_new_tokens", 2]
        return command(name, *model, "--quant_config", quant_config(mode), *own, *words)

    return run


@pytest.fixture
def config(quant_config):
    return read_fp8_config(quant_config("MEASURE"))


def stored(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def maxabs(path):
    return json.loads(path.read_text())["maxabs"]


@pytest.mark.parametrize("kind", ["lora", "prefix"])
def test_what_was_measured_includes_the_adapter_by_its_content(run, config, tmp_path, kind):
    (adapter := tmp_path / "adapter").mkdir()
    build_adapter(kind, TINY["llama"].checkpoint(), adapter)
    assert run("MEASURE")[0] == 0
    for mode in ("QUANTIZE", "MEASURE"):
        status, output = run(mode, "--peft_model", adapter)
        assert (status, "measured with no adapter" in output) == (2, True)

    measurements_path(config).unlink()
    assert run("MEASURE", "--peft_model", adapter)[0] == 0
    assert run("QUANTIZE", "--peft_model", shutil.copytree(adapter, tmp_path / "copy"))[0] == 0
    assert "measured with an adapter" in run("QUANTIZE")[1]
    save_file({name: 6 * each for name, each in load_file(adapter / WEIGHTS_FILE).items()}, adapter / WEIGHTS_FILE)
    assert "measured with another adapter" in run("QUANTIZE", "--peft_model", adapter)[1]


def test_a_file_of_version_1_serves_its_base_model_and_can_be_extended(run, config):
    assert run("MEASURE", "--prompt", "a")[0] == 0
    fingerprint = TINY["llama"].checkpoint().fingerprint().partition("-")[0]
    edit_json(path := measurements_path(config), drop=["adapter"], version=1, fingerprint=fingerprint)
    old = path.read_bytes()
    assert run("QUANTIZE")[0] == 0
    assert run("MEASURE")[0] == 0
    assert path.with_suffix(".previous.json").read_bytes() == old


@pytest.mark.parametrize("name", ["trace", "generate"])
def test_measuring_another_model_is_refused_before_the_work(run, config, name):
    assert [run("MEASURE", "--prompt", prompt)[0] for prompt in ("a", "Something longer")] == [0, 0]
    before = stored(folder := measurements_path(config).parent)
    status, output = run("MEASURE", name=name, family="gemma")
    assert (status, "measured on another model" in output, len(output.splitlines())) == (2, True, 1)
    assert (len(before), stored(folder)) == (2, before)


def test_a_short_run_lowers_no_measurement(run, config):
    assert run("MEASURE", "--batch_size", 8)[0] == 0
    calibration = maxabs(path := measurements_path(config))
    assert [run("MEASURE", "--prompt", "a", name="trace")[0] for _ in range(2)] == [0, 0]
    assert all(maxabs(path)[name] >= size for name, size in calibration.items())


def test_files_that_are_not_this_calibrations_stay(run, config):
    (path := measurements_path(config)).parent.mkdir()
    path.write_text('{"mine": 1}')
    assert run("MEASURE")[0] == 2
    spare = path.rename(path.with_suffix(".previous.json"))
    for size in (1.0, 2.0):
        add_measurements(config, Measurements("m", "f", {"x": size}))
    assert (spare.read_text(), maxabs(path)) == ('{"mine": 1}', {"x": 2.0})


def test_runs_at_once_lose_nothing(config):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: add_measurements(config, Measurements("m", "f", {str(n): 1.0})), range(16)))
    with pytest.raises(GaudiModelsError, match="measurements are in") as refusal:
        add_measurements(config, Measurements("other", "g", {"x": 5.0}))
    path = measurements_path(config)
    assert len(maxabs(path)) == 16
    assert maxabs(path.parent / str(refusal.value).rpartition("/")[2]) == {"x": 5.0}
