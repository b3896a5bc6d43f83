"""Errors whose message is written for the user, and the checks that raise them."""

import difflib
import os
import re
from collections.abc import Iterable
from importlib.util import find_spec

_SECRET_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "OPENAI_API_KEY")
_SHORTEST_SECRET = 8  # servers that want no key are given words such as EMPTY
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "allocation failed")
EXTRAS = {"deepspeed": ("deepspeed",), "eval": ("lm_eval", "datasets"), "peft": ("peft",), "segment": ("PIL",)}
UNFINISHED = "The run has not finished."
_given_secrets: set[str] = set()


class GaudiModelsError(Exception):
    """The work could not be done; the message names the cause."""


class CheckpointError(GaudiModelsError):
    """A checkpoint is missing, broken, or cannot be used."""


class LackingError(CheckpointError):
    """A checkpoint may be sound, and asks for something that its reader has no code for."""


class OptionError(GaudiModelsError):
    """Options contradict each other, or cannot be honoured."""


class DeviceError(GaudiModelsError):
    """The device, or that many of it, is not there."""


class UnavailableError(GaudiModelsError):
    """A model or a dataset could not be fetched."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = without_secrets(str(error)).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def spelling_hint(word: str, known: Iterable[str]) -> str:
    """For the end of a message; empty if nothing is close."""
    return "".join(f"; is it {each}?" for each in difflib.get_close_matches(word, known, n=1))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)


def keep_secret(value: str | None) -> None:
    """One that came in some other way than by its variable."""
    _given_secrets.add(value or "")


def without_secrets(text: str) -> str:
    """Libraries quote a header that they refuse, and a rank's log may hold anything."""
    for secret in (each.strip() for each in (*_given_secrets, *(os.environ.get(n, "") for n in _SECRET_VARIABLES))):
        text = hidden(text, secret, "[secret]") if len(secret) >= _SHORTEST_SECRET else text
    return text


def hidden(text: str, secret: str, mark: str) -> str:
    """Replaces the secret, also where JSON, a URL or HTML has escaped some of its characters, once or more."""

    def spellings(sign: str) -> str:
        code = ord(sign)
        escapes = rf"\\{{1,8}}(?:u00|x){code:02x}|%(?:25)*{code:02x}|&#0*{code};|&#x0*{code:x};"
        others = "" if sign.isalnum() else rf"|\\{{1,8}}{re.escape(sign)}|&[a-z]+;"
        return rf"(?:(?i:{escapes}){others}|{re.escape(sign)})"

    return re.sub("".join(map(spellings, secret)), lambda _: mark, text) if secret else text


Rule = tuple[bool, str]


def first_broken(*rules: Rule) -> str | None:
    for holds, message in rules:  # a loop, since torch 2.7 cannot compile next() with a default
        if not holds:
            return message
    return None


def require_extra(extra: str, needed_by: str) -> None:
    if not all(map(find_spec, EXTRAS[extra])):
        raise UnavailableError(f"{needed_by} needs the extra {extra}; run: pip install 'gaudi-models[{extra}]'")
