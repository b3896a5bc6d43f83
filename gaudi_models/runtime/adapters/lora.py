"""A checkpoint read with a LoRA adapter merged in, so that sharding, FP8 and graphs know nothing of it."""

import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from torch import Tensor

from gaudi_models.errors import CheckpointError
from gaudi_models.inputs.adapters import CONFIG_FILE, IDLE_COPY, Adapter
from gaudi_models.inputs.settings import Settings
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.weights import EMBEDDING, HEAD

_PART = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
# Each makes the adapter more than a sum of weights.
_UNSUPPORTED = (
    *("lora_bias", "layer_replication", "trainable_token_indices", "alora_invocation_tokens", "use_qalora"),
    *("use_bdlora", "arrow_config", "kasa_config", "target_parameters", "ensure_weight_tying"),
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


class LoraCheckpoint(DecoderCheckpoint):
    def __init__(self, base: DecoderCheckpoint, adapter: Adapter) -> None:
        super().__init__(base.folder)
        self._settings = base.settings
        self.override({"vocab_size": adapter.vocab_size(base.vocab_size)})
        self._base, self._adapter = base, adapter
        _refuse_unsupported(adapter)
        if base.quantization:
            packed = f"{base.folder} is quantised with {base.quantization.upper()}"
            raise CheckpointError(f"{packed}, and LoRA can be merged only into plain weights")
        self._factors: dict[str, dict[str, str]] = defaultdict(dict)  # by weight, then by part: the adapter's name
        self._replaced: dict[str, str] = {}
        for stored in adapter.names:
            if base.config.is_unused(own := stored.removeprefix("base_model.model.")) or _is_a_copy(adapter, stored):
                continue
            name = base.config.usual_name(own)
            if part := _PART.fullmatch(name):
                self._factors[f"{part[1]}.weight"][part[2]] = stored
            else:
                self._replaced[name.replace(".base_layer.", ".")] = stored
        if not self._factors:
            raise CheckpointError(f"{adapter.folder} holds no LoRA weights")
        if unknown := sorted((self._factors.keys() | self._replaced.keys()) - self.tensor_files.keys()):
            raise CheckpointError(f"{adapter.folder} adapts {unknown[0]}, which {base.folder} does not have")
        self._require_the_targets()
        self._share_a_tied_table()

    def _share_a_tied_table(self) -> None:
        """PEFT loads a saved table in place, so a tied pair has it on both sides unless one was trained apart."""
        apart = self._adapter.settings.values.get("modules_to_save") or ()
        is_tied = self.config.tie_embeddings and not (self._base.tensor_files.keys() >= {HEAD, EMBEDDING})
        for name, other in ((HEAD, EMBEDDING), (EMBEDDING, HEAD)):
            if name in self._replaced or other not in self._replaced:
                continue
            if is_tied and not any(other.removesuffix(".weight").endswith(each) for each in apart):
                self._replaced[name] = self._replaced[other]
            elif (added := self.vocab_size - self._base.vocab_size) > 0:
                raise CheckpointError(
                    f"{self._adapter.folder} adds {added} tokens to {other}, and does not hold their rows of {name}; "
                    "save it with both in modules_to_save, or with save_embedding_layers=True"
                )

    def _require_the_targets(self) -> None:
        """PEFT goes by its config, so it drops the factors of any other module, and makes up those that are absent."""
        for name in sorted(self.tensor_files.keys() | {HEAD}):
            module = name.removesuffix(".weight")
            targeted = any(_is_target(self._adapter.settings, each) for each in self._spellings(module))
            if name in self._factors and not targeted:
                raise CheckpointError(f"{self._adapter.folder} adapts {module}, which {CONFIG_FILE} does not target")
            is_linear = (
                name.endswith(("_proj.weight", "_with_mqa.weight")) and ".experts." not in name
            )  # transformers 5 stacks those
            if is_linear and targeted and name not in self._factors and name not in self._replaced:
                raise CheckpointError(f"{self._adapter.folder} lacks the LoRA weights of its target {module}")

    @cached_property
    def tensor_files(self) -> dict[str, Path]:
        """With a head of its own if the adapter treats the head and the embedding differently."""
        files = dict(self._base.tensor_files)
        if self.config.tie_embeddings and {HEAD, EMBEDDING} & {*self._factors, *self._replaced}:
            files = dict.fromkeys((HEAD, EMBEDDING), files[self._in_base(EMBEDDING)]) | files
        return files

    def shape(self, name: str) -> tuple[int, ...]:
        shape = self._base.shape(self._in_base(name))
        return (self.vocab_size, *shape[1:]) if name in (HEAD, EMBEDDING) and self._is_resized else shape

    def view(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        replaced = self._replaced.get(name)
        weight = self._adapter.read(replaced) if replaced else self._base.view(self._in_base(name))
        if self._is_resized and name in (HEAD, EMBEDDING) and not replaced:
            weight = weight[: self.vocab_size]  # Resizing to the tokenizer drops a table's padding.
        if replaced:
            self._require_shape(name, tuple(weight.shape))
        return (self._merged(name, weight.float()) if name in self._factors else weight)[index]

    @property
    def _is_resized(self) -> bool:
        return self.vocab_size != self._base.vocab_size

    def _in_base(self, name: str) -> str:
        tied = name in (HEAD, EMBEDDING) and name not in self._base.tensor_files and self.config.tie_embeddings
        return {HEAD: EMBEDDING, EMBEDDING: HEAD}[name] if tied else name

    def _merged(self, name: str, weight: Tensor) -> Tensor:
        parts = {part.removeprefix("embedding_"): self._adapter.read(at) for part, at in self._factors[name].items()}
        if not {"A", "B"} <= parts.keys() or parts["A"].shape[:1] != parts["B"].shape[1:]:
            raise CheckpointError(f"{self._adapter.folder}: {name} needs a lora_A and a lora_B of one rank")
        flipped = name == EMBEDDING  # its rows are the inputs
        change = parts["B"] @ parts["A"] * self._scale(name.removesuffix(".weight"), rank=len(parts["A"]))
        self._require_shape(name, tuple((change.T if flipped else change).shape))
        merged = (weight.T if flipped else weight) + change
        if "magnitude_vector" in parts:  # DoRA
            merged *= (parts["magnitude_vector"] / merged.norm(dim=1))[:, None]
        return merged.T if flipped else merged

    def _scale(self, module: str, rank: int) -> float:
        settings, spellings = self._adapter.settings, self._spellings(module)
        own_alphas = (settings.values.get("alpha_pattern") or {}).items()
        matching = (value for key, value in own_alphas if any(re.fullmatch(rf"(.*\.)?({key})", s) for s in spellings))
        return next(matching, settings.number("lora_alpha", 8)) / (rank**0.5 if settings.flag("use_rslora") else rank)

    def _spellings(self, module: str) -> list[str]:
        """A text side has one name in the files, and another in transformers' model."""
        inside = [module.replace("model.", f"model.{prefix}.", 1)] if (prefix := self.config.text_prefix) else []
        return [module, self.config.own_name(module), *inside]

    def _require_shape(self, name: str, found: tuple[int, ...]) -> None:
        if found != self.shape(name):
            raise CheckpointError(
                f"{self._adapter.folder} makes {name} {list(found)}, and the model's is {list(self.shape(name))}: "
                "was the adapter trained on another model?"
            )


def _is_a_copy(adapter: Adapter, stored: str) -> bool:
    return bool(IDLE_COPY.search(stored)) and IDLE_COPY.sub(".", stored) in adapter.names


def _is_target(settings: Settings, module: str) -> bool:
    """By PEFT's rules, in which a text is a pattern and a list has the ends of names."""

    def is_among(key: str) -> bool:
        names = settings.values.get(key) or ()
        if isinstance(names, str):
            return bool(re.fullmatch(names, module))
        return any(f".{module}".endswith(f".{name}") for name in names)

    targets, layers = settings.values.get("target_modules"), settings.token_ids("layers_to_transform")
    if is_among("exclude_modules"):
        return False
    if targets == "all-linear":
        return module.startswith("model.layers.")
    if layers and isinstance(targets, list) and module not in targets:
        return is_among("target_modules") and any(f".layers.{layer}." in module for layer in layers)
    return is_among("target_modules")


def _refuse_unsupported(adapter: Adapter) -> None:
    settings = adapter.settings
    for key in filter(settings.values.get, _UNSUPPORTED):
        raise settings.error(key, "is not supported; merge the adapter with PEFT, and load the result")
    if str(settings.values.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        raise settings.error("init_lora_weights", "changed the base weights too; have PEFT save it as plain LoRA")
