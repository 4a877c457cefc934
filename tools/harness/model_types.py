"""A toy of any transformers model type, made by shrinking its default config.

Windows, chunks and top-k limits are longer than the probe's rows and shorter than those trained on, and the table of
positions is shorter than a pack. So a fault that the probe cannot see shows in training.
"""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from bridge.toys import byte_tokenizer, roughened

_MOST_PARAMETERS = 30_000_000
_SIZES = {
    320: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size encoder_hash_byte_group_vocab",
    192: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions model_max_length context_length",
    96: "original_max_position_embeddings ngram_vocab_size_base",
    64: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width"
    " input_embedding_size output_embedding_size out_hidden_size ple_embed_dim",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size intermediate_size_mlp dim_ff dff"
    " d_inner feed_forward_size dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"
    " shared_experts_intermediate_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank",
    20: "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size floor_scale"
    " index_topk keep_window_size local_attention_window_len log_scaling_n_floor indexer_budget",
    16: "head_dim v_head_dim qk_nope_head_dim dim_head d_head kv_channels attention_head_size swa_head_dim"
    " linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim indexer_head_dim global_head_dim"
    " mamba_d_head mamba_head_dim mamba_headdim chunk_size mamba_chunk_size query_pre_attn_scalar",
    8: "qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state mamba_n_heads mamba_num_heads"
    " time_step_rank mamba_dt_rank hidden_size_per_layer_input laurel_rank hc_lowrank adapter_rank gated_norm_rank"
    " num_experts n_routed_experts num_local_experts moe_num_experts",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers"
    " num_encoder_layers num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads"
    " encoder_attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads index_n_heads"
    " indexer_n_heads index_num_heads num_decoder_attention_heads num_encoder_attention_heads",
    2: "num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk"
    " moe_k n_group n_groups zero_expert_num max_window_layers num_kv_shared_layers depth",
    1: "topk_group first_k_dense_replace",
}
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
# Noise, and a loss that a plain loop leaves out.
_NOT_COMPARABLE = re.compile("drop|jitter|router_aux_loss_coef")
# Some defaults leave these unset, and then cannot run.
_SET_IN_RELEASES = {"num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}
_NO_MLA_GROUPS = {"num_key_value_heads": 4, "head_dim": None}
_HYBRID = ["linear_attention", "full_attention"] * 2
_SLIDING = ["sliding_attention", "full_attention"] * 2
# What the table above cannot know. None leaves a key out.
_OWN: dict[str, dict[str, Any]] = {
    "gemma3_text": {"layer_types": _SLIDING},
    "gemma3n_text": {"layer_types": _SLIDING, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": {
        "layer_types": _SLIDING,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "final_logit_softcapping": 3.0,
    },
    "ministral": {"head_dim": 16},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    # Its gains are divided by this. With the default, transformers' own two attentions part after two steps.
    "dory": {"initializer_range": 0.5},
    "dots1": {"n_shared_experts": 1},
    "bailing_hybrid": {"n_group": 1},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "longcat_flash": {"head_dim": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "num_hidden_layers": 6, "attention_head_dim": 32},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "num_key_value_heads": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "mamba2": {"num_heads": 8},
    "llama4_text": {"no_rope_layer_interval": 2},
}


def small_settings(config: Any, tokenizer: Any) -> dict[str, Any]:
    """Takes a default config."""
    own = vars(config)
    settings: dict[str, Any] = {
        key: size for key, size in _SMALL.items() if type(own.get(key)) in (int, float) and own[key] > size
    }
    settings |= {key: 0.0 for key, value in own.items() if type(value) is float and _NOT_COMPARABLE.search(key)}
    for key in own.keys() & _SET_IN_RELEASES:
        settings[key] = settings.get(key) or own[key] or _SMALL[key]
    if "qk_rope_head_dim" in settings:
        settings |= _NO_MLA_GROUPS
    for key in own.keys() & {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"}:
        if own[key] is None:
            settings[key] = None
        else:
            settings[key] = 1 if key == "pad_token_id" else tokenizer.eos_token_id
    if "is_decoder" in own:
        settings["is_decoder"] = True
    for key in config.sub_configs:
        if own.get(key) is not None:
            settings[key] = small_settings(own[key], tokenizer)
    settings |= _OWN.get(config.model_type, {})
    return {key: value for key, value in settings.items() if value is not None}


def write_toy(folder: Path, model_type: str, tokenizer: Any = None, **changes: Any) -> Path:
    """In the class that its releases name: a model with a vision tower keeps it."""
    tokenizer = tokenizer or byte_tokenizer()
    settings = small_settings(transformers.AutoConfig.for_model(model_type), tokenizer)
    for key, value in changes.items():
        settings[key] = settings[key] | value if key.endswith("_config") else value
    config = transformers.AutoConfig.for_model(model_type, **settings)
    has_tower = config.sub_configs and model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    kind: Any = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        size = kind.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"{size:,} parameters are left after shrinking")
    model = roughened(lambda: kind.from_config(config))
    for name, buffer in model.named_buffers():
        if name.endswith("diagonal_decay"):
            buffer.tril_()  # MiniMax stores its causal mask, which noise would open
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
