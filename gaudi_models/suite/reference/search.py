"""The reference's answers under a search or penalties, one prompt at a time and so with no padding."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from gaudi_models.base.request import BeamSearch, ContrastiveSearch, Penalties, Processors, Request, ending_of


@torch.no_grad()
def searched_tokens(model: Any, request: Request, prompt: list[int]) -> list[list[int]]:
    """Best first."""
    if isinstance(request.search, ContrastiveSearch):
        return [_contrastive_tokens(model, request, prompt, request.search)]
    return generated_tokens(model, request, prompt)


def generated_tokens(model: Any, request: Request, prompt: list[int]) -> list[list[int]]:
    """By transformers' `generate`. Only version 4 has contrastive search."""
    search, stops = request.search, request.stop_token_ids
    settings: dict[str, Any] = {"max_new_tokens": request.max_new_tokens, "eos_token_id": list(stops) or None}
    if isinstance(search, BeamSearch):
        settings |= {"num_beams": search.width, "num_return_sequences": search.returned}
        settings |= {"length_penalty": search.length_penalty, "early_stopping": search.early_stopping}
    elif search:
        settings |= {"top_k": search.width, "penalty_alpha": search.alpha}
    text = torch.tensor([prompt])
    output = model.generate(
        input_ids=text, attention_mask=torch.ones_like(text), pad_token_id=0, **settings, **_penalty_settings(request)
    )
    return [ending_of(row, stops)[0] for row in output[:, len(prompt) :].tolist()]


def _penalty_settings(request: Request) -> dict[str, Any]:
    """In the words of a generation config, so that transformers picks its processors and their order."""
    penalties, idle = request.penalties or Penalties(), asdict(Processors())
    given = asdict(penalties.processors or Processors())
    settings = {name: value for name, value in given.items() if value != idle[name]}
    if "sequence_bias" in settings:
        settings["sequence_bias"] = dict(settings["sequence_bias"])
    if not request.stop_token_ids:
        settings.pop("exponential_decay_length_penalty", None)
    return settings | {
        "repetition_penalty": float(penalties.repetition),
        "bad_words_ids": [list(w) for w in penalties.bad_words if len(w) > 1 or w[0] not in request.stop_token_ids]
        or None,
        "min_new_tokens": penalties.min_new_tokens or None,
        "suppress_tokens": list(penalties.suppressed) or None,
    }


def _processors(model: Any, request: Request, prompt: list[int]) -> Any:
    """Those that transformers' `generate` would run."""
    import transformers

    stops, length = list(request.stop_token_ids) or None, len(prompt) + request.max_new_tokens
    config = transformers.GenerationConfig(
        eos_token_id=stops, pad_token_id=0, max_length=length, **_penalty_settings(request)
    )
    model._prepare_special_tokens(config, True, "cpu")
    return model._get_logits_processor(config, len(prompt), torch.tensor([prompt]), logits_processor=[], device="cpu")


def _contrastive_tokens(model: Any, request: Request, prompt: list[int], search: ContrastiveSearch) -> list[int]:
    """Straight from the definition, with no cache. A test holds it to transformers 4.55."""
    text, processors = torch.tensor([prompt]), _processors(model, request, prompt)
    logits = model(input_ids=text, use_cache=False).logits[:, -1]
    for _ in range(request.max_new_tokens):
        probabilities, candidates = processors(text, logits).softmax(-1)[0].topk(search.width)
        texts = torch.cat([text.expand(search.width, -1), candidates[:, None]], 1)
        output = model(input_ids=texts, use_cache=False, output_hidden_states=True, logits_to_keep=1)
        hidden = output.hidden_states[-1]
        likeness = torch.cosine_similarity(hidden[:, :-1], hidden[:, -1:], dim=-1).amax(1)
        best = ((1 - search.alpha) * probabilities - search.alpha * likeness).argmax()
        text, logits = texts[best, None], output.logits[best]
        if int(text[0, -1]) in request.stop_token_ids:
            break
    return text[0, len(prompt) :].tolist()


@contextlib.contextmanager
def shaken(model: Any, error: float) -> Iterator[None]:
    """With noise of about this size in each log-probability. Some enters before the routers, which have ties too."""
    generator = torch.Generator().manual_seed(0)

    def noise(x: Tensor) -> Tensor:
        return error * torch.randn(x.shape, generator=generator)

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.get_output_embeddings().register_forward_hook(lambda _, __, x: x + noise(x)))
        for name, module in model.named_modules():
            if name.endswith(".o_proj"):
                hooks.enter_context(module.register_forward_hook(lambda _, __, x: x * (1 + noise(x) / 4)))
        yield
