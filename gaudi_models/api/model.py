"""The module that `from_pretrained` returns."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from gaudi_models.api import generating, saving
from gaudi_models.api.forward import Pass
from gaudi_models.api.past import PastKeyValues
from gaudi_models.errors import CheckpointError, OptionError, first_broken, first_line
from gaudi_models.inputs.transformers_compat import transformers_config
from gaudi_models.runtime.backends.base import Backend
from gaudi_models.runtime.generation.generator import Generator
from gaudi_models.runtime.generation.settings import stored_settings, without_custom_entries
from gaudi_models.runtime.loading import load_decoder
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.opening import open_backend
from gaudi_models.runtime.parallel.group import RankGroup, join_ranks
from gaudi_models.runtime.parallel.plan import deal_heads
from gaudi_models.runtime.training.losses import balance_loss, next_token_loss
from gaudi_models.runtime.training.ulysses import SequenceRanks, UlyssesCore

logger = logging.getLogger(__name__)

_NO_ATTENTIONS = "output_attentions goes with neither FP8 nor sequence parallelism"


@dataclass
class CausalLMOutput(transformers.utils.ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None  # fp32
    past_key_values: PastKeyValues | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None

    @property
    def cache(self) -> PastKeyValues | None:
        """transformers 5's name."""
        return self.past_key_values


class CausalLM(nn.Module):
    main_input_name, accepts_loss_kwargs = "input_ids", True  # for transformers' Trainer

    def __init__(self, checkpoint: DecoderCheckpoint, backend: Backend, group: RankGroup) -> None:
        super().__init__()
        self._checkpoint, self._backend, self._group = checkpoint, backend, group
        self.model = load_decoder(checkpoint, backend, group)
        # The head moves up here, so that weights have a checkpoint's names. The decoder still reaches it.
        self.lm_head = vars(self.model)["lm_head"] = self.model._modules.pop("lm_head")
        self._generator = Generator(self.model, backend, group)
        self._sequence_ranks = SequenceRanks()
        self._allocated: PastKeyValues | None = None
        self._latest: PastKeyValues | None = None
        self.is_gradient_checkpointing = False
        self.requires_grad_(not self._not_whole).eval()
        for note in backend.notes() if group.rank == 0 else ():
            logger.warning(note)

    @cached_property
    def config(self) -> Any:
        """transformers' own, for reading. To change a setting, give it to `from_pretrained`."""
        config = transformers_config(self._checkpoint)
        config.get_text_config().vocab_size = self.model.config.vocab_size  # An adapter may have resized it.
        return config

    @cached_property
    def generation_config(self) -> Any:
        return self._stored_generation_config()

    def _stored_generation_config(self) -> Any:
        eos = {"eos_token_id": list(self._checkpoint.eos_token_ids)} if self._checkpoint.eos_token_ids else {}
        stored = stored_settings(self._checkpoint)
        try:
            # With this mark, transformers would drop the settings that it does not know.
            return transformers.GenerationConfig.from_dict(eos | stored.values | {"_from_model_config": False})
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{stored.source}: {first_line(error)}") from error

    @property
    def device(self) -> torch.device:
        return self._backend.device

    @property
    def dtype(self) -> torch.dtype:
        return self._backend.dtype

    def get_input_embeddings(self) -> nn.Module:
        """What it returns is what `inputs_embeds` takes, Gemma's scale included."""
        return self.model.embed_tokens

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: PastKeyValues | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        output_router_logits: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: int | Tensor | None = None,
        return_dict: bool | None = None,
        cache: PastKeyValues | None = None,
        token_type_ids: Tensor | None = None,  # some tokenizers give them, and no family reads them
    ) -> Any:
        x, ranks, moe = self._embedded(input_ids, inputs_embeds), self._sequence_ranks, self.model.config.moe
        past = self._past(cache or past_key_values, use_cache, x)
        keeps_all = isinstance(logits_to_keep, int) and logits_to_keep == 0
        if message := first_broken(
            (labels is None or labels.shape == x.shape[:2], "labels must have the input's shape"),
            (keeps_all or (labels is None and ranks.size == 1), "logits_to_keep goes with neither labels nor Ulysses"),
            (not output_attentions or not (self._backend.options.quantizes or ranks.size > 1), _NO_ATTENTIONS),
        ):
            raise OptionError(message)
        checkpointing = self.is_gradient_checkpointing and self.training and torch.is_grad_enabled() and past is None
        keeps = bool(output_hidden_states), bool(output_attentions)
        run = Pass(self.model, self._backend, past, ranks, checkpointing, *keeps)
        hidden = run.run(x, attention_mask, position_ids)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep.to(self.device)
        logits = self.model.whole_logits(self.model.lm_head(hidden[:, kept], self._backend))
        loss = None if labels is None else next_token_loss(logits, labels.to(self.device), ranks, num_items_in_batch)
        if output_router_logits is None:
            output_router_logits = bool(self._checkpoint.settings.get("output_router_logits"))
        balance = None
        if moe and output_router_logits:
            real = torch.ones(x.shape[:2]) if attention_mask is None else attention_mask[:, -x.shape[1] :]
            balance = balance_loss(run.router_logits, real.to(self.device), moe, ranks)
            loss = None if loss is None else loss + moe.balance_weight * balance
        attentions = tuple(map(self._of_all_heads, run.attentions))
        routers = None if balance is None else tuple(run.router_logits)
        output = CausalLMOutput(
            loss, logits, past, tuple(run.hidden_states) or None, attentions or None, balance, routers
        )
        return output.to_tuple() if return_dict is False else output

    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, **keywords: Any) -> Any:
        """As transformers' `generate`, on static shapes. docs/running-our-models.md has the keywords."""
        if self._sequence_ranks.size > 1:
            raise OptionError("generate does not run under sequence parallelism; save the model, and load it again")
        stored, training = generating.merged_settings(self.generation_config, generation_config), self.training
        stored = without_custom_entries(stored, stored_settings(self._checkpoint))
        self.eval()
        try:
            return generating.generate(
                self._generator, stored, keywords | ({} if inputs is None else {"input_ids": inputs})
            )
        finally:
            self.train(training)

    def save_pretrained(self, save_directory: str | os.PathLike[str], max_shard_size: int | str = "5GB") -> None:
        """In the family's published layout, with any LoRA merged in. Under ZeRO 3, every rank must call it."""
        if cause := self._not_plain:
            raise OptionError(f"this model cannot be saved, since it {cause}")
        folder, generation = Path(save_directory), vars(self).get("generation_config")
        if self._backend.options.adapter and folder.resolve() == self._checkpoint.folder.resolve():
            raise OptionError(f"the merged weights would replace the base model in {folder}; save to another folder")
        changed = generation is not None and generation.to_dict() != self._stored_generation_config().to_dict()
        adapter = self._backend.options.adapter
        saving.save(self, self._checkpoint, adapter, generation if changed else None, folder, max_shard_size)

    def allocate_kv_cache(self, batch_size: int, max_seq_len: int, inp_seq_len: int = 0) -> PastKeyValues:
        """From here on, a pass of this batch size that is given no cache starts anew in this one."""
        slots = max(max_seq_len, inp_seq_len) + self.model.virtual_tokens
        self._allocated = self._latest = PastKeyValues(self.model, self._backend, batch_size, slots)
        return self._allocated

    def reorder_kv_cache(self, beam_idx: Tensor) -> None:
        """Of the allocated cache, or of the last pass's."""
        if self._latest is None:
            raise OptionError("there is no cache to reorder: run a pass with use_cache=True first")
        self._latest.reorder_cache(beam_idx)

    def update_sincos_cache(self, seq_len: int) -> None:
        """Nothing needs preparing: angles come from the positions at each step, so there is no table to outgrow."""
        self._generator.warn_of_length(seq_len)

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: Any = None, **how: Any) -> None:
        """Each layer, without re-entry, whatever transformers' Trainer says of how. The gradients are the same."""
        self.is_gradient_checkpointing = True

    def gradient_checkpointing_disable(self) -> None:
        self.is_gradient_checkpointing = False

    def enable_sequence_parallel(self, group: Any = None) -> None:
        """Every rank of the process group, by default of all, is given the same batch and runs a stretch of it."""
        if cause := self._not_plain:
            raise OptionError(f"this model cannot run under sequence parallelism, since it {cause}")
        if join_ranks(self._backend, deepspeed=True).size > 1:
            self._sequence_ranks = SequenceRanks.of(group)
            for block in self.model.attention_blocks:
                block.core = UlyssesCore(self._sequence_ranks)

    def train(self, mode: bool = True) -> "CausalLM":
        if mode and self._not_whole:
            raise OptionError(f"this model cannot be trained, since it {self._not_whole}")
        return super().train(mode)

    @property
    def _not_whole(self) -> str:
        if self._checkpoint.quantization or self._backend.options.quantizes:
            return "is quantised"
        return "is split by tensor parallelism" if self._group.size > 1 else ""

    @property
    def _not_plain(self) -> str:
        return self._not_whole or ("has a prefix, which is no weight" if self.model.virtual_tokens else "")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "CausalLM":
        """`to` and its kin: the backend follows the weights."""
        probe, options = fn(torch.zeros(1, dtype=self.dtype).to(self.device)), self._backend.options
        if (probe.dtype, probe.device.type) == (self.dtype, self.device.type):
            return super()._apply(fn, recurse)
        if self._not_whole:
            raise OptionError(f"this model {self._not_whole}; give from_pretrained the dtype and the device")
        device = options.device if probe.device.type == self.device.type else probe.device.type
        self._backend = open_backend(replace(options, device=device, dtype=str(probe.dtype).removeprefix("torch.")))
        self._generator = Generator(self.model, self._backend, self._group)
        self._allocated = self._latest = None
        return super()._apply(fn, recurse)

    def _embedded(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        config = self.model.config
        if input_ids is not None and inputs_embeds is None and input_ids.dim() == 2 and input_ids.numel():
            if input_ids.is_cpu and not 0 <= input_ids.min() <= input_ids.max() < config.vocab_size:
                raise OptionError(f"a token id is outside this model's vocabulary of {config.vocab_size}")
            return self.model.embed_tokens(input_ids.to(self.device))
        if input_ids is None and inputs_embeds is not None and inputs_embeds.shape[2:] == (config.hidden_size,):
            return inputs_embeds.to(self.device, self.dtype)
        raise OptionError(
            f"give either input_ids [batch, tokens] or inputs_embeds [batch, tokens, {config.hidden_size}]"
        )

    def _past(self, given: Any, use_cache: bool | None, x: Tensor) -> PastKeyValues | None:
        if given is not None and not isinstance(given, PastKeyValues):
            raise OptionError("past_key_values must come from this model: an earlier pass, or allocate_kv_cache")
        whole = self._sequence_ranks.size == 1
        if not whole and (given or use_cache):
            raise OptionError("there is no cache under sequence parallelism")
        if use_cache is None:
            use_cache = whole and not self.training and self._checkpoint.settings.get("use_cache", True)
        if given is None and use_cache:
            if (given := self._allocated) and given.cache.batch_size == len(x):
                given.reset()
            else:
                given = PastKeyValues(self.model, self._backend, len(x), x.shape[1] + self.model.virtual_tokens)
        self._latest = given or self._allocated
        return given

    def _of_all_heads(self, weights: Tensor) -> Tensor:
        if self._group.size == 1:
            return weights
        config = self.model.config
        widths = [len(heads) for heads, _ in deal_heads(config.num_heads, config.num_kv_heads, self._group.size)]
        return self._group.concatenate(weights.movedim(1, -1), widths).movedim(-1, 1)
