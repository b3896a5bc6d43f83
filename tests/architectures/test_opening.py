"""What is read from any folder: its sizes, its own code, and its weights from disk."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from gaudi_models.errors import CheckpointError, GaudiModelsError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.passes import greedy_tokens, score
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import TINY
from tests.architectures.building import POSITIONS, VOCABULARY, build
from tests.architectures.judging import PROMPTS, judged, opened, recorded
from tests.helpers import edit_json

OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({ran!r}).touch()

class HalvedConfig(LlamaConfig):
    model_type = "halved"

class HalvedForCausalLM(LlamaForCausalLM):
    config_class = HalvedConfig

    def __init__(self, config):
        super().__init__(config)
        self.lm_head.register_forward_hook(lambda _, __, logits: logits / 2)
"""


@pytest.mark.parametrize(
    ("model_type", "heads", "positions"),
    [("gpt2", 4, POSITIONS), ("opt", 4, POSITIONS), ("mamba", 1, None), ("jamba", 4, None), ("gemma3", 4, None)],
)
def test_sizes(model_type, heads, positions, tmp_path):
    checkpoint = Checkpoint(build(model_type, tmp_path))
    found = checkpoint.vocab_size, checkpoint.num_layers, checkpoint.num_heads, checkpoint.max_positions
    assert found == (VOCABULARY, 2, heads, positions)


def test_the_sizes_of_a_plain_config_need_no_model():
    checkpoint = TINY["llama"].files()
    assert (checkpoint.vocab_size, checkpoint.num_heads, checkpoint.max_positions) == (259, 12, None)
    assert "architecture" not in vars(checkpoint)


def test_a_text_may_fill_the_learned_positions_and_no_more(tmp_path):
    model = load_reference(Checkpoint(build("gpt2", tmp_path)))
    assert score(model, [5] * (POSITIONS - 1), [6, 7], shifts=(0, 20)).isfinite().all()
    for work in (lambda: score(model, [5] * POSITIONS, [6, 7]), lambda: greedy_tokens(model, [[5] * POSITIONS], 2)):
        with pytest.raises(GaudiModelsError, match="need 513 positions, and this model has only 512"):
            work()


@pytest.mark.parametrize("model_type", ["deepseek_v3", "bamba", "gpt2"])
def test_layers_left_on_disk_give_the_same_figures(model_type, tmp_path):
    checkpoint = Checkpoint(build(model_type, tmp_path))
    whole, offloaded = load_reference(checkpoint), load_reference(checkpoint, by_layer=True)
    assert torch.equal(*(score(model, PROMPTS[0], [7, 8, 9]) for model in (whole, offloaded)))
    in_layers = [weight for name, weight in offloaded.named_parameters() if ".0." in name or ".1." in name]
    assert {weight.device.type for weight in in_layers} == {"meta"}


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked on stdin"))
    folder, ran = build("llama", tmp_path / "halved"), tmp_path / "ran"
    model = opened(folder)
    plain = recorded(model)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits / 2)
    (folder / "halved.py").write_text(OWN_CODE.format(ran=str(ran)))
    classes = {"AutoConfig": "halved.HalvedConfig", "AutoModelForCausalLM": "halved.HalvedForCausalLM"}
    edit_json(folder / "config.json", model_type="halved", auto_map=classes)
    with pytest.raises(CheckpointError, match="--trust_remote_code"):
        judged(folder, [plain])
    assert not ran.exists()
    outcomes = judged(folder, [recorded(model), plain], trusts_code=True)
    assert [each.status for each in outcomes] == [Status.PASS, Status.REGRESSION]


@pytest.mark.parametrize(("model_type", "cause"), [("t5", "opens no causal LM"), ("unheard_of", "does not know")])
def test_what_is_no_causal_lm_is_refused(model_type, cause, tmp_path):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    with pytest.raises(CheckpointError, match=cause):
        Checkpoint(tmp_path).architecture.skeleton  # noqa: B018


def test_the_layer_that_drafts_further_tokens_is_no_stray(tmp_path):
    path = build("deepseek_v3", tmp_path) / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(path).items()}
    save_file(weights | {"model.layers.2.eh_proj.weight": torch.ones(8)}, path, metadata={"format": "pt"})
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(CheckpointError, match="eh_proj"):
        load_reference(Checkpoint(tmp_path))
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    load_reference(Checkpoint(tmp_path))
