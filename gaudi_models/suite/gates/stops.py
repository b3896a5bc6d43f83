"""Gate 1 for a row that ran free: did it end where, and why, it should have?"""

from gaudi_models.engines.recording import RecordedRow
from gaudi_models.suite.evidence import ENDING
from gaudi_models.suite.gates.outputs import Finding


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
