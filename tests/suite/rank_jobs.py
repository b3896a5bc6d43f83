"""Jobs for test_pool. They import little, so that their ranks start fast."""

import os
import signal
import subprocess
import sys
import time


def misbehave(how: str) -> int:
    """Rank 1 does as told, while rank 0 waits for it as in a collective."""
    rank = int(os.environ["RANK"])
    print(f"rank {rank} was here")
    if how == "answer":
        return rank
    if rank == 1 and how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)
    return rank


def start_child(seconds: int) -> int:
    return subprocess.Popen([sys.executable, "-c", f"import time; time.sleep({seconds})"], stdin=subprocess.DEVNULL).pid
