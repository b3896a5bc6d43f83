"""What the training gate leaves out: anything random, memory, and use by others' loops."""

from unittest.mock import patch

import pytest
import torch

from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.reference.model import load_reference
from tests.api.pairs import LEFT_PADDED, TOKENS, assert_close, ours, theirs


def gradients(model, seed=0):
    torch.manual_seed(seed)
    model.zero_grad()
    model.train()(TOKENS, labels=TOKENS, output_router_logits=True).loss.backward()
    return {name: weight.grad.cpu() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_moe", "mixtral"])
@pytest.mark.parametrize("mask", [None, LEFT_PADDED.flip(1)], ids=["whole", "padded"])
def test_the_routers_loss(family, mask):
    labels = TOKENS if mask is None else TOKENS.masked_fill(mask == 0, -100)
    asked = {"attention_mask": mask, "labels": labels, "output_router_logits": True}
    found, wanted = (model(TOKENS, **asked) for model in (ours(family), theirs(family)))
    assert_close((found.loss, found.aux_loss), (wanted.loss, wanted.aux_loss), atol=1e-4)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_dropout_is_transformers_draw_for_draw_and_only_in_training(make_tiny, attention):
    reference = load_reference(DecoderCheckpoint(make_tiny("mistral", attention_dropout=0.3)), attention=attention)
    losses = []
    for model in (ours("mistral", attention_dropout=0.3, attn_implementation=attention), reference):
        torch.manual_seed(0)
        losses.append([model.train(mode)(TOKENS, labels=TOKENS).loss.item() for mode in (True, False)])
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert abs(losses[0][0] - losses[0][1]) > 0.01


def test_checkpointing_keeps_less_and_repeats_the_random_draws():
    def run(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            return gradients(model), sum(kept)

    model = ours("mixtral", attention_dropout=0.3, router_jitter_noise=0.1)
    wanted, much = run(model)
    model.gradient_checkpointing_enable()
    found, little = run(model)
    assert_close(found, wanted, atol=1e-6)
    assert little < much / 4


def test_transformers_trainer_lowers_the_loss(tmp_path):
    import transformers

    model, rows = ours(), [{"input_ids": row, "labels": row} for row in TOKENS]
    before = model(TOKENS, labels=TOKENS).loss.item()
    settings = {"max_steps": 4, "learning_rate": 1e-3, "gradient_checkpointing": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert model.eval()(TOKENS, labels=TOKENS).loss.item() < before - 1


@pytest.mark.card(emulated=True)
def test_backward_goes_through_the_fused_ops_with_their_dropout(card):
    model = ours(device="hpu-emulated", hpu_mode=card.options.hpu_mode, use_flash_attention=True, attention_dropout=0.3)
    bridge = model._backend.bridge
    with patch.object(bridge.attention, "apply", wraps=bridge.attention.apply) as kernel:
        found = gradients(model)
    assert {call.args[4] for call in kernel.call_args_list} == {0.3}
    name, direction = "model.layers.0.self_attn.v_proj.weight", 1e-2
    losses = []
    for step in (direction, -2 * direction):  # the same draws on either side of the weights
        with torch.no_grad():
            model.get_parameter(name).add_((step * found[name] / found[name].norm()).to("hpu"))
        torch.manual_seed(0)
        losses.append(model(TOKENS, labels=TOKENS).loss.item())
    assert (losses[0] - losses[1]) / (2 * direction) == pytest.approx(found[name].norm().item(), rel=0.01)


@pytest.mark.card(emulated=True)
@pytest.mark.parametrize("key", ["use_fused_rope", "use_fused_rms_norm"])
def test_a_config_key_switches_its_fused_op_off(card, key):
    def calls(**settings):
        model = ours(device="hpu-emulated", hpu_mode=card.options.hpu_mode, **settings)
        kernel = getattr(model._backend.bridge, key.removeprefix("use_fused_"))
        with patch.object(kernel, "apply", wraps=kernel.apply) as apply:
            model(TOKENS)
        return apply.call_count

    assert calls() > calls(**{key: False}) == 0
