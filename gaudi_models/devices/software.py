"""The versions that a run was made with."""

import importlib.metadata
import platform
import re

from gaudi_models import __version__
from gaudi_models.devices.cards import PLUGIN

MAIN_PACKAGES = ("python", "gaudi-models", "torch", "transformers", "deepspeed", "lm-eval", PLUGIN)


def installed_versions() -> dict[str, str]:
    """Every package, since the one that broke a nightly is often one that nobody pinned."""
    found: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        if name := distribution.metadata["Name"]:
            found.setdefault(re.sub(r"[-_.]+", "-", name).lower(), distribution.version)  # the first on the path
    return dict(sorted(found.items())) | {"python": platform.python_version(), "gaudi-models": __version__}


def main_versions() -> dict[str, str]:
    return {name: version for name, version in installed_versions().items() if name in MAIN_PACKAGES}


def changed_values(before: dict[str, str], after: dict[str, str]) -> list[str]:
    names = sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
    return [f"{name}: {before.get(name, 'absent')} → {after.get(name, 'absent')}" for name in names]
