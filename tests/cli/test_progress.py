"""Progress in a piped log."""

import os
import subprocess
import sys
import threading
import time

import pytest

from gaudi_models.base import progress


def test_short_work_is_silent_and_long_work_writes_plain_lines(capsys, monkeypatch):
    assert (list(progress.progress([1, 2], "Short")), capsys.readouterr().err) == ([1, 2], "")
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.001)
    for _ in progress.progress([1, 2], "Long"):
        time.sleep(0.002)
    said = capsys.readouterr().err
    assert (said.startswith("Long: 1 of 2 after 00:00\n"), "\r" in said, "|" in said) == (True, False, False)


def test_progress_in_a_log_leaves_no_threads_behind(capsys):
    list(progress.progress([1], "The first"))
    before = threading.active_count()
    for _ in range(5):
        list(progress.progress([1], "A later one"))
    assert threading.active_count() <= before


def test_a_bar_that_a_library_forces_on_becomes_lines_too():
    # lm-eval passes disable=False, which overrules tqdm's variable.
    script = """
from gaudi_models.base.progress import keep_bars_out_of_logs
keep_bars_out_of_logs()
import tqdm, tqdm.std
list(tqdm.tqdm([1, 2], "Short", disable=False))
now = [0]
tqdm.std.time = lambda: now[0]
for _ in tqdm.tqdm([1, 2], "Long", disable=False):
    now[0] += 40
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    assert set(said.splitlines()) - {""} == {"Long: 1 of 2 after 00:40", "Long: 2 of 2 after 01:20"}


@pytest.mark.parametrize("errors_too", [False, True])
@pytest.mark.parametrize("lines", [1, 100_000])
def test_output_that_nobody_reads_is_no_verdict_and_no_traceback(errors_too, lines):
    script = f"""
from gaudi_models.cli import doctor, main
doctor.run = lambda *_: print("line " * {lines}) or 0
raise SystemExit(main.main(["doctor"]))
"""
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-c", script], stdout=writer, stderr=writer if errors_too else subprocess.PIPE
    )
    os.close(writer)
    assert done.returncode == 2
    assert errors_too or done.stderr == b"error: the pipe was closed before the command had written all its output\n"
