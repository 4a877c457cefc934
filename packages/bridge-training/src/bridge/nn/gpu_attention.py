"""Attention by torch's two variable-length kernels, for bf16 on GPUs from Ampere on. Both take grouped heads.

FlashAttention-2 takes every problem. cuDNN is reported to be about twice as fast on long rows, but builds a plan for
each shape that it meets. So it gets long rows only, and their shapes are rounded up to a few sizes.
"""

import functools
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.torch_version import TorchVersion

from bridge.nn.attention_problem import Attended, AttentionKernel, AttentionProblem, Gradients
from bridge.nn.kernel_checks import is_allowed, require_agreement, small_inputs, trying
from bridge.nn.segments import Segments
from bridge.nn.tiled_attention import TiledAttention

_FLASH_HEAD_SIZE = 256
_CUDNN_HEAD_SIZE = 128
_CUDNN_FROM_KEYS = 2048
"""The keys of the average query's segment. Below this, attention is a small part of a step."""
_CUDNN_TOO_FEW_QUERIES = 128
_CUDNN_FROM_VERSION = 91800
_CUDNN_FROM_TORCH = "2.16"
_HOPPER_AND_BLACKWELL = (9, 10)
_UNLIMITED = -1
_NO_DROPOUT = 0.0


def _unused_random_state(like: Tensor) -> Tensor:
    return like.new_empty(2, dtype=torch.uint64)


class FlashAttention:
    def _arguments(self, problem: AttentionProblem) -> tuple[Tensor, Tensor, int, int, float, bool]:
        longest = max(problem.lengths)
        most_keys = max(problem.key_lengths)
        return problem.boundaries, problem.key_boundaries, longest, most_keys, _NO_DROPOUT, problem.causal

    def _options(self, problem: AttentionProblem) -> dict[str, float]:
        earlier = problem.window - 1 if problem.window else _UNLIMITED
        later = 0 if problem.causal else _UNLIMITED
        return {"scale": problem.scale, "window_size_left": earlier, "window_size_right": later}

    def forward(self, query: Tensor, key: Tensor, value: Tensor, problem: AttentionProblem) -> Attended:
        inputs = map(_with_adjacent_channels, (query, key, value))
        output, log_total_by_head, *_ = torch.ops.aten._flash_attention_forward(
            *inputs, *self._arguments(problem), return_debug_mask=False, **self._options(problem)
        )
        return Attended(output, log_total_by_head.T)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, attended: Attended, problem: AttentionProblem
    ) -> Gradients:
        inputs = map(_with_adjacent_channels, (grad, query, key, value, attended.output))
        log_total_by_head = attended.log_total.T.contiguous()
        random_state = _unused_random_state(query)
        gradients: Gradients = torch.ops.aten._flash_attention_backward(
            *inputs, log_total_by_head, *self._arguments(problem), random_state, random_state, **self._options(problem)
        )
        return gradients


def _with_adjacent_channels(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _padded_tokens(x: Tensor) -> Tensor:
    """With zeros, up to one of four lengths in each doubling."""
    step = max(_next_power_of_two(len(x)) // 8, 1)
    padding = -len(x) % step
    return torch.cat([x, x.new_zeros(padding, *x.shape[1:])]) if padding else x.contiguous()


def _padded_boundaries(boundaries: Tensor, tokens: int) -> Tensor:
    """With empty segments, up to a power of two."""
    segments = len(boundaries) - 1
    return F.pad(boundaries, (0, _next_power_of_two(segments) - segments), value=tokens)


class CudnnAttention:
    """Tokens past the last boundary belong to no segment, so padding costs a copy and no attention."""

    def _extent(self, problem: AttentionProblem) -> tuple[Tensor, Tensor, int, int]:
        boundaries = _padded_boundaries(problem.boundaries, sum(problem.lengths))
        key_boundaries = _padded_boundaries(problem.key_boundaries, sum(problem.key_lengths))
        longest = _next_power_of_two(max(problem.lengths))
        most_keys = _next_power_of_two(max(problem.key_lengths))
        return boundaries, key_boundaries, longest, most_keys

    def forward(self, query: Tensor, key: Tensor, value: Tensor, problem: AttentionProblem) -> Attended:
        output, log_total_by_head, *_ = torch.ops.aten._cudnn_attention_forward(
            *map(_padded_tokens, (query, key, value)),
            None,  # no bias
            *self._extent(problem),
            compute_log_sumexp=True,
            is_causal=problem.causal,
            scale=problem.scale,
        )
        tokens = len(query)
        return Attended(output.narrow(0, 0, tokens), log_total_by_head.T.narrow(0, 0, tokens))

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, attended: Attended, problem: AttentionProblem
    ) -> Gradients:
        log_total_by_head = _padded_tokens(attended.log_total).T.contiguous()
        random_state = _unused_random_state(query)
        grad_query, grad_key, grad_value = torch.ops.aten._cudnn_attention_backward(
            *map(_padded_tokens, (grad, query, key, value, attended.output)),
            log_total_by_head,
            random_state,
            random_state,
            None,  # no bias
            *self._extent(problem),
            _NO_DROPOUT,
            problem.causal,
            scale=problem.scale,
        )
        return grad_query.narrow(0, 0, len(query)), grad_key.narrow(0, 0, len(key)), grad_value.narrow(0, 0, len(key))


@functools.cache
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


@functools.cache
def _has_cudnn_kernel(device: torch.device) -> bool:
    if torch.version.hip or TorchVersion(torch.__version__) < _CUDNN_FROM_TORCH:
        return False
    is_recent = (torch.backends.cudnn.version() or 0) >= _CUDNN_FROM_VERSION
    return is_recent and _generation(device) in _HOPPER_AND_BLACKWELL


def has_gpu_kernel(query: Tensor, problem: AttentionProblem) -> bool:
    if not query.is_cuda or query.dtype == torch.float32 or problem.soft_cap is not None:
        return False
    size = query.shape[-1]
    return is_allowed("attention") and size % 8 == 0 and size <= _FLASH_HEAD_SIZE and _generation(query.device) >= 8


def _can_use_cudnn(query: Tensor, problem: AttentionProblem) -> bool:
    is_plain = problem.window is None and query.shape[-1] <= _CUDNN_HEAD_SIZE
    return is_plain and is_allowed("cudnn") and _has_cudnn_kernel(query.device)


def suits_cudnn(problem: AttentionProblem) -> bool:
    """Whether the rows are long. The choice follows from the pack alone, so a resumed run repeats it."""
    if problem.causal and problem.lengths != problem.key_lengths:
        return False  # cuDNN would put the queries first among their keys
    pairs = sum(queries * keys for queries, keys in zip(problem.lengths, problem.key_lengths, strict=True))
    return pairs >= _CUDNN_FROM_KEYS * sum(problem.lengths) and max(problem.lengths) > _CUDNN_TOO_FEW_QUERIES


def compare_with_plain_form(kernel: AttentionKernel, query: Tensor, key: Tensor, like: AttentionProblem) -> None:
    """Runs both passes on a small pack with the heads and the options of a real call."""
    is_cudnn = isinstance(kernel, CudnnAttention)
    segments = Segments.of([150, 1, 66]).to(query.device)
    keys = segments if is_cudnn and like.causal else Segments.of([150, 9, 130]).to(query.device)
    problem = replace(
        like,
        lengths=segments.lengths,
        key_lengths=keys.lengths,
        boundaries=segments.boundaries,
        key_boundaries=keys.boundaries,
        window=like.window and min(like.window, 40),
        scale=query.shape[-1] ** -0.5,
    )
    query_shape = (sum(segments.lengths), *query.shape[1:])
    key_shape = (sum(keys.lengths), *key.shape[1:])
    grad, *inputs = small_inputs(query.device, query.dtype, query_shape, query_shape, key_shape, key_shape)

    def both_passes(candidate: AttentionKernel) -> list[Tensor]:
        small_query, small_key, small_value = inputs
        attended = candidate.forward(small_query, small_key, small_value, problem)
        return [*attended, *candidate.backward(grad, small_query, small_key, small_value, attended, problem)]

    name = "cuDNN's attention" if is_cudnn else "flash attention"
    remedy = "model.plain_kernels=cudnn" if is_cudnn else "model.plain_kernels=attention"
    with trying(name, remedy):
        fast = both_passes(kernel)
    require_agreement(name, fast, both_passes(TiledAttention()), remedy)


_compared: set[tuple[object, ...]] = set()


def gpu_kernel_for(query: Tensor, key: Tensor, problem: AttentionProblem) -> AttentionKernel:
    """A layer's first call compares every kernel that it may use, even if only a later pack will have long rows."""
    kernels: list[AttentionKernel] = [FlashAttention()]
    if _can_use_cudnn(query, problem):
        kernels.append(CudnnAttention())
    kind = (query.device, query.dtype, query.shape[1:], key.shape[1], problem.causal, problem.window, len(kernels))
    if kind not in _compared:
        for kernel in kernels:
            compare_with_plain_form(kernel, query, key, problem)
        _compared.add(kind)
    return kernels[-1] if suits_cudnn(problem) else kernels[0]
