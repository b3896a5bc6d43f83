"""From the user's prompts to exact requests, and from many requests to portions that fit in memory."""

from collections.abc import Iterator, Sequence

from gaudi_models.base import limits
from gaudi_models.base.request import Request
from gaudi_models.engines.workers import jobs
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.prompt_file import PromptFile
from gaudi_models.inputs.text import load_tokenizer, pad_token_id, positions_of, steady_templates, stop_token_ids
from gaudi_models.suite.reference.exact import in_batches

# The engine and the reference hold one portion's figures at a time.
_PORTION_STEPS, _PORTION_TOKENS = 2**13, 2**16


def prompt_requests(file: PromptFile, checkpoint: Checkpoint) -> tuple[Request, ...]:
    """Returns the prompts in the file's order. None is cut, so one that cannot be asked whole is an error."""
    tokenizer, prompts = load_tokenizer(checkpoint), []
    positions = positions_of(checkpoint)
    for prompt in file.prompts:
        try:
            with steady_templates():
                prompts.append(prompt.token_ids(tokenizer))
            _require_room(prompts[-1], file.max_new_tokens, positions, checkpoint.vocab_size)
        except GaudiModelsError as error:
            raise GaudiModelsError(f"{file.path}: {prompt.place}: {error}") from error
    padding, stops = pad_token_id(tokenizer, checkpoint), stop_token_ids(tokenizer, checkpoint)
    batches = in_batches(prompts, file.max_new_tokens)
    return tuple(Request(batch, file.max_new_tokens, 0, padding, stops) for batch in batches)


def _require_room(prompt: list[int], new_tokens: int, positions: int | None, vocab_size: int) -> None:
    if not prompt:
        raise GaudiModelsError("the tokenizer makes no token of this prompt")
    if max(prompt) >= vocab_size:
        raise GaudiModelsError(f"token {max(prompt)} is outside this model's vocabulary of {vocab_size}")
    for most, whose in ((positions, "this model's {:,} positions"), (limits.REPLAYED_TOKENS, "the limit of {:,}")):
        if most and len(prompt) + new_tokens > most:
            raise GaudiModelsError(
                f"its {len(prompt):,} tokens and {new_tokens:,} new ones are past {whose.format(most)}; "
                "shorten the prompt, or lower --max_new_tokens"
            )


def places_of(file: PromptFile, requests: Sequence[Request]) -> list[list[str]]:
    """Returns where each row of each of the file's requests stands in it."""
    places = (f"the prompt of {prompt.place}" for prompt in file.prompts)
    return [[next(places) for _ in request.prompts] for request in requests]


def portions(requests: Sequence[Request]) -> Iterator[tuple[Request, ...]]:
    portion: list[Request] = []
    steps = tokens = 0
    for request in requests:
        if steps >= _PORTION_STEPS or tokens >= _PORTION_TOKENS:
            yield tuple(portion)
            portion, steps, tokens = [], 0, 0
        portion.append(request)
        steps += len(request.prompts) * request.max_new_tokens
        tokens += sum(map(len, request.prompts))
    yield tuple(portion)


def render_steadily(setup: jobs.Setup, conversations: list[list[dict[str, str]]]) -> list[list[int]]:
    """Runs in a rank, whose clock may have moved on since the reference rendered the same chats."""
    with steady_templates():
        return jobs.render_prompts(setup, conversations)
