import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import gaudi_models
from gaudi_models.errors import OptionError
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.samples.specs import TINY, TINY_GPTQ
from tests.api.pairs import LEFT_PADDED, TOKENS, assert_close, ours, theirs

STOPS = {"eos_token_id": list(range(10, 40)), "pad_token_id": 10}
NO_STOPS = {"eos_token_id": None, "pad_token_id": 0}


@pytest.mark.parametrize(
    "settings",
    [
        NO_STOPS | {"max_new_tokens": 9},
        NO_STOPS | {"max_length": 31},
        STOPS | {"max_new_tokens": 30},
        STOPS | {"max_new_tokens": 12, "num_beams": 3, "num_return_sequences": 2, "length_penalty": 1.5},
        STOPS | {"max_new_tokens": 12, "min_new_tokens": 8, "suppress_tokens": list(range(100, 200))},
    ],
    ids=["greedy", "max_length", "stops", "beams", "penalties"],
)
def test_sequences_are_transformers(settings):
    models = ours(reuse_cache=True), theirs()
    assert torch.equal(*(model.generate(TOKENS, attention_mask=LEFT_PADDED, **settings) for model in models))


def test_beam_scores_and_each_steps_logits():
    settings = STOPS | {"attention_mask": LEFT_PADDED, "max_new_tokens": 6, "return_dict_in_generate": True}
    found = ours().generate(TOKENS, num_beams=3, **settings)
    assert_close(found.sequences_scores, theirs().generate(TOKENS, num_beams=3, output_scores=True, **settings)[1])
    assert_close(*(model.generate(TOKENS, output_logits=True, **settings).logits[:2] for model in (ours(), theirs())))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_embeddings_give_the_new_tokens_alone(family):
    model, settings = ours(family), NO_STOPS | {"attention_mask": LEFT_PADDED, "max_new_tokens": 7}
    found = model.generate(inputs_embeds=model.get_input_embeddings()(TOKENS), **settings)
    assert torch.equal(found, theirs(family).generate(TOKENS, **settings)[:, -7:])


def test_torchs_seed_fixes_a_sample():
    def sample(seed):
        torch.manual_seed(seed)
        return ours().generate(TOKENS[:1], do_sample=True, num_return_sequences=2, **NO_STOPS).tolist()

    first, second = sample(1)
    assert first != second
    assert sample(1) == [first, second] != sample(2)


def test_a_streamer_gets_the_text():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY["llama"].checkpoint().folder)
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    [sequence] = ours().generate(TOKENS[:1], streamer=streamer, max_new_tokens=30, **STOPS)
    assert "".join(streamer) == tokenizer.decode(sequence[27:])


def test_what_generate_does_not_do_is_refused():
    with pytest.raises(OptionError, match="does not support bucket_size"):
        ours().generate(TOKENS, bucket_size=16)


@pytest.mark.parametrize("family", TINY)
def test_transformers_loads_what_was_saved(family, tmp_path):
    import transformers

    model = ours(family, fused_qkv=family in ("llama", "qwen2"))
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 0.9
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert loaded.dtype == torch.float32
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template
    again = load_reference(DecoderCheckpoint(tmp_path)), gaudi_models.from_pretrained(tmp_path, device="cpu")
    for other in again:
        assert_close(other(TOKENS).logits, model(TOKENS).logits)


def test_saving_again_leaves_no_old_shard_and_keeps_the_generation_config(tmp_path):
    model = ours()
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    assert json.loads((tmp_path / "generation_config.json").read_text())["repetition_penalty"] == 1.5
    penalized = gaudi_models.from_pretrained(tmp_path, device="cpu").generate(TOKENS)
    assert torch.equal(penalized, ours().generate(TOKENS, repetition_penalty=1.5))


def test_a_checkpoint_that_holds_q_k_and_v_as_one_loads(make_tiny):
    folder = make_tiny("qwen2")
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if "q_proj" in name]:
        parts = [weights.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        weights[name.replace("q_proj", "qkv_proj")] = torch.cat(parts)
    save_file(weights, folder / "model.safetensors")
    for model in (gaudi_models.from_pretrained(folder, device="cpu"), load_reference(DecoderCheckpoint(folder))):
        assert_close(model(TOKENS).logits, theirs("qwen2")(TOKENS).logits)


def test_a_quantised_model_generates_and_is_neither_saved_nor_trained(tmp_path):
    checkpoint = TINY_GPTQ["llama"].checkpoint()
    model, settings = gaudi_models.from_pretrained(checkpoint.folder, device="cpu"), NO_STOPS | {"max_new_tokens": 5}
    assert torch.equal(model.generate(TOKENS, **settings), load_reference(checkpoint).generate(TOKENS, **settings))
    for refused in (model.train, lambda: model.save_pretrained(tmp_path)):
        with pytest.raises(OptionError, match="is quantised"):
            refused()
