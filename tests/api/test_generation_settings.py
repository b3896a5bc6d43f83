"""Each of transformers' generation settings is applied as transformers applies it, or refused, by every route."""

import functools
import json

import pytest
import torch
import transformers

import gaudi_models
from gaudi_models.errors import GaudiModelsError, OptionError
from gaudi_models.inputs.settings import Settings
from gaudi_models.inputs.transformers_compat import is_version_4
from gaudi_models.runtime.generation.settings import KEYWORDS
from gaudi_models.runtime.generation.strategy import read_strategy
from gaudi_models.suite.samples.specs import TINY
from tests.api.pairs import LEFT_PADDED, TOKENS, ours, theirs
from tests.helpers import edit_json

STOPS = list(range(10, 90))
USUAL = {"attention_mask": LEFT_PADDED, "eos_token_id": STOPS, "pad_token_id": 10, "max_new_tokens": 14}
WAYS = {"greedy": {}, "beams": {"num_beams": 3, "num_return_sequences": 2}}
# What a setting needs beside it, to have something to change.
NEEDS = {
    "no_repeat_ngram_size": {"eos_token_id": 10},
    "encoder_no_repeat_ngram_size": {"sequence_bias": [[[token], 20.0] for token in TOKENS[:, -1].tolist()]},
    "forced_eos_token_id": {"max_new_tokens": 2},
    "exponential_decay_length_penalty": {"eos_token_id": 10},
}
FILTERS = {"min_p": 0.3, "typical_p": 0.4, "epsilon_cutoff": 0.05, "eta_cutoff": 0.5, "top_h": 0.4}
QUICK = "--device cpu --use_kv_cache --warmup 0 --n_iterations 1 --max_new_tokens 24 --prompt abab".split()


@functools.cache
def models():
    return ours(), theirs()


@functools.cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(TINY["llama"].checkpoint().folder)


def settings_that_bite(free):
    """By name, given the new tokens of a run without them."""
    first, used = free[:, 0].tolist(), sorted(set(free.flatten().tolist()) - set(STOPS))
    return {
        "no_repeat_ngram_size": 1,
        "encoder_no_repeat_ngram_size": 1,
        "encoder_repetition_penalty": 3.0,
        "sequence_bias": [[[first[0]], -9.0], [[first[1], 177], 30.0]],
        "min_length": 38,
        "forced_eos_token_id": 11,
        "exponential_decay_length_penalty": (1, 1.7),
        "begin_suppress_tokens": first,
        "suppress_tokens": [token for token in STOPS if token != 11],
        "bad_words_ids": [[token] for token in used[:4]],
    }


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", [*settings_that_bite(TOKENS), "together"])
def test_a_setting_gives_transformers_tokens_in_a_padded_batch(name, way):
    if is_version_4() and way == "beams" and name in ("encoder_repetition_penalty", "together"):
        pytest.skip("transformers 4 gives the prompts' tokens to the wrong beams")
    usual = USUAL | WAYS[way] | NEEDS.get(name, {})
    free = models()[1].generate(TOKENS, **usual)
    settings = settings_that_bite(free[:, 27:])
    settings = settings | {"renormalize_logits": True} if name == "together" else {name: settings[name]}
    found, wanted = (model.generate(TOKENS, **usual, **settings).tolist() for model in models())
    assert found == wanted != free.tolist()


@pytest.mark.parametrize("way", WAYS)
def test_the_devices_penalties_keep_their_place_among_the_processors(way):
    settings = {"repetition_penalty": 1.7, "min_new_tokens": 4, "min_length": 99, "remove_invalid_values": True}
    settings |= {"forced_bos_token_id": 95, "begin_suppress_tokens": list(range(100, 259)), "attention_mask": None}
    settings |= {"sequence_bias": {(50,): 4.0}}
    assert torch.equal(*(model.generate(TOKENS[:, :1], **USUAL | WAYS[way] | settings) for model in models()))


def test_processors_see_only_the_new_tokens_after_embeddings():
    settings = USUAL | {"no_repeat_ngram_size": 1, "min_length": 36}
    embeddings = models()[1].get_input_embeddings()(TOKENS)
    assert torch.equal(*(model.generate(inputs_embeds=embeddings, **settings) for model in models()))


@pytest.mark.parametrize("name", FILTERS)
def test_draws_follow_transformers_filter(name):
    settings = {"do_sample": True, "temperature": 1.5, "top_k": 40, "max_new_tokens": 1, "pad_token_id": 0}
    prompt, wanted = TOKENS[:1, :3], {"return_dict_in_generate": True, "output_scores": True}
    if name == "top_h" and is_version_4():
        with pytest.raises(OptionError, match="switch it off"):
            models()[0].generate(prompt, top_h=0.4, **settings)
        return
    settings[name] = FILTERS[name]
    [shares] = models()[1].generate(prompt, **settings, **wanted).scores[0].softmax(-1)
    drawn = models()[0].generate(prompt, num_return_sequences=1500, seed=0, **settings)[:, -1]
    found = drawn.bincount(minlength=len(shares)) / len(drawn)
    assert torch.equal(found > 0, shares > 0)
    assert (shares > 0).sum() < 40
    assert (found - shares).abs().max() < 0.04


@pytest.mark.parametrize("way", WAYS)
def test_stop_strings_end_each_row_where_transformers_does(way):
    usual = USUAL | WAYS[way] | {"eos_token_id": 2, "pad_token_id": 2, "suppress_tokens": list(range(98, 259))}
    free = models()[1].generate(TOKENS, **usual)
    usual |= {"stop_strings": [tokenizer().decode(row) for row in (free[0, 30:32], free[-1, 33:35])]}
    found, wanted = (model.generate(TOKENS, tokenizer=tokenizer(), **usual).tolist() for model in models())
    assert found == wanted != free.tolist()
    with pytest.raises(OptionError, match="needs the keyword tokenizer"):
        models()[0].generate(TOKENS, **usual)


def test_every_setting_of_this_transformers_is_known_and_its_default_stays_on_the_device():
    values = transformers.GenerationConfig().to_dict()
    assert values.keys() <= set(KEYWORDS)
    assert read_strategy(Settings(values | {"min_p": 0.1}, "defaults"), 0).penalties is None


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_every_route_gives_the_same_tokens(file, make_tiny, command, tmp_path):
    folder, prompt = make_tiny("llama"), torch.tensor([tokenizer().encode("abab")])
    usual, setting = {"max_new_tokens": 24, "eos_token_id": None}, {"no_repeat_ngram_size": 1}
    wanted = models()[1].generate(prompt, **usual, **setting).tolist()
    assert wanted != models()[1].generate(prompt, **usual).tolist()

    def from_the_command_line(*flags):
        assert command("generate", "--model", folder, *QUICK, "--output_dir", tmp_path / "out", *flags)[0] == 0
        return [prompt[0].tolist() + json.loads((tmp_path / "out/results.json").read_text())["token_ids"][0]]

    assert models()[0].generate(prompt, transformers.GenerationConfig(**setting), **usual).tolist() == wanted
    assert from_the_command_line("--generation_config", json.dumps(setting)) == wanted
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / file).write_text((folder / file).read_text() if file == "config.json" else "{}")
    edit_json(folder / file, **setting)
    model = gaudi_models.from_pretrained(folder, device="cpu")
    assert model.generate(prompt, **usual).tolist() == from_the_command_line() == wanted
    assert model.generate(prompt, transformers.GenerationConfig(), **usual).tolist() == wanted
    assert model.generate(prompt, no_repeat_ngram_size=None, **usual).tolist() != wanted


@pytest.mark.parametrize(
    "setting",
    [{"guidance_scale": 2.0}, {"max_time": 5.0}, {"cache_implementation": "quantized"}, {"a_later_penalty": 0.5}],
    ids=str,
)
def test_every_route_refuses_what_is_not_applied_and_can_switch_it_off(setting, make_tiny, command, monkeypatch):
    start = transformers.GenerationConfig.__init__  # as a later release would be, with one more field
    monkeypatch.setattr(
        transformers.GenerationConfig,
        "__init__",
        lambda self, **values: start(self, **{"a_later_penalty": None} | values),
    )
    [name], folder = setting, make_tiny("llama")
    (folder / "generation_config.json").write_text(json.dumps(setting | {"_from_model_config": True}))
    model = gaudi_models.from_pretrained(folder, device="cpu")
    with pytest.raises(OptionError, match=name):
        models()[0].generate(TOKENS, **setting)
    for each, config in ((models()[0], transformers.GenerationConfig(**setting)), (model, None)):
        with pytest.raises(OptionError, match=f"pass {name}=None"):
            each.generate(TOKENS, config)
        assert torch.equal(each.generate(TOKENS, config, **{name: None}), models()[0].generate(TOKENS))
    status, said = command("generate", "--model", folder, *QUICK)
    assert status == 2
    assert f"--generation_config '{json.dumps({name: None})}'" in said
    assert command("generate", "--model", folder, *QUICK, "--generation_config", json.dumps({name: None}))[0] == 0


def test_an_entry_that_transformers_never_acts_on_is_refused_only_from_the_user(make_tiny, command):
    folder, entry = make_tiny("llama"), {"chat_format": "chatml"}
    (folder / "generation_config.json").write_text(json.dumps(entry | {"eos_token_id": 2}))
    model = gaudi_models.from_pretrained(folder, device="cpu")
    for config in (None, transformers.GenerationConfig.from_pretrained(folder)):
        assert torch.equal(model.generate(TOKENS, config), models()[0].generate(TOKENS, eos_token_id=2))
    status, said = command("generate", "--model", folder, *QUICK)
    assert (status, "chat_format" in said) == (0, True)
    assert command("generate", "--model", folder, *QUICK, "--generation_config", json.dumps(entry))[0] == 2
    with pytest.raises(OptionError, match="is it no_repeat_ngram_size"):
        model.generate(TOKENS, transformers.GenerationConfig(no_repeat_ngram=2))


@pytest.mark.parametrize(
    "setting", [{"no_repeat_ngram_size": -1}, {"sequence_bias": [[[], 1.0]]}, {"stop_strings": [3]}], ids=str
)
def test_a_bad_value_is_named(setting):
    with pytest.raises(GaudiModelsError, match=next(iter(setting))):
        models()[0].generate(TOKENS, **setting)
