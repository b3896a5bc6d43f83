"""A tiny checkpoint of any architecture that transformers has, with seeded random weights."""

import copy
import re
import shutil
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from gaudi_models.inputs.architecture import quietly
from gaudi_models.suite.samples.specs import TINY

VOCABULARY, POSITIONS = 272, 512  # The tokenizer has 259 tokens, and those of pictures and sounds follow.
_HIDDEN, _HEADS, _LAYERS, _LOGIT_SPREAD = 64, 4, 2, 2.5
_MOST_WEIGHTS = 20_000_000

# Each setting whose name matches is replaced, if it holds a number. The first match counts.
_SMALL = {
    r"vocab_size|vocab_size_per_layer_input|unpadded_vocab_size": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_size|word_embed_proj_dim|out_hidden_size": _HIDDEN,
    r"attention_hidden_size|lru_width|(input|output)_embedding_size|embedding_dim": _HIDDEN,
    r"(moe|expert|shared|shared_expert|moe_shared_expert)_(intermediate|ffn_hidden)_size": 32,
    r".*intermediate_size.*|.*ffn_dim|ffn_hidden_size|n_inner|d_inner|dff|dim_ff|d_ff|feed_forward_size": 96,
    r"num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|num_(en|de)coder_layers|depth|num_blocks": _LAYERS,
    r"(num_|n_|(en|de)coder_|num_(en|de)coder_)(attention_)?heads?": _HEADS,
    r"(swa_)?num_key_value_heads|num_kv_heads|kv_n_heads": 2,
    r"(swa_|global_|v_|swa_v_|attention_)?head_dim|d_head|dim_head|kv_channels|qk_nope_head_dim": 16,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"(kv|q|o)_lora_rank": 32,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 8,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|num_expert_group": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|mamba_n_groups|n_groups": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"sliding_window(_size)?|attention_chunk_size|window_size|attention_window_size": 16,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": POSITIONS,
    r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size": 8,
    r"linear_(key|value)_head_dim|linear_head_dim|mamba_d_head|mamba_head_dim|index_head_dim": 16,
    r"mamba_n_heads|mamba_num_heads": 8,
    r"linear_num_(key_|value_)?heads|index_n_heads|swa_num_attention_heads": _HEADS,
    r"hidden_size_per_layer_input|laurel_rank": 8,
    r"bos_token_id|decoder_start_token_id": 1,
    r"eos_token_id": 2,
    r"pad_token_id": 0,
}
# These follow from the others, or are lists with an entry for each layer.
_DERIVED = re.compile(r"qk_head_dim|attention_layers|per_layer_config|transformers_version|_name_or_path|model_type")
_LATENT = {"num_key_value_heads": _HEADS}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_ANEW = {"layer_types": None}  # The config then lists them itself.
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
# What the rules above cannot know of a type.
_OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": _HYBRID,
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, **_ANEW},
    "dots1": {"n_shared_experts": 1},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "hrm_text": {"num_layers_per_stack": None},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "longcat_flash": {"num_layers": 1, "num_hidden_layers": 2, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "llama4_text": {"no_rope_layers": [1, 0], "moe_layers": [0, 1], "num_experts_per_tok": 1},
}


def causal_types():
    return sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def build(model_type, folder, seed=0, **settings):
    """Writes the checkpoint, with a tokenizer and a chat template. `settings` go to the text model's config."""
    with quietly():
        model = tiny_model(model_type, seed, **settings)
        model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY["llama"].files().folder / name, Path(folder) / name)
    return Path(folder)


def tiny_model(model_type, seed=0, **settings):
    config = tiny_config(model_type, **settings)
    is_multimodal = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        sizes = {name: each.numel() for name, each in auto.from_config(copy.deepcopy(config)).named_parameters()}
    if sum(sizes.values()) > _MOST_WEIGHTS:
        raise ValueError(f"{max(sizes, key=sizes.get)} is still large")
    torch.manual_seed(seed)
    model = auto.from_config(config).float().eval()
    _draw_weights(model)
    return model


def tiny_config(model_type, **settings):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind(), settings))


def _shrunk(config, settings, is_text=True):
    values = {key: value for key, value in config.to_dict().items() if not _DERIVED.fullmatch(key)}
    parts = {key: part for key in values if isinstance(part := vars(config).get(key), transformers.PretrainedConfig)}
    depth = values.get("num_hidden_layers")
    for key, value in values.items():
        small = next((small for pattern, small in _SMALL.items() if re.fullmatch(pattern, key)), None)
        if key in parts:
            is_the_text = parts[key] is config.get_text_config()
            values[key] = _shrunk(parts[key], settings if is_the_text else {}, is_the_text)
            values[key] |= {"model_type": parts[key].model_type} if parts[key].model_type else {}
        elif isinstance(value, list) and len(value) == depth and depth > _LAYERS:
            other = next((each for each in value if each != value[0]), value[0])  # One layer of each kind.
            values[key] = [value[0], other] if small is None else [small] * _LAYERS
        elif small is not None and (type(value) is int or (value is None and re.search("expert|eos_|group$", key))):
            values[key] = small
        elif re.search(r"token_(id|index)$", key) and type(value) is int and value >= VOCABULARY:
            values[key] = 259 + sorted(each for each in values if "token" in each).index(key) % 13
    if "kv_lora_rank" in values:
        values |= _LATENT | {"head_dim": 8} if "head_dim" in values else _LATENT
    if "is_decoder" in values and is_text:
        values["is_decoder"] = True
    return values | _OWN.get(config.model_type, {}) | ({} if config.get_text_config() is not config else settings)


@torch.no_grad()
def _draw_weights(model):
    """The usual initialisation leaves attention even and the logits flat, and then faults hide."""
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    head = getattr(model.get_output_embeddings(), "weight", None)
    for name, weight in model.named_parameters():
        if re.search(r"A_log|dt_bias|time_|recurrent_param|\.D$", name) or not weight.is_floating_point():
            continue
        if weight.squeeze().dim() < 2:
            weight.add_(0.1 * torch.randn_like(weight))
        elif weight is head or weight in tables:
            weight.normal_(0, _LOGIT_SPREAD / weight.shape[-1] ** 0.5)
        else:
            weight.normal_(0, weight.shape[-1] ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith(("correction_bias", "expert_bias")):
            buffer.normal_(0, 0.05)
