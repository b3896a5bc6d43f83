"""Requests with a search or a penalty. Their values come from the greedy texts, so that each one changes the text."""

from dataclasses import replace
from typing import Any

from gaudi_models.base.request import Penalties, Processors, Request
from gaudi_models.suite.cases.workloads import SearchPlan
from gaudi_models.suite.store.formats import ReferenceRequest, ReferenceRow

_REPETITION_PENALTY, _MIN_NEW_TOKENS = 1.3, 9


def searching(stored: ReferenceRequest, plan: SearchPlan) -> Request:
    """The bad words open the rows' greedy texts, so that they would be written."""
    words = tuple(tuple(row.token_ids[:length]) for length, row in enumerate(stored.rows, 1))
    penalties = Penalties(_REPETITION_PENALTY, words, _MIN_NEW_TOKENS) if plan.penalized else Penalties()
    values = {name: value for name, value in _values(stored.rows).items() if name in plan.settings}
    suppressed = values.pop("suppress_tokens", ())
    penalties = replace(penalties, suppressed=suppressed, processors=Processors(**values) if values else None)
    request = replace(stored.request(), max_new_tokens=plan.max_new_tokens, search=plan.search, sampling=plan.sampling)
    if "forced_bos_token_id" in values:  # It acts only after a prompt of one token.
        request = replace(request, prompts=[prompt[:length] for length, prompt in enumerate(request.prompts, 1)])
    if "min_length" in values:  # It counts the prompt, so it suits one row alone.
        request = replace(request, prompts=request.prompts[:1])
    return replace(request, penalties=None if penalties == Penalties() else penalties)


def _values(rows: list[ReferenceRow]) -> dict[str, Any]:
    first, runner_up = rows[0], list(rows[-1].top_logprobs[0])[1]
    return {
        "sequence_bias": ((tuple(first.token_ids[:2]), -30.0), ((runner_up,), 2.0)),
        "encoder_repetition_penalty": 3.0,
        "no_repeat_ngram_size": 1,
        "encoder_no_repeat_ngram_size": 1,
        "min_length": len(first.prompt_token_ids) + len(first.token_ids),
        "forced_bos_token_id": runner_up,
        "forced_eos_token_id": (runner_up,),
        "remove_invalid_values": True,
        "exponential_decay_length_penalty": (1, 3.0),
        "begin_suppress_tokens": tuple(row.token_ids[0] for row in rows),
        "suppress_tokens": (first.token_ids[-1], rows[-1].token_ids[0]),
        "renormalize_logits": True,
    }
