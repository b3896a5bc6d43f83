"""Between text and token ids: the tokenizer, chat templates and conversation files."""

import contextlib
import random
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from gaudi_models.base import limits
from gaudi_models.base.files import files_matching, read_json
from gaudi_models.errors import CheckpointError, GaudiModelsError, OptionError, first_line
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.settings import Settings
from gaudi_models.inputs.tokenizer_files import VOCABULARIES
from gaudi_models.inputs.transformers_compat import transformers_config

Conversation = list[dict[str, Any]]

_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_USUAL_MOMENT = datetime(2024, 7, 26, 12)


def tokenizer_folder(checkpoint: Checkpoint, adapter: str) -> Path:
    """As in PEFT, a tokenizer in the adapter's folder goes first, since it may have added tokens."""
    return Path(adapter) if adapter and _has_tokenizer(Path(adapter)) else checkpoint.folder


def _has_tokenizer(folder: Path) -> bool:
    return bool(files_matching(folder, VOCABULARIES))


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool = False, adapter: str = "") -> Any:
    folder = tokenizer_folder(checkpoint, adapter)
    if not _has_tokenizer(folder):  # transformers 5 would make up an empty one.
        raise CheckpointError(f"{folder} has no tokenizer (tokenizer.json or tokenizer.model)")
    from transformers import AutoTokenizer

    try:
        # With the config in hand, transformers does not read config.json again, less forgivingly.
        config = transformers_config(checkpoint)
        source = checkpoint.plain_folder if folder == checkpoint.folder else folder
        tokenizer = AutoTokenizer.from_pretrained(
            source, config=config, trust_remote_code=trust_remote_code or checkpoint.trusts_code
        )
    except Exception as error:  # the tokenizers library raises bare Exceptions
        for path in sorted(folder.glob("*token*.json")):
            read_json(path)  # which names a broken one
        raise CheckpointError(f"{folder}: cannot load the tokenizer ({first_line(error)})") from error
    # It also makes one up if the tokenizer's class does not read the vocabulary that is there.
    is_converted = getattr(tokenizer, "is_fast", False) and not (folder / "tokenizer.json").is_file()
    if is_converted and len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        names = ", ".join(path.name for path in files_matching(folder, VOCABULARIES))
        raise CheckpointError(
            f"{folder}: the tokenizer is empty, since {type(tokenizer).__name__} does not read {names}"
        )
    return tokenizer


def pad_token_id(tokenizer: Any, checkpoint: Checkpoint) -> int:
    """Padding is masked, so any id inside the vocabulary serves."""
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    return next(token for token in candidates if token is not None and token < checkpoint.vocab_size)


def stop_token_ids(tokenizer: Any, checkpoint: Checkpoint) -> tuple[int, ...]:
    return checkpoint.eos_token_ids or (() if tokenizer.eos_token_id is None else (tokenizer.eos_token_id,))


def possible_stop_token_ids(tokenizer: Any, checkpoint: Checkpoint) -> set[int]:
    """Returns each EOS that any of the checkpoint's files names. Engines differ in which of the files they read."""
    found, settings = {*stop_token_ids(tokenizer, checkpoint), tokenizer.eos_token_id}, checkpoint.settings
    for values in (settings, settings.get("text_config") or {}):
        if values.get("eos_token_id") is not None:
            found.update(Settings(values, str(checkpoint.folder / "config.json")).token_ids("eos_token_id"))
    return found - {None}


def positions_of(checkpoint: Checkpoint) -> int | None:
    """Returns the most tokens that a row may hold, or None if the model states no limit."""
    if checkpoint.max_positions:  # A table of positions may have fewer usable rows than the config states.
        return checkpoint.max_positions
    config = checkpoint.architecture.text_config
    stated = (getattr(config, name, None) for name in _POSITION_KEYS)
    if not (most := next((each for each in stated if isinstance(each, int) and each > 0), None)):
        return None
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor") or 1
    if kind == "yarn":
        return max(most, int(factor * (rope.get("original_max_position_embeddings") or most)))
    return int(factor * most) if kind in ("linear", "dynamic") else most


@contextlib.contextmanager
def steady_templates(moment: datetime = _USUAL_MOMENT) -> Iterator[None]:
    """Stops the clock and seeds the draws that a chat template can print, so that it always gives the same text."""
    state = random.getstate()
    random.seed(moment.isoformat())
    try:
        with patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda *_: moment)):
            yield
    finally:
        random.setstate(state)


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
    if not tokenizer.chat_template:
        raise CheckpointError(f"{tokenizer.name_or_path} has no chat template")
    try:
        return tokenizer.apply_chat_template(conversation, tools=tools, tokenize=False, add_generation_prompt=True)
    except Exception as error:  # A template is a program, and may raise anything.
        raise GaudiModelsError(f"the model's chat template refuses this conversation: {error}") from error


def encode(tokenizer: Any, text: str, templated: bool = False) -> list[int]:
    """A chat template writes its own BOS, so the tokenizer must not add another."""
    if len(text) > limits.PROMPT_CHARACTERS:
        raise OptionError(f"a prompt has {len(text):,} characters, and the limit is {limits.PROMPT_CHARACTERS:,}")
    if re.search("[\ud800-\udfff]", text):  # as bytes of another encoding arrive from a command line
        raise OptionError(f"the prompt that starts {text[:30]!r} holds a character that is not Unicode")
    return tokenizer.encode(text, add_special_tokens=not templated, verbose=False)
