import copy
import json
from unittest.mock import patch

import pytest
import transformers

from gaudi_models.base.options import RunOptions
from gaudi_models.cli.main import main
from gaudi_models.inputs.settings import Settings
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.suite.gates.scores import judge_evaluation
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import ROOT, load_engine, run_program

TEXTS = ["The kettle is on", "Rain fell on the roof all night, and by morning the lane had become a stream.", "Why"]


@pytest.fixture(scope="module")
def models():
    from lm_eval.models.huggingface import HFLM

    from gaudi_models.engines.evaluation import GaudiModelsLM

    checkpoint = TINY["gemma"].checkpoint()
    tokenizer, engine = load_tokenizer(checkpoint), load_engine(checkpoint.folder, attention="flash_causal")
    ours = GaudiModelsLM(engine, checkpoint, tokenizer, batch_size=2, buckets=[8, 24], max_length=48)
    return ours, HFLM(load_reference(checkpoint), tokenizer=tokenizer, max_length=48)


def ask(models, kind, arguments):
    from lm_eval.api.instance import Instance

    return [getattr(model, kind)([Instance(kind, {}, each, 0) for each in arguments]) for model in models]


def test_loglikelihood_is_lm_evals(models):
    ours, theirs = ask(models, "loglikelihood", [(text, " again.") for text in ["", *TEXTS]])
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]


def test_choices_of_one_token_share_a_row(models, monkeypatch):
    runner, rows = models[0].engine.generator.runner, []
    score = runner.score
    monkeypatch.setattr(runner, "score", lambda inputs, *more: rows.append(len(inputs.tokens)) or score(inputs, *more))
    asked = [(text, letter) for letter in "ABC" for text in TEXTS] + [(TEXTS[0], " again.")]
    ours, theirs = ask(models, "loglikelihood", asked)
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    assert sum(rows) == len(TEXTS) + 1


def test_rolling_loglikelihood_is_lm_evals(models):
    ours, theirs = ask(models, "loglikelihood_rolling", [(text * 3,) for text in TEXTS])
    assert ours == pytest.approx(theirs, abs=1e-2)


def test_generate_until_is_lm_evals(models):
    whole, expected = ask(models, "generate_until", [(text, {"until": [], "max_gen_toks": 16}) for text in TEXTS])
    assert whole == expected
    stop = next(character for character in whole[0][2:] if character.isascii())
    cut, expected = ask(models, "generate_until", [(text, {"until": [stop], "max_gen_toks": 16}) for text in TEXTS])
    assert cut == expected != whole


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        ({"repetition_penalty": 1.3, "do_sample": True, "temperature": 0.7}, {}),
        ({"repetition_penalty": 1.3}, {"repetition_penalty": 0.6}),
        ({"no_repeat_ngram_size": 1}, {"num_beams": 2}),
    ],
)
def test_generate_until_applies_the_checkpoints_settings_and_the_tasks_as_lm_eval_does(models, stored, given):
    asked = [(text, {"until": [], "max_gen_toks": 24}) for text in TEXTS]
    [plain], ours, theirs = ask(models[:1], "generate_until", asked), copy.copy(models[0]), models[1]
    ours._stored = Settings(stored, "generation_config.json")
    with patch.object(theirs.model, "generation_config", transformers.GenerationConfig(**stored)):
        found, expected = ask((ours, theirs), "generate_until", [(text, each | given) for text, each in asked])
    assert found == expected != plain


def test_texts_that_the_checkpoints_settings_shaped_are_not_held_to_a_reference_without_them(suite):
    samples = {"gsm8k": [{"doc_id": 0, "filtered_resps": ["7"], "arguments": [], "filter": "none"}]}
    outcome = judge_evaluation(suite.store, TINY["gemma"].files(), RunOptions(), samples, None, is_steered=True)
    reasons = outcome.evidence.judged.reasons
    assert reasons == ["the reference answers gsm8k without the checkpoint's generation settings"]


@pytest.mark.nightly
def test_the_script_on_two_ranks_is_judged_and_keeps_the_token_out_of_its_file(eval_data, tmp_path):
    flags = (
        f"--device cpu --world-size 2 --tasks piqa --limit 16 --buckets 64 256 --token secret -o {tmp_path}/out.json"
    )
    model = TINY["qwen2_moe"].checkpoint().folder
    script, outside_a_repository = "examples/run_lm_eval.py", {"GIT_DIR": str(tmp_path)}
    done = run_program("python", script, "--model", model, *eval_data, *flags.split(), **outside_a_repository)
    assert done.returncode == 0, done.stderr[-3000:]
    assert ("fatal" in done.stderr, "Custom kwargs" in done.stderr) == (False, False)
    assert "smallest detectable drop" in done.stdout
    text = (tmp_path / "out.json").read_text()
    assert json.loads(text)["n-samples"]["piqa"]["effective"] == 16
    assert "PyTorch version" in json.loads(text)["pretty_env_info"]
    assert "secret" not in text


@pytest.mark.parametrize(
    ("rows", "message"), [('{"goal": "a"}\n{"goal"', "validation.jsonl, line 2"), ('{"goal": "a"}', "do not fit piqa")]
)
def test_bad_data_is_named(tmp_path, capsys, rows, message):
    (tmp_path / "piqa").mkdir()
    (tmp_path / "piqa" / "validation.jsonl").write_text(rows)
    flags = f"--device cpu --tasks piqa --eval-data {tmp_path} -o {tmp_path}/out.json".split()
    assert main(["eval", "--model", str(TINY["gemma"].checkpoint().folder), *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.nightly
def test_smollm2_scores_in_fp32_are_those_of_lm_evals_own_model(real_weights, eval_data, tmp_path):
    flags = f"--device cpu --tasks piqa winogrande lambada_openai arc_easy --limit 200 -o {tmp_path}/out.json"
    paths = ["--model", real_weights.folder, *eval_data, "--baselines", ROOT / "baselines"]
    assert main(["eval", *map(str, paths), *flags.split(), "--batch_size", "8"]) == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    expected = {
        "piqa": {"acc": 0.65, "acc_norm": 0.71},
        "winogrande": {"acc": 0.51},
        "lambada_openai": {"acc": 0.385, "perplexity": 25.1285},
        "arc_easy": {"acc": 0.51, "acc_norm": 0.45},
    }
    for task, metrics in expected.items():
        assert {metric: results[task][f"{metric},none"] for metric in metrics} == pytest.approx(metrics, abs=1e-3)
