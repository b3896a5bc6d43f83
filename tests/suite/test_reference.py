import sys

import pytest

from gaudi_models.generation.text import load_tokenizer
from gaudi_models.layers.basic import Linear
from gaudi_models.suite.baseline import OutputBaseline
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.outputs import record_outputs
from gaudi_models.suite.store import BaselineStore
from gaudi_models.suite.subjects import TINY
from tests.helpers import ROOT, run_program


def assert_like_the_shipped(baseline, name):
    shipped = BaselineStore(ROOT / "baselines").read(OutputBaseline, name)
    assert baseline.origin.fingerprint == shipped.origin.fingerprint
    for request, stored in zip(baseline.workloads["mixed"], shipped.workloads["mixed"], strict=True):
        for row, expected in zip(request.rows, stored.rows, strict=True):
            assert row.token_ids == expected.token_ids
            for step, wanted in zip(row.top_logprobs, expected.top_logprobs, strict=True):
                assert list(step.values()) == pytest.approx(list(wanted.values()), abs=2e-3)


@pytest.mark.parametrize(("family", "by_layer"), [("qwen2_moe", True), ("gemma", True), ("llama", False)])
def test_the_shipped_baseline_is_reproduced_without_our_layers(family, by_layer, monkeypatch):
    monkeypatch.delattr(Linear, "forward")
    subject = TINY[family]
    assert_like_the_shipped(record_outputs(subject, subject.checkpoint(), ["mixed"], by_layer), subject.name)


@pytest.mark.parametrize("family", TINY)
def test_loading_the_reference_leaves_the_fingerprint_alone(family):
    checkpoint = TINY[family].checkpoint()
    before = checkpoint.fingerprint()
    load_tokenizer(checkpoint)
    load_reference(checkpoint)
    assert checkpoint.fingerprint() == before


@pytest.mark.nightly
@pytest.mark.usefixtures("real_weights")
def test_a_model_that_does_not_fit_is_recorded_layer_by_layer(tmp_path):
    # SmolLM2 needs 538 MB in fp32. The cap leaves less than that, once the libraries are loaded.
    script = f"""
import resource, sys, psutil
from transformers import AutoTokenizer, LlamaForCausalLM
import gaudi_models.suite.reference.outputs
from gaudi_models.cli.main import main
cap = psutil.Process().memory_info().data + 520_000_000
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
sys.exit(main("baselines record --tier small --only llama-small --gate outputs --baselines {tmp_path}".split()))
"""
    done = run_program(sys.executable, "-c", script, OMP_NUM_THREADS="2", TOKENIZERS_PARALLELISM="false")
    assert done.returncode == 0, done.stderr[-2000:]
    assert "layer by layer" in done.stderr
    assert_like_the_shipped(BaselineStore(tmp_path).read(OutputBaseline, "llama-small"), "llama-small")
