"""Mixtral and Qwen3-MoE: Llama's attention with routed experts."""

from dataclasses import replace
from typing import Any

from bridge.models.language.architecture import ATTENTION, MLP, MOE, Architecture, Mlp, Moe
from bridge.models.language.families import Family
from bridge.models.language.families.llama import NAMES, biases, llama_like, window_everywhere


def _routing(config: Any, width: int, normalise: bool) -> Moe:
    return Moe(
        experts=config.num_local_experts,
        active=config.num_experts_per_tok,
        expert=Mlp(width),
        normalise=normalise,
        balance_weight=config.router_aux_loss_coef,
    )


def _mixtral(config: Any) -> Architecture:
    return replace(
        llama_like(config, windows=window_everywhere(config)),
        blocks=(ATTENTION + MOE,) * config.num_hidden_layers,
        moe=_routing(config, config.intermediate_size, normalise=True),
    )


def _qwen3_moe(config: Any) -> Architecture:
    def is_routed(block: int) -> bool:
        return block not in config.mlp_only_layers and (block + 1) % config.decoder_sparse_step == 0

    return replace(
        llama_like(config, qk_norm=True, windows=window_everywhere(config), **biases(config)),
        blocks=tuple(ATTENTION + (MOE if is_routed(block) else MLP) for block in range(config.num_hidden_layers)),
        moe=_routing(config, config.moe_intermediate_size, config.norm_topk_prob),
    )


MIXTRAL = Family(
    _mixtral,
    {
        **NAMES,
        "mlp.router": "block_sparse_moe.gate",
        "mlp.experts.linear_fc1": ("block_sparse_moe.experts.{expert}.w1", "block_sparse_moe.experts.{expert}.w3"),
        "mlp.experts.linear_fc2": "block_sparse_moe.experts.{expert}.w2",
    },
)
QWEN3_MOE = Family(
    _qwen3_moe,
    {
        **NAMES,
        "mlp.router": "mlp.gate",
        "mlp.experts.linear_fc1": ("mlp.experts.{expert}.gate_proj", "mlp.experts.{expert}.up_proj"),
        "mlp.experts.linear_fc2": "mlp.experts.{expert}.down_proj",
    },
)
