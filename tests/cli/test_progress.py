"""Progress in a piped log."""

import threading
import time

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
