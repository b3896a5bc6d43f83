"""Builds a virtual environment on top of this Python's packages, and keeps pip from replacing Intel's builds.

Arguments: the folder, then any packages to install besides this one.
"""

import importlib.metadata
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

KEPT = ("torch", "torchvision", "torchaudio", "deepspeed", "numpy", "habana")


def build(folder: Path, extras: list[str]) -> None:
    venv.create(folder, system_site_packages=True, with_pip=True, symlinks=True)
    # system_site_packages sees past a virtual environment, and Intel's installer puts its torch in one.
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)}))
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages / "gaudi_stack.pth").write_text("".join(lines))

    names = {each.metadata["Name"] or "" for each in importlib.metadata.distributions()}
    kept = sorted(name for name in names if name.lower().replace("_", "-").partition("-")[0] in KEPT)
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in kept]
    if not any(pin.startswith("torch==") for pin in pins):
        sys.exit(f"error: {sys.executable} has no torch; set PYTHON to the one in Intel's container")
    print("Keeping", ", ".join(pins), flush=True)
    (folder / "kept.txt").write_text("\n".join(pins) + "\n")
    install = [str(folder / "bin/python"), "-m", "pip", "install", "-c", str(folder / "kept.txt"), "-e", ".[all]"]
    sys.exit(subprocess.run(install + extras, check=False).returncode)


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve(), sys.argv[2:])
