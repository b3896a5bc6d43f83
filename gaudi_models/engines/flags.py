"""The flags that choose an engine, for pytest and `check` alike."""

import argparse
import os
import re
import shlex
import shutil
from typing import Any
from urllib.parse import urlsplit

from gaudi_models.base.options import CONCURRENCIES, DTYPES, NOTHING, ROUNDINGS, rounding_flaw
from gaudi_models.devices.choosing import resolve_device
from gaudi_models.engines.protocol import NATIVE, EngineChoice, Launch, Server
from gaudi_models.engines.registry import BUILT_IN, SERVER, VLLM, require_known
from gaudi_models.errors import OptionError

_FEWEST_TOKENS = 16
_SET_BY_THE_SUITE = "--host --port --uds --api-key --served-model-name --dtype --tensor-parallel-size -tp".split()


def _tokens(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,9}", text) and int(text) >= _FEWEST_TOKENS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens from {_FEWEST_TOKENS} up")
    return int(text)


def _concurrencies(text: str) -> tuple[int, ...]:
    if not set(words := text.replace(" ", "").split(",")) <= set(map(str, CONCURRENCIES)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of powers of two up to {CONCURRENCIES[-1]}")
    return tuple(sorted(set(map(int, words))))


_TOKENS = {"type": _tokens, "metavar": "TOKENS"}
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
    "--server_timeout": {"type": float, "metavar": "SECONDS", "help": f"of silence (default: {Server.timeout:g})"},
    "--server_context": {**_TOKENS, "help": f"of the longest request (default: at most {Server.context})"},
    "--server_load": {**_TOKENS, "help": f"of the largest cache that is filled to preempt (default: {Server.load})"},
    "--server_token_budget": {**_TOKENS, "help": "its --max-num-batched-tokens (default: found out from /metrics)"},
    "--concurrency": {"type": _concurrencies, "metavar": "N[,N]", "help": "at which a server is timed (default: 1,8)"},
    "--server_flags": {
        "type": lambda text: tuple(shlex.split(text)),
        "metavar": "FLAGS",
        "help": f"for --engine {VLLM}, more flags of vllm serve, as in --server_flags='--async-scheduling'",
    },
}
_OF_A_RUNNING_SERVER = {"base_url": "base_url", "served_model": "model", "server_dtype": "dtype"}
_OF_ANY_SERVER = {"concurrency": "concurrency"} | {
    f"server_{field}": field for field in ("timeout", "context", "load", "token_budget")
}
_SERVER_FIELDS = _OF_A_RUNNING_SERVER | _OF_ANY_SERVER
_TAKEN = {SERVER: [*_SERVER_FIELDS], VLLM: [*_OF_ANY_SERVER, "server_flags"]}


def read_engine(args: argparse.Namespace) -> EngineChoice:
    name, python = (
        args.engine or NATIVE,
        interpreter(args.engine_python, "--engine-python") if args.engine_python else "",
    )
    if not python:  # or else the name is looked up in that environment
        require_known(name)
    rounds = _rounds(name, args.engine_rounds)
    given = {flag: value for flag in (*_SERVER_FIELDS, "server_flags") if (value := getattr(args, flag)) is not None}
    for flag in (flag for flag in given if flag not in _TAKEN.get(name, ())):
        takers = " or ".join(engine for engine, flags in _TAKEN.items() if flag in flags)
        raise OptionError(f"--{flag.replace('_', '-')} needs --engine {takers}")
    if name not in _TAKEN:
        return EngineChoice(name, python, rounds=rounds)
    flags = given.pop("server_flags", ())
    given["base_url"] = checked_url(given.get("base_url", ""), "--base-url") if name == SERVER else ""
    server = Server(**{_SERVER_FIELDS[flag]: value for flag, value in given.items()})
    if not 0 < server.timeout < float("inf"):
        raise OptionError("--server-timeout must be a positive number of seconds")
    if name == SERVER:
        return EngineChoice(name, python, server, rounds)
    for flag in (word.partition("=")[0].replace("_", "-") for word in flags):
        if flag in _SET_BY_THE_SUITE:
            raise OptionError(f"--server-flags: {flag} is set by the suite or by the case, so leave it out")
    return EngineChoice(name, rounds=rounds, launch=Launch(server, python, flags))


def engine_device(engine: EngineChoice, device: str) -> str:
    """A server holds its cards itself, so its client takes none."""
    if engine.server and device not in ("auto", "cpu"):
        raise OptionError(f"--device {device} has no say in where a server runs")
    return "cpu" if engine.server else resolve_device(device)


def engine_words(engine: EngineChoice) -> list[str]:
    """The flags that choose this engine again."""
    python = engine.launch.python if engine.launch else engine.python
    values: dict[str, Any] = {"engine": engine.name != NATIVE and engine.name, "engine_python": python}
    values["engine_rounds"] = ",".join(engine.rounds)
    if server := engine.client:
        usual = Server("")
        changed = {field: value for field, value in vars(server).items() if value != getattr(usual, field)}
        values |= {flag: changed.get(field) for flag, field in _SERVER_FIELDS.items()}
        values["concurrency"] = ",".join(map(str, changed.get("concurrency", ())))
    words = [word for flag, value in values.items() if value for word in (f"--{flag.replace('_', '-')}", str(value))]
    # Without the equals sign, a parser would take these for flags of its own.
    return (
        [*words, f"--server-flags={shlex.join(flags)}"] if (flags := engine.launch and engine.launch.flags) else words
    )


def _rounds(engine: str, stated: str | None) -> tuple[str, ...]:
    if stated is None:
        return ()
    if engine == NATIVE:
        raise OptionError("--engine-rounds is for another --engine; ours rounds what QUANT_CONFIG says")
    if flaw := rounding_flaw(rounds := tuple(sorted({word.strip() for word in stated.split(",")}))):
        raise OptionError(f"--engine-rounds {flaw}")
    return rounds


def interpreter(path: str, flag: str) -> str:
    if not (found := shutil.which(os.path.expanduser(path))):
        raise OptionError(f"{flag}: {path} is not a program; name one such as .venv/bin/python")
    return os.path.abspath(found)  # not resolved: the link is what selects a virtual environment


def checked_url(url: str, flag: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise OptionError(f"--engine {SERVER} needs a {flag} such as http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:  # it is printed with every verdict
        raise OptionError(f"{flag} must hold no password or query; the key goes in OPENAI_API_KEY")
    return url.rstrip("/")
