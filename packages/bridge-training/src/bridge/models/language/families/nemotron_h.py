"""Nemotron-H: each layer is one of Mamba-2, attention without positions, a squared-ReLU MLP, or experts."""

from typing import Any

from bridge.models.language.architecture import ATTENTION, MAMBA, MLP, MOE, Architecture, Attention, Mamba, Mlp, Moe
from bridge.models.language.families import Family, require

# transformers has used two names for each of the first two.
_SYMBOLS = {
    **dict.fromkeys(("linear_attention", "mamba"), MAMBA),
    **dict.fromkeys(("full_attention", "attention"), ATTENTION),
    "mlp": MLP,
    "moe": MOE,
}


def _architecture(config: Any) -> Architecture:
    require(config, "mlp_hidden_act", "relu2")
    require(config, "mamba_hidden_act", "silu", "swish")
    require(config, "attention_bias", False)
    return Architecture(
        blocks=tuple(_SYMBOLS[kind] for kind in config.layers_block_type),
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        tied_embeddings=config.tie_word_embeddings,
        norm_eps=config.layer_norm_epsilon,
        attention=Attention(config.num_attention_heads, config.num_key_value_heads, config.head_dim, rope=None),
        mlp=Mlp(config.intermediate_size, "squared_relu", config.mlp_bias),
        moe=Moe(
            experts=config.n_routed_experts,
            active=config.num_experts_per_tok,
            expert=Mlp(config.moe_intermediate_size, "squared_relu"),
            shared=Mlp(config.moe_shared_expert_intermediate_size, "squared_relu", config.mlp_bias),
            scores="biased_sigmoid",
            normalise=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            groups=config.n_group,
            active_groups=config.topk_group,
            latent_size=config.moe_latent_size,
            latent_bias=config.mlp_bias,
        ),
        mamba=Mamba(
            heads=config.mamba_num_heads,
            head_size=config.mamba_head_dim,
            groups=config.n_groups,
            state_size=config.ssm_state_size,
            convolution_width=config.conv_kernel,
            convolution_bias=config.use_conv_bias,
            bias=config.use_bias,
            step_limits=tuple(config.time_step_limit),
        ),
    )


NEMOTRON_H = Family(
    _architecture,
    {
        "embedding.word_embeddings": "backbone.embeddings",
        **dict.fromkeys(("norm", "input_layernorm", "pre_mlp_layernorm"), "norm"),
        "self_attention.linear_qkv": ("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        "self_attention.linear_proj": "mixer.o_proj",
        "mlp.linear_fc1": "mixer.up_proj",
        "mlp.linear_fc2": "mixer.down_proj",
        "mlp.router": "mixer.gate",
        "mlp.router.expert_bias": "mixer.gate.e_score_correction_bias",
        "mlp.experts.linear_fc1": "mixer.experts.{expert}.up_proj",
        "mlp.experts.linear_fc2": "mixer.experts.{expert}.down_proj",
        "mlp.to_latent": "mixer.fc1_latent_proj",
        "mlp.from_latent": "mixer.fc2_latent_proj",
        "mlp.shared_experts.linear_fc1": "mixer.shared_experts.up_proj",
        "mlp.shared_experts.linear_fc2": "mixer.shared_experts.down_proj",
        **{name: name for name in ("mixer", "mixer.in_proj", "mixer.conv1d", "mixer.norm", "mixer.out_proj")},
        "decoder.final_norm": "backbone.norm_f",
        "output_layer": "lm_head",
    },
    layers="backbone.layers",
    loaded_prefix=("backbone.", "model."),
    fp32_suffixes=("A_log", ".D", "dt_bias", "gate.weight", "e_score_correction_bias"),
    draft_prefix="mtp.",
)
