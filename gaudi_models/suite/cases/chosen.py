"""The flags that say which models a run judges, for pytest, `check` and `triage` alike.

A command adds its own `--model` and every flag of `SPEC_FLAGS`, and calls `specs_from`:

    for flag, settings in SPEC_FLAGS.items():
        add_flag(parser, flag, **settings)
    case = parse_case(case_id, [*specs_from(args), *NAMED.values()])

A spec carries its prompts. `Platform.scenario` puts them in the workload of a case whose id has the word `prompts`,
and `spelt_out` makes exact requests of them. `spec_words` spells a spec in these flags again, also one from a models
file, so a command that takes a case id needs no `--models`.
"""

import argparse
import re
import shlex
from dataclasses import replace
from typing import Any

from gaudi_models.errors import OptionError
from gaudi_models.inputs.eval_card import read_card
from gaudi_models.inputs.prompt_file import NEW_TOKENS, PromptFile
from gaudi_models.suite.samples.specs import ModelSpec, custom_spec, usual_label

_OF_PROMPTS = ("column_name", "use_chat_template", "max_new_tokens")


def _label(text: str) -> str:
    if not re.fullmatch(r"\w+", text):  # A hyphen parts the words of a case id.
        raise argparse.ArgumentTypeError(f"{text!r} must be made of letters, digits and underscores")
    return text


def _tasks(text: str) -> tuple[str, ...]:
    if not all(names := tuple(dict.fromkeys(name.strip() for name in text.split(",")))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of tasks such as piqa,arc_easy")
    return names


def _new_tokens(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of tokens")
    return int(text)


def _shots(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,3}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of examples")
    return int(text)


SPEC_FLAGS: dict[str, dict[str, Any]] = {
    "--trust_remote_code": {"action": "store_true", "help": "let the checkpoint's own Python code run"},
    "--label": {"type": _label, "metavar": "NAME", "help": "the model's name in case ids (default: its folder's)"},
    "--tasks": {"type": _tasks, "metavar": "TASK[,TASK]", "help": "the tasks of the lm-eval gate"},
    "--num_fewshot": {"type": _shots, "metavar": "N", "help": "examples before each question (default: the task's)"},
    "--eval_card": {"metavar": "FILE", "help": "hold lm-eval's scores to this model card of vLLM or vllm-gaudi"},
    "--run_flags": {
        "type": lambda text: tuple(shlex.split(text)),
        "metavar": "FLAGS",
        "help": "judge it with these flags of generate alone, as in --run_flags='--bf16 --use_kv_cache'",
    },
    "--prompts": {
        "metavar": "FILE",
        "help": "judge these too: a prompt a line, or .jsonl, .json, .csv, .tsv, .parquet",
    },
    "--column_name": {"metavar": "NAME", "help": "the column of --prompts (default: the only one that can hold them)"},
    "--use_chat_template": {"action": "store_true", "help": "wrap each plain prompt of --prompts as a user's turn"},
    "--max_new_tokens": {"type": _new_tokens, "metavar": "N", "help": f"for each of --prompts (default: {NEW_TOKENS})"},
}


def specs_from(args: argparse.Namespace) -> list[ModelSpec]:
    """Returns a spec for each `--model`, which is one name or a list. A flag that the parser lacks counts as unset."""
    names = [args.model] if isinstance(args.model, str) else list(dict.fromkeys(args.model or ()))
    if not names:
        if given := _given(args):
            raise OptionError(f"{_spelt(next(iter(given)))} needs --model")
        return []
    asked = asked_spec(names[0], args)  # Bad prompts are refused before any model is fetched.
    opened = [custom_spec(name, asked.trusts_code) for name in names]
    label = _given(args).get("label")
    specs = [replace(asked, family=each.family, source=each.source, label=label or each.label) for each in opened]
    if len({spec.name for spec in specs}) < len(specs):
        raise OptionError("--model: two checkpoints have one name, and so would their cases; list them in --models")
    return specs


def carded_model(args: argparse.Namespace) -> str | None:
    """Returns the model that a card names, for a command that names none."""
    return read_card(args.eval_card).model if args.eval_card else None


def asked_spec(source: str, args: argparse.Namespace) -> ModelSpec:
    """Returns the spec without its family, which only the checkpoint can tell."""
    given, file = _given(args), None
    if "prompts" in given:
        if not given["prompts"]:
            raise OptionError("--prompts is empty; name a file")
        how = given.get("column_name"), "use_chat_template" in given, given.get("max_new_tokens", NEW_TOKENS)
        file = PromptFile(given["prompts"], *how)
        file.prompts  # noqa: B018
    elif unused := [name for name in _OF_PROMPTS if name in given]:
        raise OptionError(f"{_spelt(unused[0])} needs --prompts")
    card = read_card(given["eval_card"]) if "eval_card" in given else None
    if card and (twice := [name for name in ("tasks", "num_fewshot") if name in given]):
        raise OptionError(f"--eval-card and {_spelt(twice[0])} contradict each other: the card says what is asked")
    label, tasks = (
        given.get("label") or usual_label(source),
        card.tasks if card else given.get("tasks", ModelSpec.tasks),
    )
    asked = tasks, file, given.get("run_flags", ()), given.get("num_fewshot"), card
    return ModelSpec("", "custom", source, label, "trust_remote_code" in given, *asked)


def _given(args: argparse.Namespace) -> dict[str, Any]:
    values = {flag[2:]: getattr(args, flag[2:], None) for flag in SPEC_FLAGS}
    return {name: value for name, value in values.items() if value not in (None, ()) and value is not False}


def spec_words(spec: ModelSpec) -> list[str]:
    """Returns the flags that choose this spec again. The suite's own checkpoints need none."""
    if spec.tier != "custom":
        return []
    values: dict[str, Any] = {
        "model": spec.source,
        "trust_remote_code": spec.trusts_code,
        "label": spec.label != usual_label(spec.source) and spec.label,
        "tasks": spec.tasks != ModelSpec.tasks and not spec.card and ",".join(spec.tasks),
        "num_fewshot": spec.shots is not None and str(spec.shots),
        "eval_card": spec.card and spec.card.path,
    }
    if file := spec.prompts:
        values |= {"prompts": file.path, "column_name": file.column, "use_chat_template": file.as_chats}
        values["max_new_tokens"] = file.max_new_tokens != NEW_TOKENS and file.max_new_tokens
    words = []
    for name, value in values.items():
        if value:
            words += [_spelt(name)] if value is True else [_spelt(name), str(value)]
    # Without the equals sign, a parser would take these for flags of its own.
    return [*words, f"--run-flags={shlex.join(spec.run_flags)}"] if spec.run_flags else words


def _spelt(name: str) -> str:
    return f"--{name.replace('_', '-')}"
