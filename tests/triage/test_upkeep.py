"""`gaudi-models baselines`, and what the gates make of what it writes."""

import contextlib
import json
import shutil
from dataclasses import replace

import pytest

from gaudi_models.engines.measures import Timing
from gaudi_models.report.run_file import write_run
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.gates.throughput import imported
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import FULL, custom_spec
from gaudi_models.suite.session import Suite
from gaudi_models.suite.store.folder import BaselineStore
from gaudi_models.suite.store.formats import OutputBaseline
from gaudi_models.suite.store.known import KnownFailure, read_known, write_known
from gaudi_models.suite.store.thresholds import CaseThresholds, Threshold, ThroughputBaseline
from tests.helpers import ROOT
from tests.triage.runs import TIMED, run_of, timed, wrong

OTHER = replace(TIMED, world_size=2)
UPSTREAM = "tests/test_text_generation_example.py::test_text_generation_"


@pytest.fixture
def store(tmp_path):
    store = BaselineStore(shutil.copytree(ROOT / "baselines", tmp_path / "baselines"))
    fingerprint = TIMED.spec.checkpoint().fingerprint()
    thresholds = CaseThresholds(fingerprint, Threshold(0.1, 0.02), Threshold(0.01, 0.08), Threshold(0.05, 0.02))
    store.write(
        "a_device", ThroughputBaseline("a device", {"torch": "2"}, {TIMED.id: thresholds, OTHER.id: thresholds})
    )
    return store


@pytest.fixture
def baselines(command, store):
    return lambda *words: command("baselines", *words, "--baselines", store.folder)


def thresholds(store):
    return store.read(ThroughputBaseline, "a_device").cases


def test_chosen_cases_are_accepted_with_their_reason(baselines, store, tmp_path):
    before = shutil.copytree(store.folder, tmp_path / "before")
    write_run(
        run := tmp_path / "run.json", run_of([timed(0.02, Status.REGRESSION), timed(0.005, case=OTHER, stale=True)])
    )
    diff = baselines("diff", run)[1]
    assert "decode 10.0 → 20.0 ms (speed -50%); REGRESSION" in diff
    assert "(speed +100%); pass; stale baseline" in diff
    assert baselines("accept", TIMED.id, "--run", run, "--reason", "fp32 softmax")[0] == 0
    assert thresholds(store)[TIMED.id].decode == Threshold(0.02, 0.08)
    assert thresholds(store)[OTHER.id].decode.seconds == 0.01
    assert "accepted: fp32 softmax" in baselines("list")[1]
    assert "decode 20.0 → 10.0 ms" in baselines("diff", before)[1]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: replace(wrong(OTHER), gate="throughput"), "a wrong result cannot be accepted"),
        (lambda: timed(0.02, Status.INCONCLUSIVE, OTHER), "inconclusive"),
        (lambda: timed(0.02, Status.REGRESSION, OTHER, rounds=(1, 1, 2)), "too noisy"),
    ],
)
def test_one_case_that_cannot_be_accepted_changes_nothing(baselines, store, tmp_path, bad, message):
    before = thresholds(store)
    write_run(run := tmp_path / "run.json", run_of([timed(0.02), bad()]))
    status, output = baselines("accept", "llama-*", "--run", run, "--reason", "why")
    assert (status, message in output) == (2, True)
    assert thresholds(store) == before


def test_a_reason_is_needed(baselines):
    assert baselines("accept", TIMED.id, "--reason", " ")[0] == baselines("known", "add", TIMED.id)[0] == 2


def test_a_diff_of_references_says_what_moved(baselines, store):
    stored = store.read(OutputBaseline, "gemma-tiny")
    step = stored.workloads["mixed"][0].rows[0].top_logprobs[3]
    step[next(iter(step))] -= 0.25
    store.write("gemma-tiny", stored)
    assert (
        "mixed: 0 of 6 rows have other tokens; log-probabilities moved by up to 0.25"
        in baselines("diff", ROOT / "baselines")[1]
    )


def test_only_what_no_case_can_use_is_pruned(baselines, store):
    assert "Nothing is stale" in baselines("prune")[1]
    kept, [sound, _] = sorted(store.folder.rglob("*.json")), thresholds(store).values()
    custom = "llama-custom_mine-flash-reuse-bucket_internal-tp1-bf16"
    cases = {TIMED.id: sound, custom: sound, OTHER.id: replace(sound, fingerprint="other"), "llama-tiny-gone": sound}
    store.write("a_device", ThroughputBaseline("a device", {}, cases))
    store.write("llama-retired", store.read(OutputBaseline, "llama-tiny"))
    declared = write_known(store.folder, [KnownFailure("llama-tiny-gone", "why"), KnownFailure("gemma-*", "why")])
    assert baselines("prune", "--dry-run")[1].count("would remove") == baselines("list")[1].count("stale:") == 4
    assert baselines("prune")[1].count("removed") == 4
    assert sorted(store.folder.rglob("*.json")) == sorted([*kept, declared])
    assert list(thresholds(store)) == [TIMED.id, custom]
    assert [each.cases for each in read_known(store.folder)] == ["gemma-*"]


def rounds(*decode_times):
    return lambda: [Timing(1.0, seconds, 1.0) for seconds in decode_times]


def test_optimum_habanas_figures_are_imported_and_marked(baselines, store, tmp_path):
    entries = {
        "bf16_1x[meta-llama/Llama-2-7b-hf-1-True-True]": {
            "gaudi2": {"throughput": 100, "output": "a"},
            "gaudi3": {"throughput": 150},
        },
        "bf16_1x[meta-llama/Llama-2-7b-hf-512-True-False-False]": {"gaudi2": {"throughput": 9000.5}},
        "bf16_1x[meta-llama/Llama-2-7b-hf-512-False-False]": {"gaudi2": {"throughput": 8000}},
        "deepspeed[meta-llama/Llama-2-7b-hf-8-1]": {"gaudi2": {"throughput": 60}},
        "torch_compile[meta-llama/Llama-2-7b-hf]": {"gaudi2": {"throughput": 90}},
        "beam_search[meta-llama/Llama-2-7b-hf-1-True]": {"gaudi2": {"throughput": 80}},
    }
    (path := tmp_path / "theirs.json").write_text(json.dumps({UPSTREAM + name: each for name, each in entries.items()}))
    status, output = baselines("import", path)
    assert (status, "wrote 6 figures" in output, "left out 1 of beam_search" in output) == (0, True, True)
    assert "(gaudi3, tp1, graphs, batch 1): 150.0 tokens/s, imported" in baselines("list")[1]

    def figures(device="hpu (GAUDI2, release 1.22.0, lazy mode)", **axes):
        case = replace(Case(FULL[0], fast_path="graphs"), **axes)
        return [
            each.tokens_per_second for each in imported.figures_for(store.all(imported.ImportedBaseline), device, case)
        ]

    assert [figures(), figures(world_size=8), figures(fast_path="compile"), figures("cpu (x)")] == [
        [100, 9000.5],
        [60],
        [90],
        [],
    ]


@pytest.mark.parametrize(
    "text", ["[]", "{}", json.dumps({f"{UPSTREAM}torch_compile[m]": {"gaudi2": {"throughput": "fast"}}})]
)
def test_a_file_that_is_not_theirs_is_named(baselines, tmp_path, text):
    (path := tmp_path / "theirs.json").write_text(text)
    status, output = baselines("import", path)
    assert (status, "theirs.json" in output) == (2, True)


@pytest.mark.parametrize(
    ("decode", "status"),
    [((1.04,), Status.PASS), ((1.1, 1.1), Status.REGRESSION), ((1.0, 1.3, 1.3), Status.INCONCLUSIVE)],
)
def test_an_imported_figure_gates(decode, status):
    figure = imported.ImportedFigure("", "gaudi2", "m", 1, "graphs", 4, tokens_per_second=4.0)
    assert imported.judge_imported(figure, rounds(*decode)).status is status


@pytest.mark.nightly
def test_the_throughput_gate_falls_back_on_an_imported_figure(suite, baselines, store, make_tiny, tmp_path):
    """The figure is far beyond any machine, so this depends on no timing."""
    folder = make_tiny("llama")
    (path := tmp_path / "theirs.json").write_text(
        json.dumps({f"{UPSTREAM}bf16_1x[{folder}-2-True]": {"cpu": {"throughput": 1e12}}})
    )
    baselines("import", path)
    with contextlib.closing(Suite(replace(suite.settings, baselines=store.folder, workloads=("mixed",)))) as other:
        outcome = other.check_throughput(Case(custom_spec(str(folder)), fast_path="graphs"))
    assert outcome.status is Status.REGRESSION
    assert "at batch 2 against an imported" in outcome.summary
    assert outcome.evidence.speed.imported
