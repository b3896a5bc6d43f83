"""Between text and token ids: the tokenizer, chat templates and conversation files."""

import re
from pathlib import Path
from typing import Any

from gaudi_models.base import limits
from gaudi_models.base.files import read_json
from gaudi_models.errors import CheckpointError, GaudiModelsError, OptionError, first_line
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.transformers_compat import transformers_config

Conversation = list[dict[str, Any]]

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "*.tiktoken")


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool = False) -> Any:
    folder = checkpoint.folder
    # transformers 5 would make up an empty tokenizer.
    if not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        raise CheckpointError(f"{folder} has no tokenizer (tokenizer.json or tokenizer.model)")
    from transformers import AutoTokenizer

    try:
        # With the config in hand, transformers does not read config.json again, less forgivingly.
        config = transformers_config(checkpoint)
        return AutoTokenizer.from_pretrained(
            checkpoint.plain_folder, config=config, trust_remote_code=trust_remote_code or checkpoint.trusts_code
        )
    except Exception as error:  # the tokenizers library raises bare Exceptions
        for path in sorted(folder.glob("*token*.json")):
            read_json(path)  # which names a broken one
        raise CheckpointError(f"{folder}: cannot load the tokenizer ({first_line(error)})") from error


def pad_token_id(tokenizer: Any, checkpoint: Checkpoint) -> int:
    """Padding is masked, so any id inside the vocabulary serves."""
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    return next(token for token in candidates if token is not None and token < checkpoint.vocab_size)


def stop_token_ids(tokenizer: Any, checkpoint: Checkpoint) -> tuple[int, ...]:
    return checkpoint.eos_token_ids or (() if tokenizer.eos_token_id is None else (tokenizer.eos_token_id,))


def read_conversation(path: Path) -> Conversation:
    content = read_json(path)
    messages = content.get("messages") if isinstance(content, dict) else content
    if not isinstance(messages, list) or not messages:
        raise GaudiModelsError(f'{path}: expected a list of {{"role", "content"}} messages')
    for number, message in enumerate(messages, 1):
        for key in ("role", "content"):
            if not isinstance(message, dict) or not isinstance(message.get(key), str):
                raise GaudiModelsError(f'{path}: message {number} has no "{key}" text')
    return messages


def render_chat(tokenizer: Any, conversation: Conversation, tools: list[Any] | None = None) -> str:
    """The conversation, followed by the opening of the assistant's turn."""
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise CheckpointError(f"{tokenizer.name_or_path} has no chat template")
    try:
        return tokenizer.apply_chat_template(conversation, tools=tools, tokenize=False, add_generation_prompt=True)
    except TemplateError as error:
        raise GaudiModelsError(f"the model's chat template refuses this conversation: {error}") from error


def encode(tokenizer: Any, text: str, templated: bool = False) -> list[int]:
    """A chat template writes its own BOS, so the tokenizer must not add another."""
    if len(text) > limits.PROMPT_CHARACTERS:
        raise OptionError(f"a prompt has {len(text):,} characters, and the limit is {limits.PROMPT_CHARACTERS:,}")
    if re.search("[\ud800-\udfff]", text):  # as bytes of another encoding arrive from a command line
        raise OptionError(f"the prompt that starts {text[:30]!r} holds a character that is not Unicode")
    return tokenizer.encode(text, add_special_tokens=not templated)
