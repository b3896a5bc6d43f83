"""Beam search, contrastive search and the penalties, against transformers."""

import itertools
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from gaudi_models.base.request import BeamSearch, ContrastiveSearch, Penalties, Processors, Request, Sampling
from gaudi_models.inputs.transformers_compat import is_version_4
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.search import generated_tokens, searched_tokens
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import CACHE_MODES, PROMPTS, load_engine

CONTRASTIVE = Request(PROMPTS, 14, search=ContrastiveSearch(4, 0.6))
# By family: what transformers 4.55.4's own generate answers to CONTRASTIVE.
RECORDED = json.loads(Path(__file__).with_name("contrastive_tokens.json").read_text())


def ours(family, request, mode="reuse_internal"):
    return load_engine(TINY[family].checkpoint().folder, **CACHE_MODES[mode]).generator.generate(request).token_ids


def theirs(family, request, search=searched_tokens):
    model = load_reference(TINY[family].checkpoint())
    return [row for prompt in request.prompts for row in search(model, request, prompt)]


@pytest.mark.parametrize("mode", CACHE_MODES)
def test_beams_in_every_cache_mode(mode):
    request = Request(PROMPTS, 20, search=BeamSearch(3, 2))
    assert ours("mistral", request, mode) == theirs("mistral", request)


@pytest.mark.parametrize("seed", range(12))
def test_beams_end_as_transformers_do(seed):
    """With many stop tokens, so that beams end at every length."""
    chooser, width = random.Random(seed), 2 + seed % 4
    stopping = (False, True, "never")[seed % 3]
    search = BeamSearch(width, chooser.randint(1, width), chooser.choice([-1.0, 0.0, 0.7, 1.0, 2.0]), stopping)
    stops = tuple(chooser.sample(range(3, 259), chooser.choice([3, 20, 60])))
    penalties = Penalties(1.4, min_new_tokens=3) if seed % 2 else None
    request = Request(PROMPTS, 12, pad_token_id=stops[0], stop_token_ids=stops, search=search, penalties=penalties)
    assert ours("llama", request) == theirs("llama", request)


@pytest.mark.parametrize(("family", "mode"), list(zip(RECORDED, itertools.cycle(CACHE_MODES))))
def test_contrastive_search_gives_the_tokens_of_transformers_4_55(family, mode):
    found = ours(family, CONTRASTIVE, mode)
    assert found == theirs(family, CONTRASTIVE) != ours(family, replace(CONTRASTIVE, search=None))
    assert found == (theirs(family, CONTRASTIVE, generated_tokens) if is_version_4() else RECORDED[family])


def test_penalties_change_greedy_tokens_as_in_transformers():
    free = ours("gemma", Request(PROMPTS, 16))
    words = ((free[0][0],), tuple(free[1][:3]), (PROMPTS[2][-1], free[2][0]))
    request = Request(PROMPTS, 16, stop_token_ids=(free[1][1],), penalties=Penalties(1.3, words, 5))
    found = ours("gemma", request)
    assert found == theirs("gemma", request)
    assert all(one != other for one, other in zip(found, free, strict=True))


def test_draws_follow_transformers_processors_in_their_order():
    import transformers

    prompt, count = PROMPTS[1], 4000
    logits = load_reference(TINY["gemma"].checkpoint())(torch.tensor([prompt])).logits[:, -1]
    banned = int(logits.argmax())
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(2.0),
        transformers.NoBadWordsLogitsProcessor([[banned]], None),
        transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(12),
        transformers.TopPLogitsWarper(0.8),
    ]
    [shares] = transformers.LogitsProcessorList(processors)(torch.tensor([prompt]), logits).softmax(-1)
    request = Request([prompt] * count, 1, sampling=Sampling(1.5, 12, 0.8), penalties=Penalties(2.0, ((banned,),)))
    found = torch.tensor(ours("gemma", request, "no_cache")).flatten().bincount(minlength=len(shares)) / count
    assert torch.equal(found > 0, shares > 0)
    assert (found - shares).abs().max() < 0.03


@pytest.mark.parametrize("search", [None, BeamSearch(3, 2), ContrastiveSearch(4, 0.6)], ids=str)
def test_each_row_gets_transformers_processors_as_if_it_were_alone(search):
    settings = Processors((((70,), 3.0),), no_repeat_ngram_size=2, min_length=20, forced_eos_token_id=(11,))
    plain = Request(PROMPTS, 16, stop_token_ids=tuple(range(10, 60)), search=search)
    request = replace(plain, penalties=Penalties(1.2, suppressed=(12, 13), processors=settings))
    assert ours("llama", request) == theirs("llama", request) != ours("llama", plain)
