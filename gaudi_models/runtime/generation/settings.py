"""Which of transformers' generation settings are applied, which change no token, and which are refused."""

import json
import logging
from dataclasses import fields
from typing import Any

from gaudi_models.base.request import Processors
from gaudi_models.errors import OptionError, spelling_hint
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.settings import Settings

logger = logging.getLogger(__name__)

WAYS = ("do_sample", "num_beams", "num_return_sequences", "penalty_alpha")
LENGTHS = ("max_new_tokens", "max_length")
TOKEN_IDS = ("eos_token_id", "pad_token_id", "bos_token_id")
_CHOICES = (
    *("temperature", "top_k", "top_p", "min_p", "length_penalty", "early_stopping", "stop_strings"),
    *("repetition_penalty", "bad_words_ids", "suppress_tokens", "min_new_tokens"),
    *(field.name for field in fields(Processors)),
)
OF_THE_API = ("ignore_eos", "seed", "return_dict_in_generate", "output_logits")
EXTRA_OUTPUTS = ("output_scores", "output_attentions", "output_hidden_states")
# They decide how fast the tokens come, or they matter only beside a setting that is refused.
_HARMLESS = (
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "return_legacy_cache", "low_memory"),
    *("compile_config", "disable_compile", "prefill_chunk_size", "continuous_batching_config", "use_mtp"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "speculation_type"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit", "assistant_lookbehind"),
    *("target_lookbehind", "assistant_ensemble_weight", "decoder_start_token_id", "diversity_penalty"),
    *("transformers_version", "_from_model_config", "_commit_hash", "_original_object_hash"),
)
# optimum-habana saves these with a model. Here they are options of the run.
_OF_OPTIMUM_HABANA = (
    *("static_shapes", "trim_logits", "attn_softmax_bf16", "logits_bf16", "reuse_cache", "reduce_recompile"),
    *("bucket_size", "bucket_internal", "limit_hpu_graphs", "clear_hpu_graphs_cache", "use_fused_rope"),
    *("use_flash_attention", "flash_attention_recompute", "flash_attention_causal_mask", "use_flex_attention"),
    *("flash_attention_fast_softmax", "attn_batch_split", "decode_attn_batch_split", "valid_sequence_lengths"),
)
# Each changes the text unless it has this value, and none is implemented.
_REFUSED: dict[str, Any] = {
    **dict.fromkeys(("num_beam_groups", "guidance_scale"), 1),
    **dict.fromkeys(("token_healing", "is_assistant"), False),
    **dict.fromkeys(("force_words_ids", "constraints", "dola_layers", "watermarking_config", "max_time")),
}
_CHANGE_THE_TEXT = (*WAYS, *_CHOICES, *_REFUSED)
KEYWORDS = (*_CHANGE_THE_TEXT, *LENGTHS, *TOKEN_IDS, *OF_THE_API, *EXTRA_OUTPUTS, *_HARMLESS)


def stored_settings(checkpoint: Checkpoint) -> Settings:
    """As in transformers, config.json stands in for a generation_config.json that is absent."""
    if (checkpoint.folder / "generation_config.json").is_file():
        return checkpoint.generation_settings
    values = {name: value for name, value in checkpoint.settings.items() if name in _CHANGE_THE_TEXT}
    return Settings(values, str(checkpoint.folder / "config.json"))


def custom_entries(stored: Settings) -> dict[str, Any]:
    """A checkpoint's entries that are no settings of the installed transformers, which never acts on them either."""
    if not (unknown := [name for name in unsupported(stored) if name not in KEYWORDS]):
        return {}
    import transformers

    return {name: stored.values[name] for name in unknown if name not in vars(transformers.GenerationConfig())}


def without_custom_entries(values: dict[str, Any], stored: Settings) -> dict[str, Any]:
    """Only those that are as the checkpoint has them, so that a user's misspelt setting is still refused."""
    if left_out := [name for name, value in custom_entries(stored).items() if values.get(name) == value]:
        logger.warning("%s: neither transformers nor this package acts on %s", stored.source, ", ".join(left_out))
    return {name: value for name, value in values.items() if name not in left_out}


def unsupported(settings: Settings) -> list[str]:
    """A setting that we do not know may be a later transformers', so it counts unless it is off."""

    def is_unsupported(name: str, value: Any) -> bool:
        if name in _REFUSED:
            return value not in (None, _REFUSED[name])
        if name == "cache_implementation":
            return "quantized" in str(value)
        return name not in (*KEYWORDS, *_OF_OPTIMUM_HABANA) and value is not None and value is not False

    return [name for name, value in settings.values.items() if is_unsupported(name, value)]


def refuse_unsupported(settings: Settings) -> None:
    for name in unsupported(settings):
        hint = "" if name in KEYWORDS else spelling_hint(name, KEYWORDS)
        raise OptionError(
            f"{settings.source}: {name} = {settings.values[name]!r:.100} is not supported, and may change the text"
            f"{hint}\nTo switch it off, remove it, pass {name}=None to generate, "
            f"or give the flag --generation_config '{json.dumps({name: None})}'"
        )
