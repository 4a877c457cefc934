"""Llama and the dense models that differ from it only in attention: Mistral, Qwen2 and Qwen3."""

from dataclasses import replace
from typing import Any

from bridge.models.language.architecture import ATTENTION, MLP, Architecture, Attention, Mlp
from bridge.models.language.families import Family, require, rope_of

NAMES: dict[str, str | tuple[str, ...]] = {
    "embedding.word_embeddings": "model.embed_tokens",
    "input_layernorm": "input_layernorm",
    "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.linear_fc2": "mlp.down_proj",
    "decoder.final_norm": "model.norm",
    "output_layer": "lm_head",
}


def llama_like(config: Any, **attention: Any) -> Architecture:
    """The architecture of a model with Llama's config keys. `attention` sets further fields of its `Attention`."""
    require(config, "hidden_act", "silu", "swish")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = rope_of(config, head_size)
    return Architecture(
        blocks=(ATTENTION + MLP,) * config.num_hidden_layers,
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        tied_embeddings=config.tie_word_embeddings,
        norm_eps=config.rms_norm_eps,
        attention=Attention(config.num_attention_heads, config.num_key_value_heads, head_size, rope, **attention),
        mlp=Mlp(config.intermediate_size),
    )


def biases(config: Any) -> dict[str, bool]:
    """The arguments of `llama_like` for a config whose `attention_bias` covers all four projections."""
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def window_everywhere(config: Any) -> dict[int, int]:
    """The `windows` of a config whose `sliding_window` applies to every block."""
    return dict.fromkeys(range(config.num_hidden_layers), config.sliding_window) if config.sliding_window else {}


def _window_by_layer(config: Any) -> dict[int, int]:
    return {
        block: config.sliding_window for block, kind in enumerate(config.layer_types) if kind == "sliding_attention"
    }


def _llama(config: Any) -> Architecture:
    return replace(llama_like(config, **biases(config)), mlp=Mlp(config.intermediate_size, bias=config.mlp_bias))


def _mistral(config: Any) -> Architecture:
    return llama_like(config, windows=window_everywhere(config))


def _qwen2(config: Any) -> Architecture:
    return llama_like(config, qkv_bias=True, windows=_window_by_layer(config))


def _qwen3(config: Any) -> Architecture:
    return llama_like(config, qk_norm=True, windows=_window_by_layer(config), **biases(config))


LLAMA = Family(_llama, NAMES)
MISTRAL = Family(_mistral, NAMES)
QWEN2 = Family(_qwen2, NAMES)
QWEN3 = Family(_qwen3, NAMES)
