"""The host's cards and software release, found without opening a card."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from gaudi_models.errors import DeviceError

VISIBLE_VARIABLE = "HABANA_VISIBLE_MODULES"
PLUGIN = "habana-torch-plugin"
_QUERY = ("hl-smi", "-Q", "index,module_id,name,memory.total", "-f", "csv,noheader,nounits")
_LISTING = ("hl-smi", "-L")
_QUERY_SECONDS = 60
_ROW = re.compile(r"([0-9]+) *, *([0-9]+|N/A) *, *([^,]+?) *, *([1-9][0-9]*)(?: *MiB)?")


@dataclass(frozen=True)
class Card:
    module: int  # as in HABANA_VISIBLE_MODULES, which is not hl-smi's index
    board: str
    memory: int  # bytes

    def __str__(self) -> str:
        return f"module {self.module} ({self.board}, {self.memory / 2**30:.0f} GB)"


def installed_release() -> str | None:
    try:
        return importlib.metadata.version(PLUGIN)
    except importlib.metadata.PackageNotFoundError:
        return None


def visible_modules() -> list[int] | None:
    """None when the variable does not narrow the choice."""
    text = os.environ.get(VISIBLE_VARIABLE)
    if text is None:
        return None
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch("[0-7]", word) for word in words) or len(set(words)) < len(words):
        raise DeviceError(f"{VISIBLE_VARIABLE}={text!r}: list different module ids from 0 to 7, as in 0,1, or unset it")
    return [int(word) for word in words]


def require_cards() -> list[Card]:
    """The cards that this process may use. If there is none, the error says why."""
    visible, cards = visible_modules(), {card.module: card for card in _ask_hl_smi()}
    if importlib.util.find_spec("habana_frameworks") is None:
        raise DeviceError(f"this Python has no habana_frameworks: use Intel's container, or install its {PLUGIN}")
    if absent := [module for module in visible or () if module not in cards]:
        raise DeviceError(f"{VISIBLE_VARIABLE} names module {absent[0]}, and hl-smi lists only {sorted(cards)}")
    return [cards[module] for module in visible or sorted(cards)]


def driver_and_firmware() -> dict[str, str]:
    """Only the versions are taken from hl-smi's listing, which also holds serial numbers."""
    try:
        listing = _run_query(_LISTING)[1]
    except DeviceError:
        listing = ""
    found = re.findall(r"^\s*(Driver|Firmware \[\w+\]) Version\s*: *(.+?)\s*$", listing, re.MULTILINE)
    by_name = {name: "; ".join(dict.fromkeys(value for each, value in found if each == name)) for name, _ in found}
    return by_name or {"Driver and firmware": "hl-smi -L does not tell them"}


def too_few_cards(expected: int, found: int) -> DeviceError:
    return DeviceError(
        f"the run expects {expected} cards, and this host has {found}. If it has lost none, state their number: "
        f"CARDS={found} for make, or --cards {found} for pytest"
    )


def _ask_hl_smi() -> list[Card]:
    if not shutil.which(_QUERY[0]):
        raise DeviceError("no Gaudi card was found: hl-smi is not on the PATH")
    status, output, errors = _run_query(_QUERY)
    # A line that starts like a card's, or has its columns, and cannot be read is a card in trouble.
    lines = [line for line in output.splitlines() if re.match(r" *\d+ *(,|$)", line) or line.count(",") >= 3]
    rows = [row.groups() for line in lines if (row := _ROW.fullmatch(line.strip()))]
    said = " ".join((output + errors).split())[:200]
    if status or not rows:
        raise DeviceError(f"no Gaudi card was found: hl-smi says {said!r}")
    # A board that reports no module id goes by its index.
    cards = [
        Card(int(index if module == "N/A" else module), board, int(mebibytes) * 2**20)
        for index, module, board, mebibytes in rows
    ]
    if len({card.module for card in cards}) < len(lines):
        raise DeviceError(f"hl-smi lists a card that cannot be read, or one twice: {said!r}")
    return cards


def _run_query(words: tuple[str, ...]) -> tuple[int, str, str]:
    """Returns the status and both streams. `subprocess.run` would wait for ever on a process stuck in the driver."""
    try:
        process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, errors="replace")
    except OSError as error:
        raise DeviceError(f"hl-smi cannot be run: {error.strerror}") from error
    try:
        output, errors = process.communicate(timeout=_QUERY_SECONDS)
    except subprocess.TimeoutExpired as error:
        process.kill()
        raise DeviceError(f"hl-smi did not answer within {_QUERY_SECONDS} s: the driver may be hung") from error
    return process.returncode, output, errors
