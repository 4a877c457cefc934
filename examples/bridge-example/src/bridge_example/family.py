"""Phi-3 is Llama with its projections stored fused."""

from typing import Any

from bridge.models.language.architecture import Architecture
from bridge.models.language.families import Family, require
from bridge.models.language.families.llama import NAMES, llama_like, window_everywhere


def architecture(config: Any) -> Architecture:
    require(config, "resid_pdrop", 0)
    require(config, "embd_pdrop", 0)
    return llama_like(config, windows=window_everywhere(config))


FUSED = {"self_attention.linear_qkv": "self_attn.qkv_proj", "mlp.linear_fc1": "mlp.gate_up_proj"}
PHI3 = Family(architecture, NAMES | FUSED)
