"""The model that transformers builds for a checkpoint, and what can be learnt of it without weights."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gaudi_models.errors import CheckpointError, first_line
from gaudi_models.inputs.transformers_compat import needs_trust, transformers_config

if TYPE_CHECKING:
    from gaudi_models.inputs.checkpoint import Checkpoint

_CAUSAL = "AutoModelForCausalLM"
_MULTIMODAL = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM")
_POSITIONS = ("max_position_embeddings", "max_target_positions")


class Architecture:
    def __init__(self, checkpoint: "Checkpoint") -> None:
        self._checkpoint = checkpoint
        self._config = transformers_config(checkpoint)
        self.text_config = self._config.get_text_config()

    @cached_property
    def model_class(self) -> Any:
        """A causal LM, or the whole of a multimodal model, whose text side is then run alone."""
        import transformers
        from transformers.dynamic_module_utils import get_class_from_dynamic_module
        from transformers.models.auto import auto_factory

        checkpoint, kind = self._checkpoint, type(self._config)
        autos = [getattr(transformers, name) for name in (_CAUSAL, *_MULTIMODAL) if hasattr(transformers, name)]
        code = checkpoint.settings.get("auto_map") or {}
        remote = next((code[auto.__name__] for auto in autos if auto.__name__ in code), None)
        with self._explained():
            if remote and checkpoint.trusts_code:
                found = get_class_from_dynamic_module(remote, checkpoint.folder)
                return auto_factory.add_generation_mixin_to_remote_model(found)
            mappings = [auto._model_mapping for auto in autos if kind in auto._model_mapping]
            classes = [auto_factory._get_model_class(self._config, each) for each in mappings]
        if not classes and remote:
            raise needs_trust(checkpoint)
        if not classes or self._config.is_encoder_decoder:
            raise CheckpointError(f"{checkpoint.folder}: transformers opens no causal LM from this {checkpoint.family}")
        # The class that saved the weights has a place for all of them.
        return next((each for each in classes if each.__name__ in (self._config.architectures or ())), classes[0])

    def config(self) -> Any:
        """Returns a new copy of the config that `model_class` takes."""
        takes_text = getattr(self.model_class, "config_class", None) is type(self.text_config)
        return copy.deepcopy(self.text_config if takes_text else self._config)

    @cached_property
    def skeleton(self) -> Any:
        """The model with no weights."""
        return self._built(self.config())

    @cached_property
    def weight_count(self) -> int:
        return sum(weight.numel() for weight in self.skeleton.parameters())

    @cached_property
    def vocab_size(self) -> int:
        """The head's width, which some models pad beyond the config's."""
        head = self.skeleton.get_output_embeddings()
        return max(getattr(head, "out_features", 0), getattr(self.text_config, "vocab_size", 0))

    @cached_property
    def max_positions(self) -> int | None:
        """The config's figure is a limit only if some table of the model grows with it."""
        key = next((key for key in _POSITIONS if isinstance(getattr(self.text_config, key, None), int)), None)
        if not key or (stated := getattr(self.text_config, key)) <= 0:
            return None
        longer = self.config()
        setattr(longer.get_text_config(), key, 2 * stated)
        before = _shapes(self.skeleton)
        try:
            grown = [name for name, shape in _shapes(self._built(longer)).items() if shape != before.get(name)]
        except CheckpointError:  # Other settings are tied to it.
            return stated
        tables = [self.skeleton.get_submodule(name.rpartition(".")[0]) for name in grown]
        # RoBERTa's kind counts its positions from just after the padding's.
        skipped = [each.padding_idx + 1 for each in tables if getattr(each, "padding_idx", None) is not None]
        return stated - max(skipped, default=0) if grown else None

    def _built(self, config: Any) -> Any:
        from accelerate import init_empty_weights

        model_class = self.model_class
        with self._explained(), quietly():
            with init_empty_weights(include_buffers=False):
                model = model_class._from_config(config)
            model.tie_weights()
        return model

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Model code may raise anything, and may need a package that is not installed.
            folder = self._checkpoint.folder
            raise CheckpointError(f"{folder}: transformers cannot build this model ({first_line(error)})") from error


def largest_setting(config: Any, key: str) -> int:
    """Returns a whole number of the config, or 0. Some models give one for each layer."""
    try:
        stated = getattr(config, key, None)
    except RuntimeError:  # transformers 5 refuses to name one figure where the layers differ.
        stated = [getattr(layer, key, None) for layer in config.per_layer_config]
    values = stated if isinstance(stated, list | tuple) else [stated]
    return max((each for each in values if isinstance(each, int)), default=0)


def is_recurrent(model: Any) -> bool:
    """Tells whether the model carries a state from token to token. Releases of transformers mark that differently."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return getattr(model, "_is_stateful", False) or "linear_attention" in kinds


def blocks_of(model: Any) -> dict[str, Any]:
    """Returns the layers by name: the members of each outermost list of modules."""
    from torch import nn

    def inside(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for name, child in module.named_children():
            if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
                yield prefix + name, child
            else:
                yield from inside(child, f"{prefix}{name}.")

    return dict(inside(model, ""))


def layer_number(block: str) -> int:
    """Returns the place in its list of one of `blocks_of`."""
    last = block.rpartition(".")[2]
    return int(last) if last.isdigit() else 0


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers' advice, and its reports of what is then raised as an error."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)


def _shapes(model: Any) -> dict[str, Any]:
    return {name: each.shape for name, each in itertools.chain(model.named_parameters(), model.named_buffers())}
