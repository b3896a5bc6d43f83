import shutil
import sys

import pytest
from safetensors.torch import save_file

from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.runtime.layers.basic import Linear
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.outputs import record_outputs
from gaudi_models.suite.samples.specs import SMALL, TINY
from gaudi_models.suite.store.folder import BaselineStore
from gaudi_models.suite.store.formats import OutputBaseline
from tests.helpers import ROOT, run_program


def assert_like_the_shipped(baseline, name):
    shipped = BaselineStore(ROOT / "baselines").read(OutputBaseline, name)
    assert baseline.origin.fingerprint.startswith(shipped.origin.fingerprint)
    for request, stored in zip(baseline.workloads["mixed"], shipped.workloads["mixed"], strict=True):
        for row, expected in zip(request.rows, stored.rows, strict=True):
            assert row.token_ids == expected.token_ids
            for step, wanted in zip(row.top_logprobs, expected.top_logprobs, strict=True):
                assert list(step.values()) == pytest.approx(list(wanted.values()), abs=2e-3)


@pytest.mark.nightly
@pytest.mark.parametrize(("family", "by_layer"), [("qwen2_moe", True), ("gemma", True), ("llama", False)])
def test_the_shipped_baseline_is_reproduced_without_our_layers(family, by_layer, monkeypatch):
    monkeypatch.delattr(Linear, "forward")
    spec = TINY[family]
    assert_like_the_shipped(record_outputs(spec, spec.checkpoint(), ["mixed"], by_layer), spec.name)


@pytest.mark.parametrize("name", [spec.name for spec in (*TINY.values(), *SMALL.values())])
def test_every_shipped_baseline_has_rows_that_end_apart(name):
    rows = BaselineStore(ROOT / "baselines").read(OutputBaseline, name).workloads["mixed"][1].rows
    assert [row.finish_reason for row in rows] == ["stop", "stop", "length"]
    assert len({len(row.token_ids) for row in rows}) == 3


@pytest.mark.parametrize("family", TINY)
def test_loading_the_reference_leaves_the_fingerprint_alone(family):
    checkpoint = TINY[family].checkpoint()
    before = checkpoint.fingerprint()
    load_tokenizer(checkpoint)
    load_reference(checkpoint)
    assert checkpoint.fingerprint() == before


@pytest.mark.nightly
def test_a_model_that_does_not_fit_is_recorded_layer_by_layer(real_weights, tmp_path):
    # In shards, as large checkpoints come: the file being read is mapped whole, and that counts against the cap.
    folder = shutil.copytree(real_weights.folder, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    names = sorted(real_weights.tensor_files)
    for shard in range(8):
        save_file({name: real_weights.read(name) for name in names[shard::8]}, folder / f"{shard}.safetensors")
    # SmolLM2 needs 538 MB in fp32. The cap leaves less than that, once the libraries are loaded.
    script = f"""
import resource, sys, psutil
from transformers import AutoTokenizer, LlamaForCausalLM
from gaudi_models.suite.reference.outputs import WORKLOADS
from gaudi_models.cli.main import main
del WORKLOADS["long"], WORKLOADS["chat"]
cap = psutil.Process().memory_info().data + 520_000_000
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
sys.exit(main("baselines record --model {folder} --gate outputs --baselines {tmp_path}".split()))
"""
    # The cap counts address space. Left to itself, glibc keeps 300 MB of that which was freed and never touched.
    variables = {"MALLOC_MMAP_THRESHOLD_": "131072", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    done = run_program(sys.executable, "-c", script, **variables)
    assert done.returncode == 0, done.stderr[-2000:]
    assert "layer by layer" in done.stderr
    assert_like_the_shipped(BaselineStore(tmp_path).read(OutputBaseline, "llama-custom_sharded"), "llama-small")
