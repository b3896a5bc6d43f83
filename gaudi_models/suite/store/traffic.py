"""A server's traffic, recorded beside the cards so that it can be judged elsewhere."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gaudi_models.base.records import is_record, read_record, write_record
from gaudi_models.engines.protocol import Exchange

FORMAT, _VERSION = "gaudi-models/traffic", 1


@dataclass(frozen=True)
class RecordedCase:
    """It has an exchange, or else says how it ended without one."""

    workload: str
    dtype: str = "bfloat16"
    engine_rounds: tuple[str, ...] = ()
    base_url: str = ""
    timeout: float = 0.0
    left_out: list[str] = field(default_factory=list)  # what the server was not sent, and why
    places: list[list[str]] = field(default_factory=list)  # by wave and call, where the user's file has its prompt
    exchange: Exchange | None = None
    status_name: Literal["REGRESSION", "ERROR", "UNAVAILABLE", "NOT_RUN"] = "ERROR"
    summary: str = "its traffic was not recorded"
    symptoms: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.exchange:
            shapes = [len(wave.calls) for wave in self.exchange.waves], list(map(len, self.exchange.replies))
            if shapes[0] != shapes[1] or not all(shapes[0]):
                raise ValueError("every wave must have calls, and every call one reply")


@dataclass(frozen=True)
class RecordedTraffic:
    engine: str
    device: str
    cases: dict[str, RecordedCase]  # by id; one that the recording did not reach is there too


def is_traffic(path: Path) -> bool:
    return path.is_file() and is_record(path, FORMAT)


def read_traffic(path: Path) -> RecordedTraffic:
    return read_record(path, RecordedTraffic, FORMAT, _VERSION)


def write_traffic(path: Path, traffic: RecordedTraffic) -> None:
    write_record(path, traffic, FORMAT, _VERSION)
