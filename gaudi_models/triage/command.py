"""The command that replays a scenario."""

import json
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gaudi_models.base.files import write_atomically
from gaudi_models.base.flags import flags_of
from gaudi_models.base.records import first_problem, from_plain, read_record, to_plain, write_record
from gaudi_models.base.request import Request
from gaudi_models.errors import OptionError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.measurements import read_measurements, write_measurements
from gaudi_models.inputs.text import encode, load_tokenizer, pad_token_id
from gaudi_models.runtime.generation.strategy import changes_greedy_text
from gaudi_models.suite.cases.scenario import Scenario

_FORMAT, _VERSION = "gaudi-models/requests", 2
_MIGRATIONS = {1: dict}  # version 1 only lacks some penalties
_LONGEST_ARGUMENT = 2000  # characters; more goes to a file


@dataclass(frozen=True)
class _Requests:
    requests: list[Request]


def replay_command(scenario: Scenario, checkpoint: Checkpoint, own_words: list[str], spill: Path) -> str:
    """`own_words` are triage's own flags. Requests too long for a command line are written to `spill`."""
    words, flags = list(own_words), generate_flags(scenario)
    if scenario.workload.eval_rows:
        words += ["--gate", "lm-eval", "--rows", str(scenario.workload.eval_rows)]
    elif prompt := _as_prompt_flags(scenario.requests, checkpoint):
        flags += prompt
    elif len(inline := _as_json(scenario.requests)) <= _LONGEST_ARGUMENT:
        words += ["--requests", inline]
    else:
        write_record(spill, _Requests(list(scenario.requests)), _FORMAT, _VERSION)
        words += ["--requests", str(spill)]
    return shlex.join(["gaudi-models", "triage", "--replay", *words, "--", *flags])


def with_fp8_files(scenario: Scenario, checkpoint: Checkpoint, prefix: Path) -> Scenario:
    """A case's FP8 comes from no file, so its config and its measurements are written for the command to name."""
    if not (config := scenario.options.quantizes) or config.source:
        return scenario
    saved = replace(config, source=f"{prefix}.json", stats_path=str(prefix))
    if config.needs_measurements:
        write_measurements(saved, read_measurements(config, checkpoint))
    settings = {"mode": "QUANTIZE", "scale_method": saved.scale_method, "dump_stats_path": saved.stats_path}
    write_atomically(Path(saved.source), json.dumps(settings, indent=2) + "\n")
    return scenario.with_options(fp8=saved)


def read_requests(text: str) -> list[Request]:
    """A JSON list, or a file that triage wrote."""
    try:
        if text.lstrip().startswith(("[", "{")):
            requests = from_plain(list[Request], json.loads(text))
        else:
            requests = read_record(Path(text), _Requests, _FORMAT, _VERSION, _MIGRATIONS).requests
    except json.JSONDecodeError as error:
        raise OptionError(f"--requests is not valid JSON ({error.msg})") from error
    except ValidationError as error:
        raise OptionError(f"--requests: {first_problem(error)}") from error
    if not requests:
        raise OptionError("--requests holds no request")
    return requests


def generate_flags(scenario: Scenario) -> list[str]:
    spec, size = scenario.spec, scenario.world_size
    model = {"model": spec.source if spec.tier == "custom" else spec.name, "trust_remote_code": spec.trusts_code}
    return _words({**model, "world_size": size > 1 and size, **flags_of(scenario.options)})


def _words(values: dict[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        if value:
            words += [f"--{name}", *([] if value is True else value if isinstance(value, tuple) else [str(value)])]
    return words


def _as_prompt_flags(requests: tuple[Request, ...], checkpoint: Checkpoint) -> list[str] | None:
    """If `generate`'s own flags can say exactly this."""
    tokenizer, request = load_tokenizer(checkpoint), requests[0]
    texts = [tokenizer.decode(prompt, skip_special_tokens=True) for prompt in request.prompts]
    plain = Request(request.prompts, request.max_new_tokens, request.pad_to, pad_token_id(tokenizer, checkpoint))
    padded = any(len(prompt) < request.prompt_width for prompt in request.prompts)
    if (
        changes_greedy_text(checkpoint)  # which the flags would bring along
        or requests != (plain if padded else replace(plain, pad_token_id=request.pad_token_id),)
        or [encode(tokenizer, text) for text in texts] != request.prompts
        or not all(text and text.isprintable() and not text.startswith("-") for text in texts)
        or sum(map(len, texts)) > _LONGEST_ARGUMENT
    ):
        return None
    values = {
        "batch_size": len(texts) > 1 and len(texts),
        "max_input_tokens": padded and request.prompt_width,
        "max_new_tokens": request.max_new_tokens,
        "prompt": tuple(texts),
    }
    return _words(values)


def _as_json(requests: tuple[Request, ...]) -> str:
    given = [{name: value for name, value in to_plain(request).items() if value} for request in requests]
    return json.dumps(given, separators=(",", ":"))
