"""The YAML file that lists a team's models. Each entry is read into the flags that a command line would give."""

import argparse
import os
import re
import shlex
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gaudi_models.base.options import EMULATED, EMULATED_CARDS, GAUDI_DEVICES, HPU_MODES
from gaudi_models.devices.choosing import DEVICES
from gaudi_models.engines.flags import ENGINE_FLAGS, engine_device, read_engine
from gaudi_models.engines.protocol import NATIVE
from gaudi_models.engines.registry import require_known
from gaudi_models.errors import OptionError, spelling_hint
from gaudi_models.inputs.yaml_nodes import Node
from gaudi_models.suite.cases.case import WORLD_SIZES
from gaudi_models.suite.cases.chosen import SPEC_FLAGS, asked_spec
from gaudi_models.suite.cases.listed import ListedModel
from gaudi_models.suite.cases.platform import PLATFORM_FLAGS, Platform
from gaudi_models.suite.cases.run_flags import RUN_FLAGS, FlagParser, flag_in
from gaudi_models.suite.samples.specs import usual_label

VERSION = 1
FILE_NAMES = ("gaudi-models.yaml", "gaudi-models.yml")  # pytest finds these without being told.
_GATES = ("outputs", "lm-eval", "throughput", "cost", "training")
_SHARED_KEYS = ("checkpoint", "engine", "flags", "ranks", "prompts", "gates", "tasks", "trust_remote_code")
_FLAGS: dict[str, dict[str, Any]] = {
    **ENGINE_FLAGS,
    **{flag: settings for flag, settings in SPEC_FLAGS.items() if flag != "--run_flags"},
    **RUN_FLAGS,
    "--eval_drop": PLATFORM_FLAGS["--eval_drop"],
    "--device": {"choices": DEVICES},
    "--hpu_mode": {"choices": HPU_MODES},
    "--emulated_card": {"choices": EMULATED_CARDS},
    "--emulated_release": {},
}
_KEY_OF_FLAG = {
    **{f"--{key}": key for key in ("engine", "prompts", "tasks")},
    **{"--model": "checkpoint", "--label": "name", "--world_size": "ranks", "--gate": "gates"},
}
_PATH_FLAGS = ("--engine_python", "--peft_model", "--quant_config", "--eval_card")


def read_models(path: Path, args: argparse.Namespace, platform: Platform) -> list[ListedModel]:
    """`args` are the command's own flags. `platform` is where a model runs that names no device of its own."""
    own = [flag for flag in (*ENGINE_FLAGS, *SPEC_FLAGS) if getattr(args, flag[2:], None)]
    if own := [flag for flag in own if flag != "--trust_remote_code"]:
        raise OptionError(f"{own[0].replace('_', '-')} is for one --model; with --models, write it in {path}")
    root = Node.read(path)
    top = root.mapping()
    if "version" in top and top["version"].text() != str(VERSION):
        found = top["version"].text()
        raise top["version"].error(
            f"format version {found:.20}, and this release reads {VERSION}; upgrade gaudi-models"
        )
    root.mapping(("version", "defaults", "models"))
    if missing := [key for key in ("version", "models") if key not in top]:
        raise root.error(f"the key {missing[0]} is missing; a models file has `version: {VERSION}` and a list `models`")
    if not top["models"].is_list:
        raise top["models"].error("models must be a list, with a `- ` before each model")
    defaults = top["defaults"].mapping(_SHARED_KEYS) if "defaults" in top else {}
    models: dict[str, ListedModel] = {}
    for entry in top["models"].items():
        model = _model(replace(entry, name="a model"), defaults, platform, args.trust_remote_code)
        if (first := models.setdefault(model.asked.label, model)) is not model:
            raise entry.error(f"the name {model.asked.label} is also that of {first.place}; give each its own `name`")
    return list(models.values())


def _model(entry: Node, defaults: dict[str, Node], usual: Platform, trusts_code: bool) -> ListedModel:
    for key, value in entry.mapping().items():
        if key not in _SHARED_KEYS and (flag := flag_in(f"--{key}")) in _FLAGS.keys() - _KEY_OF_FLAG.keys():
            raise value.error(f"{key} is a flag; write it as `flags: {flag} ...`")
    own = entry.mapping(("name", *_SHARED_KEYS))
    if "checkpoint" not in (keys := defaults | own):
        raise entry.error("this model has no checkpoint")
    args, run_flags = _flags(keys.get("flags"))
    args.trust_remote_code |= trusts_code
    if node := keys.get("trust_remote_code"):
        if node.truth is None:
            raise node.error("trust_remote_code must be true or false")
        args.trust_remote_code |= node.truth
    if node := keys.get("engine"):
        args.engine = node.text()
        if not args.engine_python:  # Otherwise the name is looked up in that environment.
            with node.blamed():
                require_known(args.engine)
    with (keys.get("flags") or keys.get("engine") or entry).blamed():
        platform = _platform(args, usual)
        platform.require_run_flags(run_flags)
    source = _located(keys["checkpoint"])
    args.label, args.run_flags = _label(keys.get("name"), source, platform), run_flags
    if node := keys.get("tasks"):
        args.tasks = tuple(_listed(node))
    if node := keys.get("prompts"):
        args.prompts = _located(node, is_file=True)
    with (node or keys.get("flags") or entry).blamed():
        asked = asked_spec(source, args)
    ranks = tuple(map(int, _listed(keys["ranks"], list(map(str, WORLD_SIZES))))) if "ranks" in keys else ()
    if platform.engine.server and "ranks" in own and ranks != (1,):
        raise own["ranks"].error("a client cannot set a server's ranks; leave the key out")
    return ListedModel(
        asked, platform, _gates(keys, own, bool(asked.card)), () if platform.engine.server else ranks, place=entry.place
    )


def _label(name: Node | None, source: str, platform: Platform) -> str:
    """Another engine's name joins the folder's, so that two engines on one checkpoint have cases of their own."""
    engine = "" if platform.engine.name == NATIVE else platform.engine.name
    words = unicodedata.normalize("NFC", name.text()) if name else f"{usual_label(source)} {engine}"
    label = re.sub(r"\W+", "_", words).strip("_").lower()
    if name and not label:
        raise name.error("a name needs a letter or a digit")
    return label


def _gates(keys: dict[str, Node], own: dict[str, Node], has_a_card: bool) -> tuple[str, ...]:
    usual = ["outputs", "lm-eval"] if "tasks" in keys or has_a_card else ["outputs"]
    gates = _listed(keys["gates"], _GATES) if "gates" in keys else usual
    for key, gate in (("prompts", "outputs"), ("tasks", "lm-eval")):
        if key in own and gate not in gates:
            raise own[key].error(f"the {key} would not be judged, since gates lacks {gate}")
    return tuple(gates)


def _listed(node: Node, allowed: Sequence[str] = ()) -> list[str]:
    """Returns the values of a list, or those between a text's commas."""
    found: list[str] = []
    for item in node.items():
        for value in map(str.strip, item.text().split(",")):
            if allowed and value not in allowed:
                hint = spelling_hint(value, allowed) if len(value) > 2 else ""
                raise item.error(f"{node.name}: {value!r} is not one of {', '.join(allowed)}{hint}")
            if not re.fullmatch(r"\S+", value):
                raise item.error(f"{node.name}: {value!r} is not a name; put a comma between two names")
            if value in found:
                raise item.error(f"{node.name}: {value} is given twice")
            found.append(value)
    return found


def _located(node: Node, name: str = "", is_file: bool = False) -> str:
    """Returns a path from the file's own folder. A name that is nothing there may be a hub's, or a program's."""
    name = os.path.expanduser(name or node.text())
    beside = os.path.abspath(node.path.parent / name)
    looks_local = is_file or name.startswith((".", "/")) or name.count("/") > 1 or os.path.lexists(name)
    return beside if looks_local or os.path.lexists(beside) else name


def _flags(flags: Node | None) -> tuple[argparse.Namespace, tuple[str, ...]]:
    """Returns the flags' values, and the words of those that belong to `generate`."""
    parser, seen, run_flags = FlagParser(_FLAGS), set(), []
    args = parser.read([])
    for node, words in _each_flag(flags) if flags else ():
        if (flag := flag_in(words[0])) in _KEY_OF_FLAG:
            raise node.error(f"{flag} is not written among the flags; use the key {_KEY_OF_FLAG[flag]}")
        if flag in seen:
            raise node.error(f"{flag} is given twice")
        seen.add(flag)
        with node.blamed():
            parser.read(words, args)
        if flag in _PATH_FLAGS:
            words = [flag, _located(node, getattr(args, flag[2:]), is_file=flag in ("--quant_config", "--eval_card"))]
            parser.read(words, args)
        if flag in RUN_FLAGS:
            run_flags += words
    return args, tuple(run_flags)


def _each_flag(flags: Node) -> Iterator[tuple[Node, list[str]]]:
    """Yields each flag with its values. They are written as one text, a list or a mapping."""
    if flags.is_mapping:
        for name, node in flags.mapping().items():
            flag = f"--{name.lstrip('-')}"
            if node.truth is None or _FLAGS.get(flag_in(flag), {}).get("action") != "store_true":
                yield node, [flag, *(each.text() for each in node.items())]
            elif node.truth:
                yield node, [flag]
        return
    found: list[tuple[Node, list[str]]] = []
    for item in flags.items():
        try:
            text = item.text().replace("\\\n", " ")  # A pasted command continues its lines in this way.
            words = shlex.split(text) if text.startswith("--") or not flags.is_list else [text]
        except ValueError as error:
            raise item.error(f"flags: {error}") from error
        for word in words:
            if word.startswith("--") or not found:
                found.append((item.at(word), []))
            found[-1][1].append(word)
    yield from found


def _platform(args: argparse.Namespace, usual: Platform) -> Platform:
    engine = read_engine(args)
    named = args.device not in (None, "auto")
    device = engine_device(engine, args.device if named else "auto" if engine.server else usual.device)
    if (args.emulated_card or args.emulated_release) and device != EMULATED:
        raise OptionError(f"the emulator's flags need --device {EMULATED}")
    mode = args.hpu_mode or (usual.hpu_mode if device in GAUDI_DEVICES else "")
    card, release = args.emulated_card or usual.emulated_card, args.emulated_release or usual.emulated_release
    return Platform(device, mode, card, release, engine, usual.seed, args.eval_drop or usual.eval_drop, usual.timing)
