"""Whether each of a call's fields had its effect: its prompt, stop strings, pattern, penalties and seed."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from gaudi_models.base import rates
from gaudi_models.base.traffic import Call, Penalty
from gaudi_models.engines.protocol import GeneratedRow, Reply
from gaudi_models.suite.evidence import CHOICE, ENDING, PROMPT, TEXT
from gaudi_models.suite.gates.outputs.rows import Finding
from gaudi_models.suite.gates.outputs.texts import readings_of
from gaudi_models.suite.reference.forward import whole

_SHOWN = 12  # tokens on each side of a difference
_SAMPLERS_ROUNDING = 0.25  # A penalty may be taken from a logit in bf16.
_NORMALISERS_ERROR = 1.0
# Rounding differs with the batch, and may tip a seeded draw. It tips far fewer than this share of them.
_TIPPED = 0.25


def wrong_prompt(tokenizer: Any, call: Call, reply: Reply) -> Finding | None:
    """For a call that was sent as text, if the server says what it made of it."""
    found, wanted = reply.prompt_token_ids, call.prompt
    if found in (None, wanted):
        return None
    assert found
    place = next((index for index, pair in enumerate(zip(found, wanted, strict=False)) if len(set(pair)) > 1), None)
    start = max(0, (min(len(found), len(wanted)) if place is None else place) - _SHOWN // 2)
    texts = [repr(tokenizer.decode(each[start : start + 2 * _SHOWN])) for each in (found, wanted)]
    if found == [tokenizer.bos_token_id, *wanted]:
        cause = "the server adds a BOS that the checkpoint's tokenizer does not"
    else:
        cause = f"the server's {'chat template' if call.messages else 'tokenizer'} is not the checkpoint's"
    return Finding(0, f"{cause}: from token {start + 1} it reads {texts[0]}, and should read {texts[1]}", PROMPT)


def wrong_prompt_length(call: Call, row: GeneratedRow) -> Finding | None:
    if row.prompt_length in (None, len(call.prompt)):
        return None
    reason = f"was given a prompt of {len(call.prompt)} tokens, and says that it read {row.prompt_length}"
    return Finding(
        0, reason + ("; the server's chat template is not the checkpoint's" if call.messages else ""), PROMPT
    )


def cut_at_a_stop_string(tokenizer: Any, call: Call, row: GeneratedRow) -> tuple[GeneratedRow, Finding | None]:
    """Returns the row as if it had no stop strings, and what is wrong with how it met them."""

    def holds_one(text: str) -> bool:
        return any(each in text for each in call.stop_strings)

    def before_the_first(text: str) -> str:
        return min((text.partition(each)[0] for each in call.stop_strings), key=len)

    def reading(count: int) -> str:
        return readings_of(tokenizer, call.prompt, replace(row, token_ids=row.token_ids[:count]))[1]

    steps = len(row.token_ids)
    end = next((count for count in range(1, steps + 1) if holds_one(reading(count))), None)
    rest = replace(row, finish_reason="unknown", unread=0, text=None)
    if row.unread:  # llama.cpp drops the figures of the tokens that spell the stop string.
        return rest, Finding(0, "its text holds a stop string", TEXT) if holds_one(row.text or "") else None
    if end is None:
        return row, None
    if end < steps or row.finish_reason != "stop":
        return rest, Finding(end - 1, f"went on after one of its stop strings {list(call.stop_strings)}", ENDING)
    wanted = before_the_first(reading(steps))
    if row.text is not None and _legible(row.text) != _legible(wanted):
        return rest, Finding(0, f"its text is {row.text!r}, and its tokens say {wanted!r} before the stop string", TEXT)
    return rest, None


def _legible(text: str) -> str:
    return re.sub("[^!-~]", "", text) if "\N{REPLACEMENT CHARACTER}" in text else re.sub("[^ -~]", "", text).strip()


def off_the_pattern(call: Call, row: GeneratedRow) -> str | None:
    if not call.pattern or re.fullmatch(call.pattern, (row.text or "").strip()):
        return None
    return f"was held to the pattern {call.pattern}, and wrote {row.text!r:.200}"


def normalisers(model: Any, call: Call, row: GeneratedRow) -> list[float]:
    """Returns what turns each step's log-probabilities back into logits, which a repetition penalty divides."""
    text = torch.tensor([call.prompt + row.token_ids[:-1]])
    return whole(model, text, len(row.token_ids))[0].float().logsumexp(-1).tolist()


def wrong_penalty(call: Call, row: GeneratedRow, shifts: Sequence[float], is_vllm: bool) -> Finding | None:
    """A greedy choice is held to the server's own figures. llama.cpp counts the prompt for every penalty."""
    found = [_first_wrong_choice(call, row, shifts, counts) for counts in ([False] if is_vllm else [False, True])]
    return found[0] if all(found) else None


def _first_wrong_choice(call: Call, row: GeneratedRow, shifts: Sequence[float], counts_prompt: bool) -> Finding | None:
    penalty = call.penalty or Penalty()

    def best(step: int, history: list[int], slack: float) -> list[int]:
        counts, seen = Counter(call.prompt * counts_prompt + history), {*call.prompt, *history}

        def score(token: int, logit: float) -> float:
            if token in seen:
                logit = logit / penalty.repetition if logit > 0 else logit * penalty.repetition
            return logit - penalty.frequency * counts[token] - penalty.presence * bool(counts[token])

        shift = shifts[step] + slack if shifts else 0.0
        scores = {token: score(token, logprob + shift) for token, logprob in row.top_logprobs[step].items()}
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        return [token for token in ranked if not scores[token] < scores[ranked[0]] - _SAMPLERS_ROUNDING]

    def allows(step: int, history: list[int]) -> bool:
        slacks = (0.0, -_NORMALISERS_ERROR, _NORMALISERS_ERROR)
        return any(row.token_ids[step] in best(step, history, slack) for slack in slacks)

    for step, token in enumerate(row.token_ids):
        if token in row.top_logprobs[step] and not allows(step, history := row.token_ids[:step]):
            reason = (
                f"chose token {token}, and under {_spelt(penalty)} its own figures give {best(step, history, 0)[0]}"
            )
            is_stale = step and all(
                allows(each, row.token_ids[: max(0, each - 1)]) for each in range(len(row.token_ids))
            )
            return Finding(step, reason + ("; its history lags one token behind" if is_stale else ""), CHOICE)
    return None


def _spelt(penalty: Penalty) -> str:
    changed = {name: value for name, value in vars(penalty).items() if value != getattr(Penalty(), name)}
    return " and ".join(f"{name}_penalty {value:g}" for name, value in changed.items())


def unrepeated_seeds(answers: Sequence[tuple[Call, GeneratedRow]]) -> str | None:
    """Calls that are alike and have one seed should draw alike, up to the first draw that rounding tips."""
    from scipy.stats import binom

    firsts: dict[str, list[int]] = {}
    parted = draws = pairs = 0
    for call, row in answers:
        if call.is_seeded and call.sampling:
            key = repr((call.prompt, call.sampling, call.penalty, call.adapter))
            if (first := firsts.setdefault(key, row.token_ids)) is not row.token_ids:
                same = [one == other for one, other in zip(first, row.token_ids, strict=False)]
                draws += same.index(False) + 1 if False in same else len(same)
                parted, pairs = parted + (False in same), pairs + 1
    if not parted or (chance := binom.sf(parted - 1, draws, _TIPPED)) >= rates.DRAWS:
        return None
    return (
        f"{parted} of {pairs} seeded requests gave other tokens when they were sent again beside other requests: "
        f"p = {chance:.1g}, under the limit of {rates.DRAWS:g}"
    )
