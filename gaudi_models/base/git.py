"""Asking git about a folder."""

import subprocess
from pathlib import Path

UNKNOWN_COMMIT = "unknown"


def commit_of(project: Path) -> str:
    """Empty outside a repository. Inside one, git may refuse to answer, as it does if another user owns it."""
    is_tracked = any((folder / ".git").exists() for folder in (project, *project.absolute().parents))
    return git_says(project, "describe", "--always", "--dirty") or (UNKNOWN_COMMIT if is_tracked else "")


def git_says(project: Path, *words: str) -> str:
    """Empty where there is no git, or no repository."""
    try:
        done = subprocess.run(["git", *words], cwd=project, capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="backslashreplace").strip()
