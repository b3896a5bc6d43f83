"""The user's prompts, chat templates that vary, and checkpoints whose files disagree on the EOS."""

import json
import shutil
from dataclasses import replace

import pytest

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request, Sampling
from gaudi_models.engines.recording import recorded_rows
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.prompt_file import PromptFile
from gaudi_models.inputs.text import load_tokenizer, positions_of
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.workloads import CONVERSATIONS, WORKLOADS
from gaudi_models.suite.evidence import ENDING, PROMPT
from gaudi_models.suite.gates.outputs import prompts
from gaudi_models.suite.gates.outputs.gate import spelt_out
from gaudi_models.suite.gates.outputs.replay import judge_recording
from gaudi_models.suite.reference import outputs
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import TINY, custom_spec
from gaudi_models.suite.session import Suite
from gaudi_models.suite.store.formats import OutputBaseline
from tests.faults import wrapping
from tests.helpers import PROMPTS, edit_json, load_engine

TEXTS = [f"The keeper climbed {number} steps" + " and rested" * (number % 3) for number in range(9)]
LONG = "The river swings from side to side. " * 6


def wrong_on_long_prompts():
    from gaudi_models.engines.native.engine import NativeEngine

    def observe(original, engine, forced):
        cut = [prompt[-100:] for prompt in forced.request.prompts]
        return original(engine, replace(forced, request=replace(forced.request, prompts=cut)))

    return wrapping(NativeEngine, "observe", observe)


@pytest.fixture
def folder(tmp_path):
    """The shipped baseline serves it, for as long as it is unchanged."""
    return shutil.copytree(TINY["llama"].files().folder, tmp_path / "model")


def case_with(folder, rows, label="mine", max_new_tokens=4):
    (path := folder.parent / f"{label}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    spec = replace(custom_spec(str(folder)), label=label, prompts=PromptFile(str(path), max_new_tokens=max_new_tokens))
    return Case(spec, dtype="float32", workload="prompts")


def test_every_prompt_is_judged_and_a_wrong_one_is_named_by_its_line(suite, folder, monkeypatch):
    monkeypatch.setattr(prompts, "_PORTION_STEPS", 32)
    case = case_with(folder, [*TEXTS, {"messages": CONVERSATIONS[0]}, LONG])
    healthy = suite.check_outputs(case)
    assert (healthy.status, healthy.evidence.judged.rows) == (Status.PASS, 11), healthy.summary
    assert "of 11 prompts" in healthy.summary

    # The rows are found again by their content, under any name.
    monkeypatch.setattr(outputs, "record_rows", None)
    again = case_with(folder, [*TEXTS, {"messages": CONVERSATIONS[0]}, LONG], "renamed")
    wrong = suite.with_fault(f"{__name__}:wrong_on_long_prompts").check_outputs(again)
    assert (wrong.status, wrong.evidence.judged.rows) == (Status.REGRESSION, 11), wrong.summary
    assert "the prompt of line 11, first bad step 1" in wrong.summary + wrong.details
    assert "the prompt of line 9," not in wrong.summary + wrong.details
    last, requests = (
        wrong.evidence.bad_rows[-1],
        spelt_out(suite.scenario(again), suite.references, suite.workers).requests,
    )
    assert requests[last.request].prompts[last.row] == load_tokenizer(Checkpoint(folder)).encode(LONG)


def test_a_prompt_past_the_positions_is_an_error_that_names_its_line(suite, folder):
    edit_json(folder / "config.json", max_position_embeddings=32, drop=("rope_scaling", "rope_parameters"))
    outcome = suite.check_outputs(case_with(folder, ["Short", LONG]))
    assert outcome.status is Status.ERROR
    assert "mine.jsonl: line 2: its " in outcome.summary
    assert "and 4 new ones are past this model's 32 positions" in outcome.summary


@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        ({"rope_type": "linear", "factor": 2.0}, 200),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}, 400),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 25}, 100),
    ],
)
def test_scaled_rope_lengthens_a_row(folder, rope, expected):
    edit_json(folder / "config.json", max_position_embeddings=100, rope_scaling=rope, drop=("rope_parameters",))
    assert positions_of(Checkpoint(folder)) == expected


@pytest.mark.parametrize("positions", [16, 64, 97, 414])
def test_built_in_prompts_shrink_to_a_models_positions(positions):
    for plan in (each.within(positions) for name in ("mixed", "long") for each in WORKLOADS[name]):
        assert max(plan.pad_to, *plan.lengths) + plan.max_new_tokens <= positions
    assert [plan.within(415) for plan in WORKLOADS["long"]] == list(WORKLOADS["long"])


def test_long_prompts_make_small_batches_and_portions():
    requests = [Request(batch, 32) for batch in prompts.in_batches([[1] * 3000] * 50 + [[1]] * 2000, 32)]
    assert max(len(each.prompts) * each.prompt_width for each in requests) <= 4096
    parts = list(prompts.portions(requests))
    assert [request for part in parts for request in part] == requests
    assert max(sum(len(request.prompts) for request in part) for part in parts) <= 264
    assert max(sum(len(row) for request in part for row in request.prompts) for part in parts) < 70_000


@pytest.mark.nightly
def test_a_template_that_prints_the_time_or_a_draw_is_no_change_and_no_regression(suite, folder):
    template = load_tokenizer(Checkpoint(folder)).chat_template
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%S.%f') }}{{ range(99) | random }}" + template)
    assert outputs.prompts_hold(suite.store.read(OutputBaseline, "llama-tiny").workloads, Checkpoint(folder))
    case = Case(replace(custom_spec(str(folder)), label="dated"), dtype="float32", workload="chat")
    chats = Suite(replace(suite.settings, workloads=["chat"]))
    chats.workers = suite.workers
    healthy = chats.check_outputs(case)
    wrong = chats.with_fault("tests.faults:generation_prompt_missing").check_outputs(case)
    assert healthy.status is Status.PASS, healthy.summary
    assert PROMPT in wrong.evidence.symptoms


@pytest.fixture(scope="module")
def unstopped():
    """Two equal rows that ran to their budget, and the steps at which a token first appears."""
    request = Request([PROMPTS[1]], 8, sampling=Sampling(temperature=2.0))
    answer = load_engine(TINY["llama"].files().folder).generate(request)
    rows = [replace(row, stop_token_ids=None) for row in recorded_rows(request, answer, RunOptions(), "")] * 2
    return rows, [step for step, token in enumerate(rows[0].token_ids[:-1]) if token not in rows[0].token_ids[:step]]


@pytest.mark.parametrize("where", ["config", "tokenizer"])
@pytest.mark.parametrize(
    ("ends", "right"),
    [((1, 1), True), ((2, 2), True), ((None, None), False), ((0, 0), False), ((1, 2), False)],
    ids=["at_the_other", "at_the_real_eos", "never", "at_no_eos", "at_the_other_in_one_row"],
)
def test_an_engine_may_stop_at_any_declared_eos_and_must_at_the_real_one(folder, unstopped, where, ends, right):
    rows, steps = unstopped
    other, real = (rows[0].token_ids[step] for step in steps[1:3])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": real}))
    if where == "config":
        edit_json(folder / "config.json", eos_token_id=[other])
    else:
        edit_json(
            folder / "tokenizer_config.json", eos_token=load_tokenizer(Checkpoint(folder)).convert_ids_to_tokens(other)
        )

    def cut(row, end):
        kept = slice(steps[end] + 1)
        return replace(row, token_ids=row.token_ids[kept], top_logprobs=row.top_logprobs[kept], finish_reason="stop")

    ended = [row if end is None else cut(row, end) for row, end in zip(rows, ends, strict=True)]
    outcome = judge_recording(Checkpoint(folder), dict(enumerate(ended, 1)))
    assert outcome.evidence.symptoms == ([] if right else [ENDING]), outcome.summary
