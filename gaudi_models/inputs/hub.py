"""From a name to a folder: one on this host, or one that the hub serves."""

import contextlib
import os
import warnings
from pathlib import Path

from gaudi_models.errors import CheckpointError, UnavailableError, first_line, keep_secret

_OTHER_FORMATS = ["*/*", "consolidated*"]  # hub repositories often hold the same weights again


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gaudi-models"
    return Path(os.environ.get("GAUDI_MODELS_CACHE") or default)


def local_folder(name_or_path: str) -> Path | None:
    """None for a hub name."""
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        return path
    if path.exists() or path.is_absolute() or name_or_path.startswith(".") or name_or_path.count("/") > 1:
        raise CheckpointError(f"{name_or_path} is not a folder")
    return None


def download(name: str, revision: str | None, token: str | None, patterns: list[str], quiet: bool) -> Path:
    from huggingface_hub import snapshot_download, utils

    keep_secret(token)
    quiet = quiet and not utils.are_progress_bars_disabled()
    try:
        with warnings.catch_warnings(), contextlib.ExitStack() as restore:
            if quiet:
                warnings.filterwarnings("ignore", "Cannot (dis|en)able progress bars")  # the user's variable wins
                utils.disable_progress_bars()
                restore.callback(utils.enable_progress_bars)
            folder = snapshot_download(
                name, revision=revision, token=token, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS
            )
    except Exception as error:  # the hub's client has raised the errors of three HTTP libraries
        raise UnavailableError(
            f"{name} is not a folder, and the hub did not serve it: is it misspelt, gated (set HF_TOKEN), "
            f"or is there no network? ({first_line(error)})"
        ) from error
    return Path(str(folder))
