"""Asking git about a folder."""

import subprocess
from pathlib import Path


def git_says(project: Path, *words: str) -> str:
    """Empty where there is no git, or no repository."""
    try:
        done = subprocess.run(["git", *words], cwd=project, capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="backslashreplace").strip()
