"""Timing a server under load, by the definitions of `vllm bench serve`."""

import random
import time
from dataclasses import replace
from statistics import fmean

from gaudi_models.base.request import Request
from gaudi_models.base.traffic import Wave
from gaudi_models.engines.measures import Timing
from gaudi_models.engines.protocol import CannotError, Engine, Feature

ONE_TOKEN = "every row ends at its first token, so decoding cannot be timed"


def time_wave(engine: Engine, wave: Wave) -> Timing:
    """Returns the mean time to the first token, the mean time of each later one, and the whole run's for a token."""
    profile = engine.profile()
    # No server may answer from its prefix cache, and not every one takes a salt.
    calls = [replace(call, prompt=random.sample(call.prompt, len(call.prompt))) for call in wave.calls]
    if not profile.has(Feature.STREAMS):
        pace = engine.time(Request([call.prompt for call in calls[: wave.at_once]], calls[0].max_new_tokens))
        if pace.steps < 2:
            raise CannotError(ONE_TOKEN)
        whole = (pace.first_token + pace.later_tokens) / (pace.steps * wave.at_once)
        return Timing(pace.first_token, pace.later_tokens / (pace.steps - 1), 0.0, whole)
    timed = replace(wave, calls=calls).with_each(streams=True, listed=0, ignores_eos=profile.has(Feature.IGNORE_EOS))
    [replies] = engine.send([timed]).replies
    counts = [reply.new_tokens or len(reply.times) for reply in replies]
    later = [(each.times[-1] - each.times[0]) / (n - 1) for each, n in zip(replies, counts, strict=True) if n > 1]
    if not later:
        raise CannotError(ONE_TOKEN)
    seconds = max(reply.sent + reply.times[-1] for reply in replies) - min(reply.sent for reply in replies)
    tick = time.get_clock_info("perf_counter").resolution
    return Timing(fmean(reply.times[0] for reply in replies), max(fmean(later), tick), 0.0, seconds / sum(counts))
