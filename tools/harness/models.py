"""Settings for a toy model of each family, chosen to exercise its options."""

from typing import Any

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.05}

MAPPED: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "vocab_size": 1001, "head_dim": 24},
    "llama-linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "llama-llama3": {"rope_parameters": _LLAMA3, "max_position_embeddings": 256},
    "llama-yarn": {"rope_parameters": _YARN, "max_position_embeddings": 256},
    "mistral": {"sliding_window": 20, "num_key_value_heads": 1},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True, "vocab_size": 1001},
    "qwen3_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [1],
        "vocab_size": 1001,
        **_EXPERTS,
    },
    "mixtral": {"num_local_experts": 4, "vocab_size": 1001, **_EXPERTS},
    "nemotron_h": {
        "num_hidden_layers": None,
        "hybrid_override_pattern": "ME*-M",
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "time_step_min": 1e-6,  # transformers 5.17 also clamps to this, which later versions do not
        "time_step_floor": 0.01,
        "ssm_state_size": 8,
        "n_routed_experts": 8,
        "n_group": 2,
        "routed_scaling_factor": 1.5,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 32,
        "vocab_size": 1001,
    },
}
WRAPPED: dict[str, dict[str, Any]] = {
    "gpt2": {"intermediate_size": None, "num_key_value_heads": None},
    "gemma2": {"head_dim": 16, "sliding_window": 20, "final_logit_softcapping": 3.0},
    "gemma3_text": {"head_dim": 16},
    "phi": {},
}
