"""The largest size of each activation that FP8 rounds, and the file that holds them."""

import math
import shlex
import shutil
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from gaudi_models.base.files import locked, replacing
from gaudi_models.base.fp8_config import CONFIG_VARIABLE, Fp8Config
from gaudi_models.base.records import Migration, read_record, write_record
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.adapters import Adapter
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.fingerprint import same_checkpoint
from gaudi_models.inputs.neural_compressor import measurement_files, read_maxabs


@dataclass(frozen=True)
class Measurements:
    FOLDER: ClassVar[str] = "fp8_measurements"
    VERSION: ClassVar[int] = 2
    MIGRATIONS: ClassVar[dict[int, Migration]] = {1: lambda values: values | {"adapter": ""}}

    checkpoint: str
    fingerprint: str
    maxabs: dict[str, float]  # over all ranks, so that one file serves any number of them
    adapter: str = ""  # its fingerprint; empty for the base model

    def __post_init__(self) -> None:
        if broken := [name for name, value in self.maxabs.items() if not 0 <= value < math.inf]:
            raise GaudiModelsError(
                f"the measurement of {broken[0]!r} is {self.maxabs[broken[0]]}, which gives no scale"
            )

    def mismatch(self, fingerprint: str, adapter: str) -> str:
        """How what was measured differs from the model with these fingerprints; empty if it does not."""
        if not same_checkpoint(self.fingerprint, fingerprint, weights_only=True):
            return f"was measured on another model, {self.checkpoint!r}"
        if self.adapter == adapter:
            return ""
        how = "another adapter" if self.adapter and adapter else "an adapter" if self.adapter else "no adapter"
        return f"was measured with {how}"


_FORMAT = f"gaudi-models/{Measurements.FOLDER}"


def adapter_fingerprint(folder: str) -> str:
    return Adapter(Path(folder)).fingerprint() if folder else ""


def measurements_path(config: Fp8Config) -> Path:
    """Not one of Neural Compressor's own names, so that its files are left alone."""
    return Path(f"{config.stats_path}_gaudi_models.json").expanduser()


def how_to_measure(config: Fp8Config) -> str:
    beside = Path(config.source).with_name("maxabs_measure.json") if config.source else None
    example = shlex.quote(str(beside)) if beside and beside.is_file() else "FILE"
    return f'run the same command with {CONFIG_VARIABLE}={example} ("mode": "MEASURE", and the same dump_stats_path)'


def read_measurements(config: Fp8Config, checkpoint: Checkpoint, adapter: str = "") -> Measurements:
    """`adapter` is the folder of the run's adapter, if it has one. Our own file wins over Neural Compressor's."""
    path = measurements_path(config)
    if not path.exists():
        if not adapter and (theirs := measurement_files(config.stats_path)):
            return Measurements(str(theirs[0]), checkpoint.fingerprint(), read_maxabs(theirs, checkpoint))
        is_pickled = any(path.parent.glob("*_hooks_*.npz"))
        why = "; of Neural Compressor's, the .json is read, and never the pickled .npz" if is_pickled else ""
        raise GaudiModelsError(f"FP8 needs measurements, and {path} is missing{why}: {how_to_measure(config)}")
    found = _read(path)
    if mismatch := found.mismatch(checkpoint.fingerprint(), adapter_fingerprint(adapter)):
        raise GaudiModelsError(
            f"{path} {mismatch}: give this run a dump_stats_path of its own, and {how_to_measure(config)}"
        )
    return found


def write_measurements(config: Fp8Config, measurements: Measurements) -> Path:
    """To a path that we chose. A user's calibration is changed by `add_measurements` alone."""
    write_record(path := measurements_path(config), measurements, _FORMAT, Measurements.VERSION)
    return path


def measurements_to_extend(config: Fp8Config, fingerprint: str, adapter: str) -> Measurements | None:
    """Those that a measuring run of this model would add to. Any other file in their place is an error."""
    if not (path := measurements_path(config)).exists():
        return None
    try:
        if mismatch := (found := _read(path)).mismatch(fingerprint, adapter):
            raise GaudiModelsError(f"{path} {mismatch}")
    except GaudiModelsError as error:
        raise GaudiModelsError(
            f"{error}. {config.source} measures for FP8, and this run would replace that file: "
            f"unset {CONFIG_VARIABLE}, choose another dump_stats_path, or remove the file"
        ) from error
    return found


def add_measurements(config: Fp8Config, new: Measurements) -> Path:
    """Each activation keeps its largest size, so a short run never undoes a long one."""
    with locked(path := measurements_path(config)):
        try:
            old = measurements_to_extend(config, new.fingerprint, new.adapter)
        except GaudiModelsError as error:  # the file appeared while this run worked
            aside = replace(config, stats_path=f"{config.stats_path}_{uuid.uuid4().hex[:8]}")
            saved = write_measurements(aside, new)
            raise GaudiModelsError(f"{error}. This run's measurements are in {saved}") from error
        if old is None:
            return write_measurements(config, new)
        maxabs = old.maxabs | {name: max(size, old.maxabs.get(name, 0)) for name, size in new.maxabs.items()}
        if maxabs != old.maxabs:
            _keep_spare(path, new)
            write_measurements(config, replace(new, maxabs=maxabs))
        return path


def _keep_spare(path: Path, new: Measurements) -> None:
    """A spare that is another model's may be its last copy, so it stays."""
    spare = path.with_suffix(".previous.json")
    try:
        if spare.exists() and _read(spare).mismatch(new.fingerprint, new.adapter):
            return
    except GaudiModelsError:  # not ours
        return
    with replacing(spare) as partial:
        shutil.copyfile(path, partial)
    shutil.copymode(path, spare)


def _read(path: Path) -> Measurements:
    return read_record(path, Measurements, _FORMAT, Measurements.VERSION, Measurements.MIGRATIONS)
