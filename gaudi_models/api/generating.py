"""`generate` with transformers' keywords, and its padded tensor of sequences."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from gaudi_models.errors import OptionError
from gaudi_models.generation import strategy
from gaudi_models.generation.generator import Generator
from gaudi_models.models.settings import Settings
from gaudi_models.request import Request

_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "streamer")
_OTHERS = (
    *("max_new_tokens", "max_length", "eos_token_id", "pad_token_id", "ignore_eos", "seed", "use_cache"),
    *("return_dict_in_generate", "output_logits"),
)
# transformers' own.
_DEFAULT_NEW_TOKENS, _DEFAULT_TOP_K = 20, 50


@dataclass
class GenerateOutput(transformers.utils.ModelOutput):
    sequences: Tensor | None = None
    sequences_scores: Tensor | None = None  # of beams
    logits: tuple[Tensor, ...] | None = None  # of each step, before any penalty


class _Stream:
    """A device runs a few steps past the last stop token, and a streamer must not see those."""

    def __init__(self, streamer: Any, request: Request, prompts: Tensor) -> None:
        if request.search:
            raise OptionError("a streamer cannot follow a search")
        self.streamer, self._request = streamer, request
        self._ended = torch.zeros(len(request.prompts), dtype=torch.bool)
        streamer.put(prompts)

    def put(self, tokens: Tensor) -> None:
        if not self._ended.all():
            shown = tokens.cpu().long().masked_fill(self._ended, self._request.pad_token_id)
            self.streamer.put(shown)
            self._ended |= torch.isin(shown, torch.tensor(self._request.stop_token_ids))


def generate(generator: Generator, stored: dict[str, Any], keywords: dict[str, Any]) -> Any:
    """`keywords` go before the `stored` generation config."""
    for name, value in keywords.items():
        if name not in (*_INPUTS, *_OTHERS, *strategy.KEYS) and value not in (None, strategy.UNSUPPORTED.get(name)):
            raise OptionError(f"generate does not support {name}; graphs, buckets and kernels go to from_pretrained")
    given = {name: value for name, value in keywords.items() if name not in _INPUTS}
    if given.get("max_length"):
        stored = stored | {"max_new_tokens": None}
    settings = Settings({"top_k": _DEFAULT_TOP_K} | stored | given, "generate's settings")
    stops = () if settings.flag("ignore_eos") else settings.token_ids("eos_token_id")
    pad = next(token for token in (settings.values.get("pad_token_id"), *stops, 0) if token is not None and token >= 0)
    text, prompts, embeddings = _prompts(keywords, None if pad in stops else settings.values.get("pad_token_id"))
    width = (text if embeddings is None else embeddings).shape[1]
    budget = settings.integer("max_length", width + _DEFAULT_NEW_TOKENS, minimum=1) - width
    if budget < 1 and not settings.has("max_new_tokens"):
        raise OptionError(f"max_length = {budget + width} leaves no room after {width} tokens; set max_new_tokens")
    # From torch's own generator, so that torch.manual_seed fixes a sample.
    seed = settings.integer("seed", minimum=0) if settings.has("seed") else int(torch.randint(2**31, ()))
    way = strategy.read_strategy(settings, seed)
    request = way.applied_to(Request(prompts, settings.integer("max_new_tokens", budget), width, pad, stops))
    backend, seen = generator.backend, []
    stream = _Stream(keywords["streamer"], request, text) if keywords.get("streamer") else None

    def watch(logits: Tensor, tokens: Tensor) -> Tensor:
        seen.extend([logits] * settings.flag("output_logits"))
        if stream:
            stream.put(tokens)
        return tokens

    embeddings = None if embeddings is None else embeddings.to(backend.device, backend.dtype)
    generation = generator.generate(request, watch, embeddings=embeddings)
    if stream:
        stream.streamer.end()
    steps = max(map(len, generation.token_ids))
    new = torch.tensor([row + [pad] * (steps - len(row)) for row in generation.token_ids])
    sequences = torch.cat([text.repeat_interleave(way.answers_per_prompt, 0), new], 1).to(backend.device)
    if not settings.flag("return_dict_in_generate"):
        return sequences
    scores = [answer.score for answer in generation.answers if answer.score is not None]
    return GenerateOutput(
        sequences, backend.upload(scores, torch.float32) if scores else None, tuple(seen[:steps]) or None
    )


def _prompts(keywords: dict[str, Any], pad: int | None) -> tuple[Tensor, list[list[int]], Tensor | None]:
    """What the sequences start with, the prompts without padding, and any embeddings with the padding moved left."""
    ids, embeddings, mask = (keywords.get(name) for name in ("input_ids", "inputs_embeds", "attention_mask"))
    given = embeddings if ids is None else ids
    if (ids is None) == (embeddings is None) or not isinstance(given, Tensor) or given.dim() != 2 + (ids is None):
        raise OptionError("generate needs either input_ids [batch, tokens] or inputs_embeds [batch, tokens, hidden]")
    tokens = torch.zeros(given.shape[:2], dtype=torch.int64) if ids is None else given.cpu().long()
    if mask is not None and mask.shape != tokens.shape:
        raise OptionError(f"attention_mask is {list(mask.shape)}, and the input is {list(tokens.shape)}")
    real = (tokens != (-1 if pad is None or ids is None else pad)) if mask is None else mask.cpu().bool()
    prompts = [row[kept].tolist() for row, kept in zip(tokens, real, strict=True)]
    if ids is not None:
        return tokens, prompts, None
    order = real.int().argsort(dim=1, stable=True).to(given.device)
    return tokens[:, :0], prompts, given.gather(1, order[..., None].expand_as(given))
