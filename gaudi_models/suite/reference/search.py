"""The reference's answers under a search or penalties, one prompt at a time and so with no padding."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gaudi_models.request import BeamSearch, ContrastiveSearch, Penalties, Request, ending_of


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
    text, processors = torch.tensor([prompt]), _processors(request, len(prompt))
    output = model.generate(
        input_ids=text, attention_mask=torch.ones_like(text), pad_token_id=0, logits_processor=processors, **settings
    )
    return [ending_of(row, stops)[0] for row in output[:, len(prompt) :].tolist()]


def _processors(request: Request, prompt_length: int) -> Any:
    import transformers

    penalties, stops = request.penalties or Penalties(), list(request.stop_token_ids)
    chosen = transformers.LogitsProcessorList()
    if penalties.repetition != 1:
        chosen.append(transformers.RepetitionPenaltyLogitsProcessor(float(penalties.repetition)))
    if penalties.bad_words:
        chosen.append(transformers.NoBadWordsLogitsProcessor(list(map(list, penalties.bad_words)), stops or None))
    if penalties.min_new_tokens and stops:
        chosen.append(transformers.MinNewTokensLengthLogitsProcessor(prompt_length, penalties.min_new_tokens, stops))
    return chosen


def _contrastive_tokens(model: Any, request: Request, prompt: list[int], search: ContrastiveSearch) -> list[int]:
    """Straight from the definition, with no cache. A test holds it to transformers 4.55."""
    text, processors = torch.tensor([prompt]), _processors(request, len(prompt))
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
        hooks.enter_context(model.lm_head.register_forward_hook(lambda _, __, x: x + noise(x)))
        for name, module in model.named_modules():
            if name.endswith(".o_proj"):
                hooks.enter_context(module.register_forward_hook(lambda _, __, x: x * (1 + noise(x) / 4)))
        yield
