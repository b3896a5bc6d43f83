"""Builds a virtual environment on top of this Python's packages, and keeps pip from replacing Intel's builds.

Arguments: the folder, the file of pinned versions, and then any packages to install besides this one.
"""

import importlib.metadata
import re
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

KEPT = ("torch", "torchvision", "torchaudio", "deepspeed", "numpy", "habana")
OLDEST_TORCH = (2, 6)


def create(folder: Path) -> None:
    # Intel's Ubuntu images lack ensurepip. Their own pip is seen from inside, and installs there.
    venv.create(folder, system_site_packages=True, with_pip=False, symlinks=True)
    # system_site_packages sees past a virtual environment, and Intel's installer puts its torch in one.
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)}))
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages / "gaudi_stack.pth").write_text("".join(lines))


def kept_versions() -> dict[str, str]:
    names = {(each.metadata["Name"] or "").lower().replace("_", "-") for each in importlib.metadata.distributions()}
    return {name: importlib.metadata.version(name) for name in sorted(names) if name.partition("-")[0] in KEPT}


def pins(kept: dict[str, str], constraints: str) -> list[str]:
    """Intel's builds take the place of our own pins for them."""
    if "torch" not in kept:
        sys.exit(f"error: {sys.executable} has no torch; set PYTHON to the one in Intel's container")
    if tuple(map(int, re.findall(r"\d+", kept["torch"])[:2])) < OLDEST_TORCH:
        sys.exit(f"error: torch {kept['torch']} is too old; Gaudi's release 1.20 is the oldest that can be used")
    ours = [line for line in constraints.splitlines() if line.partition("==")[0] not in kept]
    return [*(f"{name}=={version}" for name, version in kept.items()), *ours]


def build(folder: Path, constraints: Path, extras: list[str]) -> int:
    kept = kept_versions()
    lines = pins(kept, constraints.read_text(encoding="utf-8"))
    print("Keeping", ", ".join(lines[: len(kept)]), flush=True)
    create(folder)
    (pinned := folder / "constraints.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    install = [str(folder / "bin/python"), "-m", "pip", "install", "-c", str(pinned), "-e", ".[all]"]
    return subprocess.run(install + extras, check=False).returncode


if __name__ == "__main__":
    sys.exit(build(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), sys.argv[3:]))
