import pytest
import torch

from gaudi_models.errors import OptionError
from gaudi_models.suite.samples.specs import TINY
from tests.api.pairs import LEFT_PADDED, TOKENS, assert_close, ours, theirs

FLASH = {"use_flash_attention": True}
PATHS = {"eager": {}, "flash": FLASH, "flash_causal": FLASH | {"flash_attention_causal_mask": True}}
MASKS = {"none": None, "left": LEFT_PADDED, "right": LEFT_PADDED.flip(1), "holes": (TOKENS % 4 > 0).long()}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("family", TINY)
def test_logits_hidden_states_and_attentions_under_any_mask(family, path):
    models = ours(family, **PATHS[path]), theirs(family)
    for mask in MASKS.values():
        asked = {"attention_mask": mask, "output_hidden_states": True, "output_attentions": True}
        found, wanted = (model(TOKENS, **asked) for model in models)
        real = torch.ones_like(TOKENS).bool() if mask is None else mask.bool()
        assert_close(found.logits[real], wanted.logits[real])
        assert_close(*([each[real] for each in output.hidden_states] for output in (found, wanted)))
        assert_close(*([each.transpose(1, 2)[real] for each in output.attentions] for output in (found, wanted)))


@pytest.mark.parametrize("family", TINY)
def test_embeddings_positions_and_labels(family):
    model, positions = ours(family), torch.arange(0, 54, 2)[None]
    asked = {"position_ids": positions, "attention_mask": torch.ones_like(TOKENS)}
    asked["labels"] = TOKENS.masked_fill(TOKENS % 3 == 0, -100)
    found, wanted = model(inputs_embeds=model.get_input_embeddings()(TOKENS), **asked), theirs(family)(TOKENS, **asked)
    assert_close((found.loss, found.logits), (wanted.loss, wanted.logits))


def test_packed_texts_do_not_see_each_other():
    model, positions = ours(), torch.cat([torch.arange(10), torch.arange(17)])[None]
    assert_close(model(TOKENS, position_ids=positions, use_cache=False).logits[:, 10:], model(TOKENS[:, 10:]).logits)


@pytest.mark.parametrize("kept", [1, 4, torch.tensor([0, 20, 3])], ids=str)
def test_logits_to_keep(kept):
    assert_close(*(model(TOKENS, logits_to_keep=kept).logits for model in (ours(), theirs())))


@pytest.mark.parametrize(("family", "path"), list(zip(TINY, [*PATHS] * len(TINY), strict=False)))
def test_a_callers_own_decode_loop_past_the_caches_first_size(family, path):
    model, positions = ours(family, bucket_size=8, **PATHS[path]), (LEFT_PADDED.cumsum(1) - 1).clamp(min=0)
    past, logits = None, []
    for start, end in ((0, 7), (7, 8), (8, 9), (9, 23), *((step, step + 1) for step in range(23, 27))):
        new = {"input_ids": TOKENS[:, start:end], "position_ids": positions[:, start:end]}
        output = model(**new, attention_mask=LEFT_PADDED[:, :end], past_key_values=past, use_cache=True)
        past, logits = output.past_key_values, [*logits, output.logits]
    wanted, real = theirs(family)(TOKENS, LEFT_PADDED, positions).logits, LEFT_PADDED.bool()
    assert past.get_seq_length() == 27
    assert_close(torch.cat(logits, 1)[real], wanted[real])


def test_an_allocated_cache_is_reordered_cropped_and_used_again():
    model, order = ours(), torch.tensor([2, 0, 0])
    cache = model.allocate_kv_cache(3, 64, 26)
    model.update_sincos_cache(64)
    for tokens in (TOKENS.flip(1), TOKENS):
        assert model(tokens, use_cache=True).past_key_values is cache
        model.reorder_kv_cache(order)
        cache.crop(-2)
        found = model(tokens[order, -2:], past_key_values=cache).logits
        assert_close(found, theirs()(tokens[order]).logits[:, -2:])


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma"])
def test_fused_qkv_is_one_matmul_with_the_same_result(family):
    model = ours(family, fused_qkv=True)
    assert [name for name in model.state_dict() if "layers.0" in name and name.endswith("v_proj.weight")] == [
        "model.layers.0.self_attn.qkv_proj.weight"
    ]
    assert_close(model(TOKENS).logits, theirs(family)(TOKENS).logits)


def test_a_change_of_dtype_keeps_the_angles_exact():
    assert torch.equal(ours().to(torch.bfloat16)(TOKENS).logits, ours(dtype=torch.bfloat16)(TOKENS).logits)


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({}, "either input_ids"),
        ({"input_ids": TOKENS + 200}, "outside this model's vocabulary"),
        ({"input_ids": TOKENS, "attention_mask": LEFT_PADDED[:, 1:]}, "attention_mask is"),
        ({"input_ids": TOKENS, "position_ids": torch.arange(3)}, "position_ids is"),
        ({"input_ids": TOKENS, "labels": TOKENS[:1]}, "labels must have"),
        ({"input_ids": TOKENS, "past_key_values": [1]}, "must come from this model"),
    ],
)
def test_a_bad_argument_is_named(asked, reason):
    with pytest.raises(OptionError, match=reason):
        ours()(**asked)


def test_a_misspelt_keyword_is_named():
    with pytest.raises(OptionError, match="is it use_flash_attention"):
        ours(use_flash_atention=True)
