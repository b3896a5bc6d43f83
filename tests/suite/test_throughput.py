"""The throughput gate's verdicts, on made-up timings and on a clock that the ranks do not read from the machine."""

import random
import shlex
import shutil
import sys
from collections import Counter
from dataclasses import replace

import pytest

from gaudi_models.base.fp8_config import Fp8Config
from gaudi_models.base.options import RunOptions
from gaudi_models.engines.measures import Timing
from gaudi_models.engines.protocol import EngineChoice, Server
from gaudi_models.engines.rival import rival_of
from gaudi_models.engines.workers.crew import Workers
from gaudi_models.engines.workers.jobs import Setup
from gaudi_models.errors import OptionError
from gaudi_models.report.drift import with_drift
from gaudi_models.report.judged import closing_lines
from gaudi_models.report.run_file import write_run
from gaudi_models.suite.cases.case import Case, parse_case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.selection import Selection
from gaudi_models.suite.cases.timing import CHOOSING_FLAGS, Size, TimingPlan, duration
from gaudi_models.suite.evidence import MEMORY, SPEED
from gaudi_models.suite.gates.throughput.rounds import judge_pairs, judge_throughput, record_thresholds, with_memory
from gaudi_models.suite.results import Outcome, Result, Status
from gaudi_models.suite.samples.specs import TINY
from gaudi_models.suite.session import temporary_suite
from gaudi_models.suite.store.thresholds import ThroughputBaseline
from tests.helpers import ROOT, run_program
from tests.triage.runs import run_of, timed

PASS, RED, UNCLEAR = Status.PASS, Status.REGRESSION, Status.INCONCLUSIVE


def rounds(*decode_times, probe=1.0, jitter=0.0, count=40):
    """The rounds take these times in turn, and then keep the last."""
    for number in range(count):
        seconds = 1.0, decode_times[min(number, len(decode_times) - 1)], probe
        yield [Timing(*(each * random.lognormvariate(0, jitter) for each in seconds)) for _ in range(5)]


def judged(taken, jitter=0.0):
    return judge_throughput(record_thresholds("", rounds(1.0, jitter=jitter))[0], taken)


@pytest.mark.parametrize(
    ("times", "probe", "status"),
    [
        pytest.param([1.04], 1, PASS, id="within_5_percent"),
        pytest.param([1.5, 1.0], 1, PASS, id="one_slow_round"),
        pytest.param([1.08], 1, RED, id="repeated_drop"),
        pytest.param([1.2], 1.2, PASS, id="slow_machine"),
        pytest.param([2.0], 1.2, RED, id="half_lost_on_a_slow_machine"),
        pytest.param([2.0], 2.0, UNCLEAR, id="a_machine_so_slow_that_it_could_hide_a_loss"),
        pytest.param([1.0], 0.8, PASS, id="only_the_probe_got_faster"),
        pytest.param([0.8, 1.4] * 20, 1, UNCLEAR, id="scatter"),
    ],
)
def test_a_stored_threshold(times, probe, status):
    assert judged(rounds(*times, probe=probe)).status is status


@pytest.mark.parametrize(("decode", "stale"), [(0.9, False), (0.7, True)])
def test_a_large_speed_up_passes_and_is_flagged(decode, stale):
    outcome = judged(rounds(decode))
    assert (outcome.status, "stale baseline" in outcome.summary) == (PASS, stale)


@pytest.mark.parametrize(("loss", "status"), [(0, PASS), (0.07, RED)])
def test_at_2_percent_jitter_a_loss_of_7_is_told_from_none(loss, status):
    random.seed(1)
    found = Counter(judged(rounds(1 / (1 - loss), jitter=0.02), jitter=0.02).status for _ in range(40))
    assert found[status] >= 38, found
    assert set(found) <= {status, UNCLEAR}


def test_a_noisy_machine_is_measured_for_longer_and_only_a_wild_one_is_refused():
    random.seed(1)
    steady, noisy = rounds(1.0), rounds(1.0, jitter=0.2)
    assert [record_thresholds("", each)[1].status for each in (steady, noisy)] == [PASS, PASS]
    assert (len(list(steady)), len(list(noisy))) == (35, 0)
    assert record_thresholds("", rounds(*[1.0, 3.0] * 20))[1].status is UNCLEAR


@pytest.mark.parametrize(("slowness", "status"), [(1.0, PASS), (1.07, RED)])
def test_pairs_see_through_a_machine_whose_speed_wanders(slowness, status):
    random.seed(1)
    moods = [random.uniform(1, 2) for _ in range(60)]
    sides = (rounds(*(mood * each for mood in moods), jitter=0.05, count=60) for each in (slowness, 1))
    assert judge_pairs(zip(*sides, strict=True)).status is status


def test_more_memory_is_red_whatever_the_speed():
    assert with_memory(Outcome(PASS, ""), 104, 100).status is with_memory(Outcome(PASS, ""), 900, 0).status is PASS
    assert with_memory(Outcome(UNCLEAR, ""), 106, 100).evidence.symptoms == [MEMORY]
    assert with_memory(judged(rounds(2.0)), 106, 100).evidence.symptoms == [MEMORY, SPEED]


@pytest.mark.parametrize(("nightly_growth", "drifts"), [(0.005, True), (0.0, False), (0.001, False)])
def test_a_slow_drift_is_found_in_the_history(nightly_growth, drifts):
    random.seed(1)
    times = (0.01 * (1 + nightly_growth * day) * random.lognormvariate(0, 0.005) for day in range(14))
    *earlier, run = (run_of([timed(seconds)], day) for day, seconds in enumerate(times, 1))
    lines = "\n".join(closing_lines(with_drift(run, earlier[::-1])))
    assert ("decode has lost 6% of its speed over 14 runs" in lines, "Drift" in lines) == (drifts, drifts), lines


def test_small_and_large_sizes_are_timed_unless_others_are_named():
    def sizes(**timing):
        cases = Selection(platform=Platform("cuda", timing=TimingPlan(**timing))).throughput_cases()
        assert all(parse_case(case.id, [case.spec]) == case for case in cases)
        return {case.size for case in cases}

    assert sizes() == {None, (1, 16, 32), (32, 1024, 32)}
    assert sizes(sizes=CHOOSING_FLAGS["--sizes"]["type"]("2x40+8, 64x9+2")) == {(2, 40, 8), (64, 9, 2)}


@pytest.mark.parametrize("text", ["", "20", "0m", "1h 3m", "-5s", "2d"])
def test_a_time_needs_its_unit(text):
    assert duration("1h30m") == duration("1.5h") == 5400
    with pytest.raises(Exception, match="is not a time"):
        duration(text)


def where_the_code_is() -> str:
    return sys.modules["gaudi_models"].__file__


def test_a_rivals_ranks_run_the_named_commit_and_a_commit_without_the_engine_is_refused(tmp_path, monkeypatch):
    def commit():
        for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "one"]):
            assert run_program("git", *words, cwd=tmp_path).returncode == 0

    (tmp_path / "notes").touch()
    commit()
    shutil.copytree(
        ROOT / "gaudi_models", tmp_path / "gaudi_models", ignore=shutil.ignore_patterns("__pycache__", "baselines")
    )
    commit()
    monkeypatch.chdir(tmp_path)
    with rival_of(EngineChoice(), "HEAD") as engine, Workers(EngineChoice()).beside(engine) as others:
        assert others.pool(1).call(where_the_code_is, seconds=120)[0].startswith(engine.tree)
    for named, words in (
        ("HEAD~", "holds no gaudi_models"),
        ("--output=x", "is neither"),
        ("http://a/v1", "only with"),
    ):
        with pytest.raises(OptionError, match=words), rival_of(EngineChoice(), named):
            pass
    with rival_of(EngineChoice("openai", server=Server("http://a/v1")), "http://b/v1") as engine:
        assert engine.server.base_url == "http://b/v1"


def test_a_first_night_proposes_thresholds_which_then_hold_speed_and_memory(gaudi_host, command, tmp_path):
    def run(fault):
        outcome = suite.with_fault(f"tests.suite.clocks:{fault}").check_throughput(case)
        return outcome, run_of([Result.of(case.id, "throughput", outcome, case)])

    gaudi_host("0, 0, HL-225, 98304\n")
    case = Case(TINY["gemma"], hpu_mode="eager", size=Size(2, 9, 3))
    platform = Platform("hpu", timing=TimingPlan(propose_thresholds=True, timing_limit=0.1))
    with temporary_suite(platform, baselines=tmp_path / "baselines", reports=tmp_path, with_shipped=True) as suite:
        proposal, night = run("steady")
        assert (night.exit_status, "speed not yet judged" in night.title) == (0, True), proposal.summary
        write_run(tmp_path / "run.json", night)
        assert command(*shlex.split(proposal.summary.partition("with: gaudi-models ")[2]))[0] == 0
        assert run("steady")[0].status is PASS
        assert run("slower")[0].evidence.symptoms == [SPEED]
        assert run("fuller")[0].evidence.symptoms == [MEMORY]

        [(name, machine)] = suite.store.all(ThroughputBaseline).items()
        suite.store.path(ThroughputBaseline, name).unlink()
        suite.store.write("before_the_upgrade", replace(machine, software={"torch": "2.6"}))
        assert run("steady")[1].exit_status == 2
        assert run("noisy")[1].exit_status == 2


def test_a_rival_in_another_folder_is_given_no_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    setup = Setup("model", RunOptions(adapter="lora", fp8=Fp8Config(stats_path="./hqt/measure"))).from_anywhere()
    paths = setup.folder, setup.options.adapter, setup.options.fp8.stats_path
    assert paths == tuple(str(tmp_path / each) for each in ("model", "lora", "hqt/measure"))
