"""Judges how a row that ran free ended, and whether its text says what its tokens say."""

from collections.abc import Collection
from typing import Any

from gaudi_models.engines.protocol import GeneratedRow
from gaudi_models.engines.recording import RecordedRow
from gaudi_models.suite.evidence import ENDING, TEXT
from gaudi_models.suite.gates.outputs.rows import Finding

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_QUOTED = 200  # characters


def wrong_text(tokenizer: Any, prompt: list[int], row: GeneratedRow) -> Finding | None:
    if row.text is None:
        return None
    readings = readings_of(tokenizer, prompt, row)
    is_said = any(_says(row.text, reading, is_whole=not row.unread) for reading in readings)
    if is_said and (row.unread or not _adds_signs(tokenizer, row.text, readings, prompt[-3:] + row.token_ids)):
        return None
    return Finding(0, f"its text is {row.text[:_QUOTED]!r}, and its tokens say {readings[0][:_QUOTED]!r}", TEXT)


def readings_of(tokenizer: Any, prompt: list[int], row: GeneratedRow) -> list[str]:
    """Servers differ in whether they print special tokens and the stop token, and decode with the prompt or without."""
    readings = []
    for skips in (True, False):
        for tokens in (row.token_ids, row.token_ids[:-1]) if row.finish_reason == "stop" else (row.token_ids,):
            alone, before, after = (
                tokenizer.decode(each, skip_special_tokens=skips, clean_up_tokenization_spaces=False)
                for each in (tokens, prompt, prompt + tokens)
            )
            readings += [alone, after[len(before.rstrip(_BROKEN)) :]]
            # No text ends inside a character, though token ids may. vLLM then prints the prompt too.
            readings += [after] if before.endswith(_BROKEN) else []
    return readings


def _says(text: str, reading: str, is_whole: bool) -> bool:
    # A row may end inside a character, and decoders differ in the space that they keep at either end.
    text, reading = (each.rstrip(_BROKEN).strip() for each in (text, reading))
    if _BROKEN in reading:  # They also differ in how much they drop around bytes that are no UTF-8.
        text, reading = ("".join(filter(lambda sign: "!" <= sign <= "~", each)) for each in (text, reading))
    return text == reading if is_whole else text.startswith(reading)


def _adds_signs(tokenizer: Any, text: str, readings: list[str], tokens: list[int]) -> bool:
    """A decoder may drop what lies around bad bytes, but may add nothing. A character has up to four of them."""
    strange = set(text.strip()) - {_BROKEN, *"".join(readings)}
    pieces = (tokens[start : start + count] for start in range(len(tokens)) for count in range(1, 5))
    return bool(strange and strange - set("".join(map(tokenizer.decode, pieces))))


def unread_steps(row: GeneratedRow, budget: int, stops: Collection[int]) -> int:
    """An engine that does not say how much it left out may have gone on to its budget."""
    is_cut = row.finish_reason == "unknown" and not set(row.token_ids[-1:]) & set(stops)
    return row.unread or (budget - len(row.token_ids) if is_cut else 0)


def wrong_stop(row: RecordedRow) -> Finding | None:
    tokens, stops, budget = row.token_ids, row.stop_token_ids or (), row.max_new_tokens
    last = len(tokens) - 1
    for step, token in enumerate(tokens[:-1]):
        if token in stops:
            return Finding(step + 1, f"went on after the stop token {token}", ENDING)
    if len(tokens) > budget:
        return Finding(budget, f"has {len(tokens)} tokens, and max_new_tokens is {budget}", ENDING)
    if row.finish_reason == "stop" and tokens[-1] not in stops:
        return Finding(last, f"claims to have stopped, and its last token {tokens[-1]} is no EOS {list(stops)}", ENDING)
    if row.finish_reason == "length" and len(tokens) < budget:
        return Finding(last, f"claims to have run out of length after {len(tokens)} of {budget} tokens", ENDING)
    return None
