"""The largest size of each activation that FP8 rounds, and the file that holds them."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.errors import GaudiModelsError
from gaudi_models.files import read_text, write_atomically
from gaudi_models.fp8_config import CONFIG_VARIABLE, Fp8Config
from gaudi_models.records import read_record, write_record


@dataclass(frozen=True)
class Measurements:
    FOLDER: ClassVar[str] = "fp8_measurements"
    VERSION: ClassVar[int] = 1

    checkpoint: str
    fingerprint: str
    maxabs: dict[str, float]  # over all ranks, so that one file serves any number of them

    def __post_init__(self) -> None:
        if broken := [name for name, value in self.maxabs.items() if not 0 <= value < math.inf]:
            raise GaudiModelsError(
                f"the measurement of {broken[0]!r} is {self.maxabs[broken[0]]}, which gives no scale"
            )


_FORMAT = f"gaudi-models/{Measurements.FOLDER}"


def measurements_path(config: Fp8Config) -> Path:
    """Not one of Neural Compressor's own names, so that its files are left alone."""
    return Path(f"{config.stats_path}_gaudi_models.json").expanduser()


def how_to_measure(config: Fp8Config) -> str:
    beside = Path(config.source).with_name("maxabs_measure.json") if config.source else None
    example = shlex.quote(str(beside)) if beside and beside.is_file() else "FILE"
    return f'run the same command with {CONFIG_VARIABLE}={example} ("mode": "MEASURE", and the same dump_stats_path)'


def read_measurements(config: Fp8Config, checkpoint: Checkpoint) -> Measurements:
    path = measurements_path(config)
    if not path.exists():
        theirs = any(path.parent.glob("*_hooks_*.npz"))
        why = "; Neural Compressor's own are pickles, and are not read" if theirs else ""
        raise GaudiModelsError(f"FP8 needs measurements, and {path} is missing{why}: {how_to_measure(config)}")
    found = read_record(path, Measurements, _FORMAT, Measurements.VERSION)
    if found.fingerprint != checkpoint.fingerprint():
        raise GaudiModelsError(f"{path} was measured on another model, {found.checkpoint!r}: {how_to_measure(config)}")
    return found


def write_measurements(config: Fp8Config, measurements: Measurements) -> Path:
    """The file that was there is kept beside it."""
    path = measurements_path(config)
    if path.is_file():
        write_atomically(path.with_suffix(".previous.json"), read_text(path))
    write_record(path, measurements, _FORMAT, Measurements.VERSION)
    return path
