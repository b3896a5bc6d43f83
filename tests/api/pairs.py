"""Our model beside transformers', and inputs for both."""

import functools

import torch

import gaudi_models
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.samples.specs import TINY

TOKENS = torch.randint(3, 259, (3, 27), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(27) >= torch.tensor([[0], [9], [22]])).long()
# Qwen2's large scores cost this much in fp32.
assert_close = functools.partial(torch.testing.assert_close, atol=5e-3, rtol=0)


def ours(family="llama", **keywords):
    return gaudi_models.from_pretrained(TINY[family].checkpoint().folder, **{"device": "cpu"} | keywords)


def theirs(family="llama"):
    return load_reference(TINY[family].checkpoint(), attention="eager")


def cache_of(output):
    """Its name in this transformers, and the cache."""
    return next((name, output[name]) for name in ("past_key_values", "cache") if name in output)
