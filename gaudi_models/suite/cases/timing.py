"""What the throughput gate times, for how long, and against what."""

import argparse
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

_UNITS = {"h": 3600, "m": 60, "s": 1}


class Size(NamedTuple):
    batch: int  # For a server, the requests that are in it at once.
    prompt: int  # tokens
    new: int

    @property
    def word(self) -> str:
        return f"batch{self.batch}_in{self.prompt}_out{self.new}"

    @classmethod
    def in_word(cls, word: str) -> "Size | None":
        found = re.fullmatch(r"batch([1-9]\d{0,3})_in([1-9]\d{0,6})_out([2-9]|[1-9]\d{1,4})", word)
        return found and cls(*map(int, found.groups()))


def usual_sizes(device: str) -> tuple[Size, ...]:
    """At the small one launches cost the most, and at the large one arithmetic does."""
    return Size(1, 16, 32), Size(8, 128, 16) if device == "cpu" else Size(32, 1024, 32)


def _sizes(text: str) -> tuple[Size, ...]:
    words = (re.sub(r"^(\d+)x(\d+)\+(\d+)$", r"batch\1_in\2_out\3", each) for each in text.replace(" ", "").split(","))
    if not all(sizes := list(map(Size.in_word, words))):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list such as 1x128+32,64x2048+128, with 2 new tokens or more"
        )
    return tuple(filter(None, sizes))


def duration(text: str) -> float:
    """Returns the seconds of a time such as 90s, 20m or 1h30m."""
    parts = re.findall(r"([0-9]*\.?[0-9]+)([hms])", text)
    if "".join(map("".join, parts)) != text or not (seconds := sum(float(n) * _UNITS[unit] for n, unit in parts)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90s, 20m or 1h30m")
    return seconds


@dataclass(frozen=True)
class TimingPlan:
    sizes: tuple[Size, ...] = ()  # empty: the case's own workload and the usual sizes
    against: str = ""  # a commit, an interpreter or a server's URL, which takes the place of the thresholds
    timing_limit: float = 180.0  # seconds for one case
    propose_thresholds: bool = False

    @classmethod
    def read(cls, args: argparse.Namespace) -> "TimingPlan":
        return cls(**{name: value for name in vars(cls()) if (value := getattr(args, name, None))})


TIMING_FLAGS: dict[str, dict[str, Any]] = {
    "--against": {"metavar": "RIVAL", "help": "time each case in turns with this commit, interpreter or server's URL"},
    "--timing_limit": {"type": duration, "metavar": "TIME", "help": "the longest that a case is timed (default: 3m)"},
}
CHOOSING_FLAGS: dict[str, dict[str, Any]] = {
    "--sizes": {"type": _sizes, "metavar": "ROWSxIN+OUT[,...]", "help": "the batches and lengths that are timed"},
    "--propose_thresholds": {"action": "store_true", "help": "time a case that has none, for `baselines accept`"},
}
