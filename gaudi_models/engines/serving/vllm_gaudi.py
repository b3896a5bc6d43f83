"""What is particular to vLLM's plug-in for Gaudi: its versions, its variables, and what its log tells."""

import functools
import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from gaudi_models.base.git import git_says
from gaudi_models.base.options import EMULATED, RunOptions
from gaudi_models.devices.compilations import counting_environment
from gaudi_models.devices.mode import CARD_VARIABLE, choose_mode, mode_environment
from gaudi_models.errors import OptionError

TESTED_VLLM, TESTED_COMMIT = "0.27.1", "1915c8a9"
_STAND_IN = Path(__file__).parents[2] / "runtime" / "emulator" / "stand_in.py"
_ASK = """
import json
from importlib import metadata, util
print(json.dumps([metadata.version("vllm"), metadata.version("vllm_gaudi"), util.find_spec("vllm_gaudi").origin]))
"""
_SMALL_GAP = "1"  # blocks. vllm-gaudi moves blocks only to close a gap of 32, which a small cache cannot have.
_TUNED_BUCKETS = {
    "VLLM_BUCKETING_STRATEGY": "lin",
    "VLLM_PROMPT_BS_BUCKET_MAX": "2",
}  # By default, a prompt runs alone.
# How the emulator's gaps show in a traceback.
_GAPS = re.compile(
    r"the emulated card lacks (.+)"
    r"|(?<!raise )\bUnconfirmed[:(] ?(.+)"
    r"|'_OpNamespace' 'hpu' object has no attribute '(\w+)'"
    r"|underlying op of '(hpu\.\w+' has no overload name '\w+)'"
    r"|(hpu::[\w.]+)\(\) (?:expected|is missing|Expected)|Declaration: (hpu::[\w.]+)"
    r"|(?:Attribute|Import|ModuleNotFound)Error[:(] ?(.*'habana_frameworks.*)"
    r"|RuntimeError[:(] ?(.*\baccelerator\b.*)"
    r"|NotImplementedError[:(] ?(.*\" not implemented for '\w+')"
)


@dataclass(frozen=True)
class Versions:
    vllm: str
    plugin: str

    @property
    def caveat(self) -> str | None:
        """A build from a clone has its commit in its version."""
        if self.vllm.partition("+")[0] == TESTED_VLLM and re.search(rf"{TESTED_COMMIT}\w*$", self.plugin):
            return None
        return (
            f"this is vllm-gaudi {self.plugin} with vLLM {self.vllm}, "
            f"and the emulator was tested with its commit {TESTED_COMMIT} and vLLM {TESTED_VLLM}"
        )


@functools.cache
def versions_in(python: str, path: str) -> Versions:
    """`path` is the user's PYTHONPATH. A clone is named by its commit, since it may have moved since its install."""
    done = subprocess.run([python, "-c", _ASK], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    if done.returncode:
        raise OptionError(f"{python} lacks vLLM or vllm-gaudi, and a Gaudi needs both; name their --engine-python")
    vllm, plugin, module = json.loads(done.stdout.splitlines()[-1])
    clone = Path(module).parents[1]
    commit = git_says(clone, "describe", "--always", "--dirty", "--abbrev=8", "--exclude=*")
    return Versions(vllm, commit if commit and (clone / ".git").exists() else plugin)


def gaudi_environment(options: RunOptions, folder: Path) -> dict[str, str]:
    """`folder` is the server's own, and is first on its path."""
    variables = mode_environment(choose_mode(options)) | counting_environment(folder)
    variables |= _TUNED_BUCKETS if options.bucket_size else {}
    variables |= {} if options.prefix_cache else {"VLLM_CONTIGUOUS_PA": "true"}  # its way when there is no such cache
    variables |= {"VLLM_DEFRAG_THRESHOLD": _SMALL_GAP} if options.small_cache else {}
    if options.device == EMULATED:
        (folder / "habana_frameworks.py").symlink_to(_STAND_IN)
        variables |= {CARD_VARIABLE: f"{options.emulated_card} {options.emulated_release}", "PT_HPU_AUTOLOAD": "0"}
    return variables


def emulators_gap(log: str) -> str | None:
    """Returns what vllm-gaudi asked for in vain, if that is why it failed."""
    found = _GAPS.search(log)
    return found and next(filter(None, found.groups()))[:200]


def unwarmed_buckets(log: str) -> list[str]:
    pattern = r"Configuration: \('(\w+)', (\d+), (\d+), (\d+)\) was not warmed-up"
    found = dict.fromkeys(re.findall(pattern, log))
    return [f"{phase} at batch {rows}, length {length} and {blocks} blocks" for phase, rows, length, blocks in found]
