"""`generate` with transformers' keywords, and its padded tensor of sequences."""

import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from gaudi_models.base.request import Request
from gaudi_models.errors import OptionError
from gaudi_models.inputs.settings import Settings
from gaudi_models.inputs.transformers_compat import is_version_4
from gaudi_models.runtime.generation.generator import Generator, StopAt
from gaudi_models.runtime.generation.processors import ends_with_one_of
from gaudi_models.runtime.generation.rows import Rows
from gaudi_models.runtime.generation.settings import EXTRA_OUTPUTS, KEYWORDS, TOKEN_IDS
from gaudi_models.runtime.generation.strategy import read_strategy

_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "streamer", "tokenizer")
# transformers' own.
_DEFAULT_NEW_TOKENS, _DEFAULT_TOP_K = 20, 50


@dataclass
class GenerateOutput(transformers.utils.ModelOutput):
    sequences: Tensor | None = None
    sequences_scores: Tensor | None = None  # of beams
    logits: tuple[Tensor, ...] | None = None  # of each step, before any penalty


class _Stream:
    """A device runs a few steps past the last stop token, and a streamer must not see those."""

    def __init__(self, streamer: Any, request: Request, prompts: Tensor, stop_at: StopAt | None) -> None:
        if request.search:
            raise OptionError("a streamer cannot follow a search")
        self.streamer, self._request = streamer, request
        texts = prompts.repeat_interleave(len(request.prompts) // len(prompts), 0).tolist()
        ends = (lambda row, new: stop_at(texts[row] + new)) if stop_at else None
        self._rows = Rows(len(texts), request.stop_token_ids, ends)
        streamer.put(prompts)

    def put(self, tokens: Tensor) -> None:
        if not all(ended := self._rows.stopped):
            shown = tokens.cpu().long().masked_fill(torch.tensor(ended), self._request.pad_token_id)
            self.streamer.put(shown)
            self._rows.append(shown)
            self._rows.read()


def merged_settings(own: Any, given: Any) -> dict[str, Any]:
    """As in transformers, the model's `own` generation config fills in what a `given` one leaves unset."""
    values = own.to_diff_dict()
    if given is None:
        return values
    if not isinstance(given, transformers.GenerationConfig):
        raise OptionError("generation_config must be a GenerationConfig of transformers")
    saved_by = [int(number) for number in re.findall(r"\d+", str(own.transformers_version))]
    if is_version_4() and saved_by < [4, 50]:  # an older one gives only its ids
        values = {name: values[name] for name in TOKEN_IDS if name in values}
    return values | given.to_diff_dict()


def generate(generator: Generator, stored: dict[str, Any], keywords: dict[str, Any]) -> Any:
    """`keywords` go before the `stored` generation config."""
    for name, value in keywords.items():
        if name not in (*_INPUTS, *KEYWORDS) and value is not None:
            raise OptionError(
                f"generate does not support {name}, so leave it out; graphs, buckets and kernels go to from_pretrained"
            )
    given = {name: value for name, value in keywords.items() if name not in _INPUTS}
    if given.get("max_length"):
        stored = stored | {"max_new_tokens": None}
    settings = Settings({"top_k": _DEFAULT_TOP_K} | stored | given, "generate's settings")
    for name in filter(settings.values.get, EXTRA_OUTPUTS if settings.flag("return_dict_in_generate") else ()):
        raise OptionError(f"generate does not support {name}; pass {name}=False, and see output_logits")
    stops = () if settings.flag("ignore_eos") else settings.token_ids("eos_token_id")
    pad = next(token for token in (settings.values.get("pad_token_id"), *stops, 0) if token is not None and token >= 0)
    text, prompts, embeddings = _prompts(keywords, None if pad in stops else settings.values.get("pad_token_id"))
    width = (text if embeddings is None else embeddings).shape[1]
    budget = settings.integer("max_length", width + _DEFAULT_NEW_TOKENS, minimum=1) - width
    if budget < 1 and not settings.has("max_new_tokens"):
        raise OptionError(f"max_length = {budget + width} leaves no room after {width} tokens; set max_new_tokens")
    # From torch's own generator, so that torch.manual_seed fixes a sample.
    seed = settings.integer("seed", minimum=0) if settings.has("seed") else int(torch.randint(2**31, ()))
    if embeddings is not None:  # the processors see only the new tokens
        settings.values["min_length"] = max(0, settings.integer("min_length", 0, minimum=0) - width)
    way = read_strategy(settings, seed)
    stop_at = ends_with_one_of(way.stop_strings, keywords.get("tokenizer"))
    request = way.applied_to(Request(prompts, settings.integer("max_new_tokens", budget), width, pad, stops))
    backend, seen = generator.backend, []
    stream = _Stream(keywords["streamer"], request, text, stop_at) if keywords.get("streamer") else None

    def watch(logits: Tensor, tokens: Tensor) -> Tensor:
        if settings.flag("output_logits"):
            seen.append(logits)
        if stream:
            stream.put(tokens)
        return tokens

    embeddings = None if embeddings is None else embeddings.to(backend.device, backend.dtype)
    inputs = text.repeat_interleave(way.copies, 0).tolist()
    generation = generator.generate(request, watch, embeddings=embeddings, inputs=inputs, stop_at=stop_at)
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
