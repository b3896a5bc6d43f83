"""Gate 1 for the tokens themselves: how far from the reference must an engine be, to choose or list what it did?

Each figure is the least distance that would explain the step, in the precision's own measure. So the ordinary
limits apply to it, and a near tie costs next to nothing in any dtype.
"""

from collections.abc import Collection, Mapping

import numpy

from gaudi_models.base.distance import kl_terms


def cost_of_choosing(top: Mapping[int, float], token: int, precision: str) -> float:
    """`top` is the reference's list, best first. A token outside it is taken to be as likely as its last."""
    if token == next(iter(top)):
        return 0.0
    logprobs = numpy.array(list(top.values()))
    chosen = top.get(token, logprobs[-1])
    if precision == "float32":
        return float(logprobs[0] - chosen) / 2
    # The nearest distribution in which the token wins shares one level between it and its strongest rivals.
    rivals = logprobs[logprobs > chosen]
    levels = numpy.logaddexp.accumulate([chosen, *rivals]) - numpy.log(numpy.arange(1, len(rivals) + 2))
    level = levels.max()
    return float(kl_terms(numpy.append(rivals[rivals > level], chosen), level).sum())


def cost_of_omitting(top: Mapping[int, float], listed: Collection[int], floor: float, precision: str) -> float:
    """An engine that does not list a token says that its log-probability is at most `floor`."""
    omitted = numpy.array([logprob for token, logprob in top.items() if token not in listed and logprob > floor])
    if precision == "float32":
        return float((omitted - floor).max(initial=0))
    return float(kl_terms(omitted, floor).sum())
