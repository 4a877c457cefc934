"""What every task needs to put a model on Megatron."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from bridge.nn.pieces import Layout, Shape
from bridge.training.config import ConfigContainer
from bridge.training.runtime.distributed import Runtime


def megatron_config(config: ConfigContainer, runtime: Runtime, **changes: Any) -> TransformerConfig:
    """The config that Megatron's schedules, buffers and linear layers read. It holds no real shapes."""
    parallel = config.parallel
    settings: dict[str, Any] = {
        "num_layers": 1,
        "hidden_size": 1,
        "num_attention_heads": parallel.tensor,
        "moe_token_dispatcher_type": "alltoall",
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "perform_initialization": False,
        "bf16": runtime.dtype == torch.bfloat16,
        "params_dtype": runtime.dtype,
        "pipeline_dtype": runtime.dtype,
        "tensor_model_parallel_size": parallel.tensor,
        "sequence_parallel": parallel.tensor > 1,
        "pipeline_model_parallel_size": parallel.pipeline,
        "context_parallel_size": parallel.context,
        "expert_model_parallel_size": parallel.expert,
        "expert_tensor_parallel_size": 1,
        "variable_seq_lengths": True,
        "batch_p2p_sync": False,
        "calculate_per_token_loss": True,
    }
    if config.model.uses_engine_fp8:
        settings |= {"fp8": "hybrid", "fp8_recipe": config.model.fp8}
    return TransformerConfig(**settings | changes)


def all_shapes(layout: Layout, runtime: Runtime) -> dict[str, Shape]:
    """The shape of every tensor of the whole model, gathered from all pipeline stages and experts."""
    own = {piece.name: piece.full_shape for pieces in layout.values() for piece in pieces}
    return {name: shape for shapes in runtime.gather(own) for name, shape in shapes.items()}
