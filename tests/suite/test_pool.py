import contextlib
import sys

import psutil
import pytest

from gaudi_models.engines.workers.pool import RankError, RankPool
from tests.helpers import run_program
from tests.suite.rank_jobs import misbehave, start_child


def survivors(pids):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    processes = [process for process in psutil.process_iter() if process.pid in pids]
    for _ in range(50):
        processes = [process for process in psutil.wait_procs(processes, timeout=0.2)[1] if running(process)]
    return processes


@pytest.mark.parametrize(
    ("how", "seconds", "message"),
    [("die", 60, "rank 1 was killed by signal 9"), ("hang", 1, "no answer within 1 s from rank 0, 1")],
)
def test_a_lost_rank_fails_shows_every_log_and_leaves_nothing(how, seconds, message):
    with contextlib.closing(RankPool(2)) as pool:
        assert pool.call(misbehave, "answer", seconds=60) == [0, 1]
        pids = pool.pids + pool.call(start_child, 600, seconds=60)
        with pytest.raises(RankError, match=message) as failure:
            pool.call(misbehave, how, seconds=seconds)
        assert not survivors(pids)
    assert "--- log of rank 0 ---" in failure.value.logs
    assert "--- log of rank 1 ---\nrank 1 was here" in failure.value.logs
    assert ("in misbehave" in failure.value.logs) == (how == "hang")


def test_ranks_end_when_their_parent_is_killed(tmp_path):
    script = """
import os, signal
from gaudi_models.engines.workers.pool import RankPool
from tests.suite.rank_jobs import misbehave
pool = RankPool(2)
pool.call(misbehave, "answer", seconds=60)
print(*pool.pids, flush=True)
signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
signal.alarm(1)
pool.call(misbehave, "hang", seconds=60)
"""
    pids = list(map(int, run_program(sys.executable, "-c", script, TMPDIR=str(tmp_path)).stdout.split()))
    assert len(pids) == 2
    assert not survivors(pids)
