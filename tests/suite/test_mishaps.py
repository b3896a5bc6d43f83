"""Lost ranks, interrupted runs, full disks, and runs that share a host."""

import contextlib
import errno
import os
import re
import shutil
import signal
import sys
import time
from dataclasses import replace

import psutil
import pytest
from filelock import FileLock

from gaudi_models.errors import GaudiModelsError
from gaudi_models.report.run_file import read_run
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import TINY
from gaudi_models.suite.session import Suite
from gaudi_models.suite.store.folder import BaselineStore
from gaudi_models.suite.store.formats import OutputBaseline
from gaudi_models.suite.upkeep.updating import commit_baselines
from tests.helpers import ROOT, edit_json, run_program, started_program
from tests.suite.test_pool import survivors

nightly = pytest.mark.nightly
MISHAPS = "tests.suite.mishaps"
PYTEST = ("pytest", "-p", "no:cacheprovider", "--device", "cpu", "tests/test_matrix.py")


def case_flags(*families, ranks=1):
    return [word for family in families for word in ("--case", Case(TINY[family], world_size=ranks).id)]


@pytest.mark.parametrize(
    ("mishap", "reason"),
    [
        ("out_of_memory", "rank 1 raised .*memory"),
        pytest.param("killed", "rank 1 was killed by signal 9", marks=nightly),
        pytest.param("hung", "no answer within 5 s", marks=nightly),
    ],
)
def test_a_lost_rank_costs_one_case_and_is_no_regression(suite, mishap, reason):
    case = Case(TINY["llama"], world_size=2)
    with contextlib.closing(Suite(suite.settings)) as own:
        assert own.check_outputs(case).status is Status.PASS
        faulty = own.with_fault(f"{MISHAPS}:{mishap}")
        faulty.workers = replace(faulty.workers, deadline=5 if mishap == "hung" else None)
        lost = faulty.check_outputs(case)
        assert (lost.status, bool(re.search(reason, lost.summary))) == (Status.ERROR, True), lost.summary
        assert own.check_outputs(case).status is Status.PASS


def wait_for(path, process):
    for _ in range(3000):
        if path.exists() or process.poll() is not None:
            break
        time.sleep(0.1)
    assert path.exists(), process.communicate()[0]


@pytest.mark.parametrize(
    ("ending", "workers"),
    [
        (signal.SIGTERM, 0),
        *(
            pytest.param(*each, marks=nightly)
            for each in [(signal.SIGINT, 0), (signal.SIGKILL, 0), (signal.SIGTERM, 1)]
        ),
    ],
    ids=["SIGTERM", "SIGINT", "SIGKILL", "SIGTERM_with_a_worker"],
)
def test_an_interrupted_run_leaves_only_its_report_and_resumes(ending, workers, tmp_path):
    stuck, temporary, reports = (tmp_path / name for name in ("stuck", "tmp", "reports"))
    stuck.mkdir(), temporary.mkdir()
    words = [*PYTEST, "-n", workers, *case_flags("mistral", "gemma", "llama", ranks=1 + (ending != signal.SIGTERM))]
    words += ["--plant", f"{MISHAPS}:stuck_on_gemma", "--locate", 0, f"--report-dir={reports}", "--resume"]
    variables = {"STUCK": str(stuck), "TMPDIR": str(temporary)}
    with started_program(*words, **variables) as process:
        wait_for(stuck / "sign", process)
        family = psutil.Process(process.pid).children(recursive=True)
        shared = [each.path for child in family for each in child.memory_maps() if each.path.startswith("/dev/shm")]
        process.send_signal(ending)
        process.wait(60)
    assert family
    assert not survivors([child.pid for child in family])
    assert [path for path in shared if os.path.exists(path)] == list(temporary.glob("gaudi-models-ranks-*")) == []
    FileLock(reports / ".lock", timeout=0).acquire().lock.release()
    assert "The run has not finished." in (reports / "report.html").read_text()
    assert (read_run(reports).interrupted, len(read_run(reports).results)) == (True, 1)

    shutil.rmtree(stuck)
    resumed = run_program(*words, **variables)
    assert (resumed.returncode, "2 passed" in resumed.stdout) == (1, True), resumed.stdout
    assert [result.status for result in read_run(reports).results] == [Status.REGRESSION, Status.PASS, Status.PASS]
    assert not read_run(reports).interrupted


@nightly
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_an_ended_command_takes_its_ranks_along(ending, tmp_path):
    flags = ["--device", "cpu", "--world-size", 2, "--n_iterations", 10**6, "--warmup", 0]
    words = ["gaudi-models", "generate", "--model", TINY["llama"].checkpoint().folder, *flags]
    with started_program(*words, TMPDIR=str(tmp_path)) as process:
        next(line for line in process.stdout if "Generating" in line)
        ranks = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        process.send_signal(ending)
        assert process.wait(60) == (-ending if ending == signal.SIGKILL else 130)
    assert len(ranks) >= 2
    assert not survivors(ranks)
    assert list(tmp_path.glob("gaudi-models-*")) == []


@pytest.fixture
def stores(tmp_path):
    """The old baselines, and new ones of the same names."""
    shipped, old, new = (BaselineStore(folder) for folder in (ROOT / "baselines", tmp_path / "old", tmp_path / "new"))
    for name in ("gemma-tiny", "llama-tiny", "mistral-tiny"):
        baseline = shipped.read(OutputBaseline, name)
        old.write(name, baseline)
        new.write(name, replace(baseline, origin=replace(baseline.origin, method="new")))
    return old, new


def ages(store):
    return ["new" if each.origin.method == "new" else "old" for each in store.all(OutputBaseline).values()]


def test_a_disk_that_fills_during_an_update_leaves_each_baseline_whole(stores, monkeypatch):
    (old, new), room = stores, iter([True, False])

    def fsync(descriptor):
        if not next(room):
            os.ftruncate(descriptor, 1000)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(GaudiModelsError, match=r"llama-tiny\.json: No space left"):
        list(commit_baselines(new, old, new.names(OutputBaseline)))
    assert ages(old) == ["new", "old", "old"]
    assert len(list((old.folder / "outputs").iterdir())) == 3


def test_so_does_a_process_that_is_killed_halfway_through_a_file(stores):
    old, new = stores
    script = f"""
import os, pathlib
from gaudi_models.suite.store.formats import OutputBaseline
from gaudi_models.suite.store.folder import BaselineStore
from gaudi_models.suite.upkeep.updating import commit_baselines
old, new = (BaselineStore(pathlib.Path(folder)) for folder in {[str(old.folder), str(new.folder)]})
for line in commit_baselines(new, old, new.names(OutputBaseline)):
    os.fsync = lambda descriptor: (os.ftruncate(descriptor, 1000), os.kill(os.getpid(), 9))
"""
    assert run_program(sys.executable, "-c", script).returncode == -signal.SIGKILL
    assert ages(old) == ["new", "old", "old"]


@nightly
def test_two_runs_at_once_share_an_empty_cache_and_a_report_folder(tmp_path):
    stuck, reports = tmp_path / "stuck", tmp_path / "reports"
    stuck.mkdir()
    words = [*PYTEST, "--plant", f"{MISHAPS}:stuck_on_gemma", f"--report-dir={reports}", *case_flags("llama", ranks=2)]
    variables = {"STUCK": str(stuck), "GAUDI_MODELS_CACHE": str(tmp_path / "cache")}
    with (
        started_program(*words, *case_flags("gemma", ranks=2), **variables) as first,
        started_program(*words, *case_flags("gemma", "qwen2", ranks=2), **variables) as second,
    ):
        for folder in (reports, reports / "beside-1"):
            wait_for(folder / "run.json", second)
            while not read_run(folder).results and first.poll() is None and second.poll() is None:
                time.sleep(0.1)
        for process in (first, second):
            process.terminate()
            assert "1 passed" in process.communicate(timeout=60)[0]
    assert [len(read_run(folder).results) for folder in (reports, reports / "beside-1")] == [1, 1]


@nightly
def test_shards_split_a_selection_and_merge_into_one_report(command, tmp_path):
    words = [*PYTEST, "--gate", "outputs", "-k", "llama-tiny-eager and tp1-fp32 and not emulated and bucket_none"]
    listed = re.findall(r"\[(llama.*)]", run_program(*words, "--collect-only", "-q").stdout)
    shards = [tmp_path / name for name in ("1", "2")]
    for folder in shards:
        assert run_program(*words, "--shard", f"{folder.name}/2", f"--report-dir={folder}").returncode == 0
    whole = ("report", "--merge", "--report-dir", tmp_path / "whole")
    assert command(*whole, *shards)[0] == 0
    assert sorted(result.id for result in read_run(tmp_path / "whole").results) == sorted(listed)
    assert command(*whole, shards[0])[0] == 2
    assert "shard 2/2" in (tmp_path / "whole/summary.md").read_text()
    edit_json(shards[1] / "run.json", commit="another")
    assert "the commit differs" in command(*whole, *shards)[1]
