"""Attention as one torch operator, which chooses its kernel when it runs.

A compiled block sees the operator and not what it does. So the lengths of a pack's segments, which decide the kernel
and its launch, never enter a graph.
"""

from typing import Any

import torch
from torch import Tensor

from bridge.nn.attention_problem import Attended, AttentionKernel, AttentionProblem
from bridge.nn.cpu_attention import CpuAttention, has_cpu_kernel
from bridge.nn.gpu_attention import gpu_kernel_for, has_gpu_kernel
from bridge.nn.recomputation import kept_attention
from bridge.nn.scoring import add_sinks, sink_gradient
from bridge.nn.segments import lengths_of
from bridge.nn.tiled_attention import TiledAttention


def _kernel_for(query: Tensor, key: Tensor, problem: AttentionProblem) -> AttentionKernel:
    if has_gpu_kernel(query, problem):
        return gpu_kernel_for(query, key, problem)
    return CpuAttention() if has_cpu_kernel(query.device) else TiledAttention()


def _problem(
    query: Tensor,
    boundaries: Tensor,
    key_boundaries: Tensor,
    host_boundaries: Tensor,
    host_key_boundaries: Tensor,
    causal: bool,
    window: int | None,
    scale: float | None,
    soft_cap: float | None,
) -> AttentionProblem:
    lengths = lengths_of(host_boundaries)
    key_lengths = lengths_of(host_key_boundaries)
    if scale is None:
        scale = query.shape[-1] ** -0.5
    return AttentionProblem(lengths, key_lengths, boundaries, key_boundaries, causal, window, scale, soft_cap)


def _require_sound(problem: AttentionProblem, query: Tensor, key: Tensor, value: Tensor) -> None:
    """The kernels take their shapes on trust."""
    if not problem.causal and problem.window is not None:
        raise ValueError("a window needs causal attention")
    pairs = list(zip(problem.lengths, problem.key_lengths, strict=True))
    if problem.causal and any(queries > keys for queries, keys in pairs):
        raise ValueError("causal queries are the last of their keys, so there cannot be more of them")
    has_all_tokens = len(query) == sum(problem.lengths) and len(key) == sum(problem.key_lengths)
    has_matching_heads = query.shape[1] % key.shape[1] == 0 and query.shape[2] == key.shape[2]
    if not (has_all_tokens and has_matching_heads and value.shape == key.shape):
        raise ValueError(f"queries {query.shape}, keys {key.shape} and values {value.shape} do not fit their segments")


@torch.library.custom_op("bridge::attention", mutates_args=())
def attention_operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    boundaries: Tensor,
    key_boundaries: Tensor,
    host_boundaries: Tensor,
    host_key_boundaries: Tensor,
    causal: bool,
    window: int | None,
    scale: float | None,
    soft_cap: float | None,
) -> tuple[Tensor, Tensor]:
    """The two fields of `Attended`."""
    segments = boundaries, key_boundaries, host_boundaries, host_key_boundaries
    problem = _problem(query, *segments, causal, window, scale, soft_cap)
    _require_sound(problem, query, key, value)

    def run_kernel() -> tuple[Tensor, Tensor]:
        output, log_total = _kernel_for(query, key, problem).forward(query, key, value, problem)
        if sinks is not None:
            output, log_total = add_sinks(output, log_total, sinks)
        return output.contiguous(), log_total.contiguous()

    kept = kept_attention.get()
    output, log_total = run_kernel() if kept is None else kept.run(run_kernel)
    return output, log_total


@torch.library.custom_op("bridge::attention_backward", mutates_args=())
def _backward_operator(
    grad: Tensor,
    output: Tensor,
    log_total: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    boundaries: Tensor,
    key_boundaries: Tensor,
    host_boundaries: Tensor,
    host_key_boundaries: Tensor,
    causal: bool,
    window: int | None,
    scale: float | None,
    soft_cap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    segments = boundaries, key_boundaries, host_boundaries, host_key_boundaries
    problem = _problem(query, *segments, causal, window, scale, soft_cap)
    kernel = _kernel_for(query, key, problem)
    grad_query, grad_key, grad_value = kernel.backward(grad, query, key, value, Attended(output, log_total), problem)
    return grad_query.contiguous(), grad_key.contiguous(), grad_value.contiguous()


@attention_operator.register_fake
def _result_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


@_backward_operator.register_fake
def _gradient_shapes(
    grad: Tensor, output: Tensor, log_total: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, causal, window, scale, soft_cap = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.settings = causal, window, scale, soft_cap
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    output, log_total, query, key, value, sinks, *segments = ctx.saved_tensors
    if grad is None:
        grad = torch.zeros_like(output)
    gradients = _backward_operator(grad, output, log_total, query, key, value, *segments, *ctx.settings)
    grad_sinks = None if sinks is None else sink_gradient(grad, output, log_total, sinks)
    without_gradient = [None] * (len(segments) + len(ctx.settings))
    return *gradients, grad_sinks, *without_gradient


attention_operator.register_autograd(_gradients, setup_context=_save)
