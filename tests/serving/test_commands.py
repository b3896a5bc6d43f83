"""`check`, `triage` and the other gates, against a scripted server."""

import json
import re
import sys
from dataclasses import replace

import pytest

from gaudi_models.base.traffic import Call, Wave
from gaudi_models.engines.protocol import Exchange, Feature, Profile, Reply
from gaudi_models.engines.serving.load import time_wave
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.reference.stored import StoredReferences
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import custom_spec
from gaudi_models.suite.session import temporary_suite
from tests.helpers import run_program
from tests.serving import faults
from tests.serving.scripted import Scripted

nightly = pytest.mark.nightly


def case_id(folder, workload):
    return f"{custom_spec(str(folder)).name}-flash-no_reuse-bucket_none-tp1-fp32-{workload}"


@pytest.fixture
def two_cases(monkeypatch):
    monkeypatch.setattr("gaudi_models.suite.cases.lists.TRAFFIC", ["blocks"])
    monkeypatch.setattr("gaudi_models.suite.cases.listed.load_tokenizer", lambda _: type("", (), {"chat_template": ""}))


@nightly
def test_check_computes_no_reference_ahead_and_names_the_server(command, flags_for, folder, monkeypatch, tmp_path):
    monkeypatch.delattr(StoredReferences, "outputs")
    status, output = command("check", *flags_for(Scripted(folder)), "--report-dir", tmp_path)
    assert (status, "9 pass, 1 not run" in output, "proved a cache hit" in output) == (0, True, True), output
    deployment = json.loads((tmp_path / "run.json").read_text())["deployment"]
    assert deployment == "vLLM 0.27.1 with tiny, blocks of 16, prefix caching"


@pytest.mark.parametrize(
    ("server", "statuses"),
    [
        (faults.Truncating, (0, 1)),
        pytest.param(Scripted, (0, 0), marks=nightly),
        pytest.param(faults.FailingOnLongPrompts, (1, 1), marks=nightly),
    ],
)
def test_traffic_is_recorded_and_judged_later(command, flags_for, folder, two_cases, tmp_path, server, statuses):
    recorded, output = command("check", *flags_for(server(folder)), "--record", path := tmp_path / "traffic.json")
    judged, more = command("check", "--model", folder, "--recorded", path)
    assert (recorded, judged) == statuses, output + more


@nightly
def test_a_recording_that_was_cut_short_or_damaged_is_no_pass(command, flags_for, folder, two_cases, tmp_path):
    command("check", *flags_for(Scripted(folder)), "--record", path := tmp_path / "traffic.json")
    whole = json.loads(path.read_text())
    last = list(whole["cases"].values())[-1]
    last["exchange"]["replies"][0].pop()
    for damaged in (json.dumps(whole), last.update(exchange=None) or json.dumps(whole), json.dumps(whole)[:-99]):
        path.write_text(damaged)
        assert command("check", "--model", folder, "--recorded", path)[0] == 2


@pytest.mark.parametrize(
    ("fault", "workload", "cause", "phase"),
    [
        (faults.LosingCachedBlocks, "prefixes", "needs 2 requests in their order", "prefill"),
        pytest.param(faults.WrongInDecode, "arrivals", "up to 2 new tokens", "decode", marks=nightly),
        pytest.param(faults.FailingOnLongPrompts, "blocks", "needs a prompt of up to 88", "neither", marks=nightly),
    ],
)
def test_triage_gives_the_fewest_requests_as_a_script(command, flags_for, folder, fault, workload, cause, phase):
    status, output = command("triage", *flags_for(fault(folder)), case_id(folder, workload))
    assert (status, cause in output, f"Where:  {phase}" in output) == (1, True, True), output
    script, healthy = re.findall(r"again with: python (\S+)", output)[-1], flags_for(Scripted(folder))[-3]
    wrong, right = (run_program(sys.executable, "-I", "-S", script, *url) for url in ([], [healthy]))
    assert (wrong.returncode, wrong.stderr, right.returncode) == (1, "", 0), wrong.stdout + right.stdout + right.stderr


def test_timings_follow_the_definitions_of_vllm_bench():
    class Served:
        def profile(self):
            return Profile("m", features=[Feature.STREAMS])

        def send(self, waves):
            # The second piece of the first answer holds two tokens.
            replies = [Reply([], new_tokens=4, times=[1, 2, 4]), Reply([], new_tokens=2, times=[3, 5], sent=7)]
            return Exchange(self.profile(), waves, [replies])

    timing = time_wave(Served(), Wave([Call([1, 2], 4)] * 2, 1))
    assert (timing.first_token, timing.decode, timing.output_token) == (2, 1.5, 12 / 6)


@pytest.fixture
def sums(tmp_path):
    """Made-up rows in gsm8k's layout."""
    (task := tmp_path / "data" / "gsm8k").mkdir(parents=True)
    for split, numbers in (("train", range(20, 26)), ("test", range(8))):
        rows = ({"question": f"{each}+1?", "answer": f"#### {each + 1}"} for each in numbers)
        (task / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["--eval-data", task.parent]


class Adding(Scripted):
    """It gets the first `right` sums right."""

    right = 8

    def answer(self, body):
        text = self.tokenizer.decode(body["prompt"]) if isinstance(body.get("prompt"), list) else ""
        if not (asked := re.findall(r"(\d+)\+1", text)):
            return super().answer(body)
        assert (len(asked), "Question:" in body["stop"]) == (2, True)
        total = int(asked[-1]) + (int(asked[-1]) < self.right)
        return {"choices": [{"text": f" #### {total}", "finish_reason": "stop"}]}


VLLM_CARD = """model_name: "{model}"
tasks:
- name: "gsm8k"
  metrics:
  - name: "exact_match,strict-match"
    value: 0.9
limit: 8
num_fewshot: 1
gen_kwargs: "temperature=0,top_p=1,top_k=0,max_gen_toks=8"
enforce_eager: false
"""
GAUDI_CARD = """model_card:
  model_name: "{model}"
  tasks: gsm8k
  num_fewshot: 1
  limit: 8
  max_gen_toks: 8
metrics:
  name: exact_match,strict-match
  value: 0.9
"""


@nightly
@pytest.mark.parametrize("layout", [VLLM_CARD, GAUDI_CARD], ids=["vllm", "vllm_gaudi"])
def test_gsm8k_is_held_to_a_model_card(command, flags_for, folder, sums, tmp_path, monkeypatch, layout):
    monkeypatch.setattr("gaudi_models.suite.cases.listed.check_cases", lambda *more: [plain_case(*more)])
    (path := tmp_path / "card.yaml").write_text(layout.format(model=folder))
    words = ["check", *flags_for(server := Adding(folder))[2:], "--eval-card", path, *sums]
    server.right = 7
    status, output = command(*words)
    assert (status, "exact_match,strict-match: 0.875 on 8 questions" in output) == (0, True), output
    server.right = 6
    status, output = command(*words)
    assert (status, "0.750 on 8 questions" in output, "--eval-card" in output) == (1, True, True), output


@nightly
def test_gsm8k_is_paired_under_each_filter_on_any_engine(folder, sums, monkeypatch):
    monkeypatch.setattr("gaudi_models.suite.cases.selection.EVAL_ROWS", 2)
    case = Case(replace(custom_spec(str(folder)), tasks=("gsm8k",), shots=1), dtype="float32", eval_rows=2)
    with temporary_suite(Platform(), eval_data=str(sums[1])) as suite:
        outcome = suite.check_scores(case)
    assert outcome.status is Status.PASS, outcome.summary
    found = {(each.metric, each.questions) for each in outcome.evidence.scores}
    assert found == {("exact_match,strict-match", 2), ("exact_match,flexible-extract", 2)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model_name: m\ntasks: []\nlimit: 1\nnum_fewshot: 0", "tasks: List should have at least 1 item"),
        (VLLM_CARD.replace("limit: 8", "limit: many"), "limit: Input should be a valid integer"),
        (VLLM_CARD + "limit: 9", "limit is given twice"),
        (VLLM_CARD + "backend: vllm-vlm", "pictures"),
    ],
)
def test_a_card_that_cannot_be_followed_is_refused(command, tmp_path, text, cause):
    (path := tmp_path / "card.yaml").write_text(text)
    status, output = command("check", "--eval-card", path)
    assert (status, cause in output, str(path) in output) == (2, True, True), output


def plain_case(spec, *_):
    return replace(Case(spec, dtype="float32").plain(), workload="seeds_chunked")
