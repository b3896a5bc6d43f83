"""Whether a run rounds where the reference does, and with its scales.

Numbers alone cannot tell: a bypassed rounding only makes a run more exact, and FP8 is a floating format, so a scale
that is too large on both sides changes next to nothing until the day that it does. Nor does a short prompt
show whether attention survives a long one.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from gaudi_models.base.fp8_config import Fp8Config
from gaudi_models.engines.protocol import Fp8Use
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.reference.fp8 import measure_activations
from gaudi_models.suite.reference.rows import ReferenceModel
from gaudi_models.suite.store.formats import ReferenceRow

_TOLERANCE = 1e-4
_MEASUREMENT_TOLERANCE = 0.01  # far less than the step between two scales
_ATTENTION_TOLERANCE = 0.07  # one rounding to FP8 moves a value by up to 1/16


def judge_fp8(expected: Mapping[str, float], ranks: Sequence[Fp8Use], config: Fp8Config) -> list[str]:
    problems = []
    for name, wanted in expected.items():
        if not all(name in rank.scales for rank in ranks):
            problems.append(f"{name} bypasses FP8")
        elif not math.isclose(found := max(rank.scales[name] for rank in ranks), wanted, rel_tol=_TOLERANCE):
            problems.append(f"the FP8 scale of {name} is {found:.4g}, and the reference's is {wanted:.4g}")
        elif name.endswith(".weight") and any((name in rank.by_channel) != config.method.per_channel for rank in ranks):
            problems.append(f"{name} has {'one scale' if config.method.per_channel else 'a scale for each channel'}")
        elif not config.method.per_channel and len({rank.scales[name] for rank in ranks}) > 1:
            problems.append(f"the ranks differ on the FP8 scale of {name}")
        module = name.removesuffix(".keys")
        kept = module != name and config.admits("KVCache", f"{module}.k_cache", f"{module}.v_cache")
        if kept and not all(module in rank.caches for rank in ranks):
            problems.append(f"the cache of {module} bypasses FP8")
    problems += dict.fromkeys(
        f"{place} keeps {share:.0%} of the attention that is spread evenly"
        for rank in ranks
        for place, share in rank.attention_kept.items()
        if not math.isclose(share, 1, abs_tol=_ATTENTION_TOLERANCE)
    )
    return problems + [f"{name} is in FP8, and should not be" for name in ranks[0].scales if name not in expected]


def judge_measurements(checkpoint: Checkpoint, rows: Sequence[ReferenceRow], found: Mapping[str, float]) -> list[str]:
    """`found` has the engine's largest value at each point, over these rows."""
    texts = [row.prompt_token_ids + row.token_ids[:-1] for row in rows]
    measure = partial(measure_activations, prompts=[len(row.prompt_token_ids) for row in rows])
    [wanted] = ReferenceModel(checkpoint, "Reference").run("measuring", measure, [texts])
    return [
        f"{point} is measured as {found.get(point, 0):.4g}, and by the reference as {wanted.get(point, 0):.4g}"
        for point in sorted({*wanted, *found})
        if not math.isclose(found.get(point, 0), wanted.get(point, 0), rel_tol=_MEASUREMENT_TOLERANCE)
    ]
