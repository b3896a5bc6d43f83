"""A recorded run: JSON lines, one generated row on each."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, cast, get_args

from pydantic import Field, StrictFloat, StrictInt, ValidationError

from gaudi_models.base import limits
from gaudi_models.base.files import numbered_json_lines, write_atomically
from gaudi_models.base.options import RunOptions, precision_name, rounding_flaw
from gaudi_models.base.records import first_problem, from_plain, to_plain
from gaudi_models.base.request import Request, Sampling
from gaudi_models.engines.protocol import GeneratedRow
from gaudi_models.errors import GaudiModelsError, first_broken

VERSION = 1
_Ending = Literal["stop", "length", "unknown"]
_Tokens = Annotated[list[StrictInt], Field(min_length=1)]


@dataclass(frozen=True)
class RecordedRow:
    prompt_token_ids: _Tokens
    token_ids: _Tokens
    top_logprobs: list[Annotated[dict[int, StrictFloat], Field(min_length=1)]]
    finish_reason: _Ending
    max_new_tokens: Annotated[StrictInt, Field(gt=0)]
    dtype: Literal["float32", "bfloat16", "float16"]
    stop_token_ids: tuple[StrictInt, ...] | None = None  # None: the checkpoint's EOS
    sampling: Sampling | None = None  # None: greedy
    rounded_scores: bool = False  # whether the run asked for them
    device: str = ""
    searched: bool = False  # whether a search or a penalty chose the tokens, so that they need not be the likeliest
    engine_rounds: tuple[str, ...] = ()  # See `RunOptions.engine_rounds`.

    @property
    def precision(self) -> str:
        return precision_name("bfloat16_scores" if self.rounded_scores else self.dtype, self.engine_rounds)

    def flaw(self, vocab_size: int, may_omit: bool = False) -> str | None:
        """What makes the row impossible to judge, as opposed to wrong. llama.cpp `may_omit` a step's figures."""
        tokens = [*self.prompt_token_ids, *self.token_ids, *(token for step in self.top_logprobs for token in step)]
        outside = next((token for token in tokens if not 0 <= token < vocab_size), None)
        steps, length = len(self.top_logprobs), len(self.prompt_token_ids) + len(self.token_ids)
        return first_broken(
            (
                length <= limits.REPLAYED_TOKENS,
                f"it has {length:,} tokens, and the limit is {limits.REPLAYED_TOKENS:,}",
            ),
            (bool(self.token_ids), "there are no token_ids"),
            (steps == len(self.token_ids), f"{len(self.token_ids)} token_ids, and {steps} steps of top_logprobs"),
            (self.finish_reason in get_args(_Ending), f"it ended with the reason {self.finish_reason!r:.50}"),
            (may_omit or all(self.top_logprobs), "a step of top_logprobs is empty"),
            (outside is None, f"token {outside} is outside this model's vocabulary of {vocab_size}"),
            (self.dtype == "bfloat16" or not self.rounded_scores, "rounded_scores needs the dtype bfloat16"),
            (not (flaw := rounding_flaw(self.engine_rounds)), f"engine_rounds {flaw}"),
        )


def recorded_rows(
    request: Request, rows: Iterable[GeneratedRow], options: RunOptions, device: str
) -> list[RecordedRow]:
    shared: dict[str, Any] = {
        "max_new_tokens": request.max_new_tokens,
        "dtype": options.dtype,
        "stop_token_ids": request.stop_token_ids,
        "sampling": request.sampling,
        "rounded_scores": options.precision.startswith("bfloat16_scores"),
        "engine_rounds": options.engine_rounds,
        "device": device,
        "searched": not request.follows_the_model,
    }
    prompts = request.answered_prompts
    return [
        RecordedRow(prompt, row.token_ids, row.top_logprobs, cast(_Ending, row.finish_reason), **shared)
        for prompt, row in zip(prompts, rows, strict=True)
    ]


def write_recording(path: Path, rows: Iterable[RecordedRow]) -> None:
    lines = (json.dumps({"version": VERSION, **to_plain(row)}, separators=(",", ":")) + "\n" for row in rows)
    write_atomically(path, "".join(lines))


def read_recording(path: Path, vocab_size: int) -> dict[int, RecordedRow]:
    """By line number."""
    rows = {}
    for number, values in numbered_json_lines(path).items():
        try:
            rows[number] = _read_row(values, vocab_size)
        except GaudiModelsError as error:
            raise GaudiModelsError(f"{path}, line {number}: {error}") from error
    if not rows:
        raise GaudiModelsError(f"{path} holds no rows")
    return rows


def _read_row(values: Any, vocab_size: int) -> RecordedRow:
    if not isinstance(values, dict):
        raise GaudiModelsError("expected one JSON object")
    if (version := values.get("version", VERSION)) != VERSION:
        raise GaudiModelsError(
            f"format version {version!r:.20}, and this release reads {VERSION}; upgrade gaudi-models"
        )
    try:
        row: RecordedRow = from_plain(RecordedRow, values)
    except ValidationError as error:
        raise GaudiModelsError(first_problem(error)) from error
    if flaw := row.flaw(vocab_size):
        raise GaudiModelsError(flaw)
    return replace(row, searched=True) if row.sampling and _has_other_filters(values["sampling"]) else row


def _has_other_filters(sampling: dict[str, Any]) -> bool:
    """Such as typical_p. The draws then follow no distribution that is known here, as under a penalty."""
    known = {field.name for field in fields(Sampling)}
    return any(value and value != 1 for name, value in sampling.items() if name not in known)
