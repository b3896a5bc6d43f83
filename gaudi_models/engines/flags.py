"""The flags that choose an engine, for pytest and `check` alike."""

import argparse
import os
import shutil
from typing import Any
from urllib.parse import urlsplit

from gaudi_models.base.options import DTYPES, NOTHING, ROUNDINGS, rounding_flaw
from gaudi_models.devices.choosing import resolve_device
from gaudi_models.engines.protocol import NATIVE, EngineChoice, Server
from gaudi_models.engines.registry import BUILT_IN, SERVER, require_known
from gaudi_models.errors import OptionError

ENGINE_FLAGS: dict[str, dict[str, Any]] = {
    "--engine": {"metavar": "NAME", "help": f"{', '.join(BUILT_IN)}, or a plug-in (default: {NATIVE})"},
    "--engine_python": {"metavar": "PATH", "help": "the interpreter of the engine's own environment"},
    "--engine_rounds": {
        "metavar": "WHAT",
        "help": f"what the engine rounds to FP8: {', '.join(ROUNDINGS)}, both with a comma between, or {NOTHING} "
        "(default: what the checkpoint declares, unless the run is in float32)",
    },
    "--base_url": {"metavar": "URL", "help": f"for --engine {SERVER}, such as http://localhost:8000/v1"},
    "--served_model": {"metavar": "NAME", "help": "the server's name for the model (default: its only one)"},
    "--server_dtype": {"choices": DTYPES, "help": f"what the server computes in (default: {Server.dtype})"},
    "--server_timeout": {"type": float, "metavar": "SECONDS", "help": f"for one answer (default: {Server.timeout:g})"},
}
_SERVER_FIELDS = {"base_url": "base_url", "served_model": "model", "server_dtype": "dtype", "server_timeout": "timeout"}


def read_engine(args: argparse.Namespace) -> EngineChoice:
    name, python = args.engine or NATIVE, _interpreter(args.engine_python) if args.engine_python else ""
    if not python:  # or else the name is looked up in that environment
        require_known(name)
    rounds = _rounds(name, args.engine_rounds)
    given = {flag: value for flag in _SERVER_FIELDS if (value := getattr(args, flag)) is not None}
    if name != SERVER:
        if given:
            raise OptionError(f"--{next(iter(given)).replace('_', '-')} needs --engine {SERVER}")
        return EngineChoice(name, python, rounds=rounds)
    given["base_url"] = _checked_url(given.get("base_url", ""))
    server = Server(**{_SERVER_FIELDS[flag]: value for flag, value in given.items()})
    if not 0 < server.timeout < float("inf"):
        raise OptionError("--server-timeout must be a positive number of seconds")
    return EngineChoice(name, python, server, rounds)


def engine_device(engine: EngineChoice, device: str) -> str:
    """A server holds its cards itself, so its client takes none."""
    if engine.server and device not in ("auto", "cpu"):
        raise OptionError(f"--device {device} has no say in where a server runs")
    return "cpu" if engine.server else resolve_device(device)


def engine_words(engine: EngineChoice) -> list[str]:
    """The flags that choose this engine again."""
    values: dict[str, Any] = {"engine": engine.name != NATIVE and engine.name, "engine_python": engine.python}
    values["engine_rounds"] = ",".join(engine.rounds)
    if server := engine.server:
        usual = Server("")
        changed = {field: value for field, value in vars(server).items() if value != getattr(usual, field)}
        values |= {flag: changed.get(field) for flag, field in _SERVER_FIELDS.items()}
    return [word for flag, value in values.items() if value for word in (f"--{flag.replace('_', '-')}", str(value))]


def _rounds(engine: str, stated: str | None) -> tuple[str, ...]:
    if stated is None:
        return ()
    if engine == NATIVE:
        raise OptionError("--engine-rounds is for another --engine; ours rounds what QUANT_CONFIG says")
    if flaw := rounding_flaw(rounds := tuple(sorted({word.strip() for word in stated.split(",")}))):
        raise OptionError(f"--engine-rounds {flaw}")
    return rounds


def _interpreter(path: str) -> str:
    if not (found := shutil.which(os.path.expanduser(path))):
        raise OptionError(f"--engine-python: {path} is not a program; name one such as .venv/bin/python")
    return os.path.abspath(found)  # not resolved: the link is what selects a virtual environment


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise OptionError(f"--engine {SERVER} needs a --base-url such as http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:  # it is printed with every verdict
        raise OptionError("--base-url must hold no password or query; the key goes in OPENAI_API_KEY")
    return url.rstrip("/")
