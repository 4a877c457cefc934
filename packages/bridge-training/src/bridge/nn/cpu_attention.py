"""Attention as one C++ kernel for each pass, for compiled runs on a CPU.

Scores stay in a core's cache, and threads share out whole segments rather than meet after every small product.
"""

import ctypes
import functools
import math
from importlib import resources
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bridge.nn.attention_problem import Attended, AttentionProblem, Gradients
from bridge.nn.compiling import are_kernels_compiled

# Each thread on one segment and key head needs its own copy of the keys' and values' gradients.
_MOST_COPIES = 8
_SIZES = "key_heads", "group", "size", "key_tokens", "padded_size", "causal", "window"
_TENSORS = "query", "key", "value", "output", "log_total", "grad_output", "grad_query", "grad_key", "grad_value"


class _Arguments(ctypes.Structure):
    """`Problem` in cpu_attention.cpp."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _SIZES),
        ("scale", ctypes.c_float),
        ("soft_cap", ctypes.c_float),
        *((name, ctypes.c_void_p) for name in _TENSORS),
    )


class _Task(NamedTuple):
    """`Task` in cpu_attention.cpp."""

    start: int
    length: int
    key_start: int
    key_length: int
    key_head: int
    copy: int
    copies: int


def has_cpu_kernel(device: torch.device) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and is_x86 and are_kernels_compiled()


@functools.cache
def _library() -> Any:
    """Built with the compiler, flags and cache of `torch.compile`."""
    from torch._inductor.codecache import CppCodeCache

    return CppCodeCache.load(resources.files("bridge.nn").joinpath("cpu_attention.cpp").read_text())


@functools.lru_cache(16)  # every layer of a pack asks
def _tasks(lengths: tuple[int, ...], key_lengths: tuple[int, ...], key_heads: int, threads: int) -> Tensor:
    """The kernel's `Task`s, largest first. A segment is divided if it would keep one thread busy after the rest."""
    work = [length * keys for length, keys in zip(lengths, key_lengths, strict=True)]
    most = max(sum(work) * key_heads, 1) / (4 * threads - 3)
    tasks = []
    start = 0
    key_start = 0
    for length, keys in zip(lengths, key_lengths, strict=True):
        copies = min(max(math.ceil(length * keys / most), 1), _MOST_COPIES)
        for head, copy in product(range(key_heads), range(copies)):
            tasks.append(_Task(start, length, key_start, keys, head, copy, copies))
        start += length
        key_start += keys
    tasks.sort(key=lambda task: -task.length * task.key_length / task.copies)
    return torch.tensor(tasks, dtype=torch.int64, device="cpu")


def _tasks_for(problem: AttentionProblem, key: Tensor) -> Tensor:
    return _tasks(problem.lengths, problem.key_lengths, key.shape[1], torch.get_num_threads())


def _padded_size(head_size: int) -> int:
    panel: int = _library().panel_width()
    return math.ceil(head_size / panel) * panel


def _run(problem: AttentionProblem, query: Tensor, key: Tensor, value: Tensor, **further: Tensor) -> None:
    key_tokens, key_heads, size = key.shape
    tensors = {"query": query, "key": key.transpose(0, 1), "value": value.transpose(0, 1), **further}
    wide = {name: tensor.contiguous().float() for name, tensor in tensors.items()}
    arguments = _Arguments(
        key_heads=key_heads,
        group=query.shape[1] // key_heads,
        size=size,
        key_tokens=key_tokens,
        padded_size=_padded_size(size),
        causal=problem.causal,
        window=min(problem.window or 0, key_tokens),
        scale=problem.scale,
        soft_cap=problem.soft_cap or 0.0,
        **{name: tensor.data_ptr() for name, tensor in wide.items()},
    )
    tasks = _tasks_for(problem, key)
    address = ctypes.c_void_p(tasks.data_ptr())
    _library().attend(ctypes.byref(arguments), address, ctypes.c_int64(len(tasks)), torch.get_num_threads())


class CpuAttention:
    def forward(self, query: Tensor, key: Tensor, value: Tensor, problem: AttentionProblem) -> Attended:
        output = query.new_empty(query.shape, dtype=torch.float32)
        log_total = query.new_empty(query.shape[:2], dtype=torch.float32)
        _run(problem, query, key, value, output=output, log_total=log_total)
        return Attended(output.to(query.dtype), log_total)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, attended: Attended, problem: AttentionProblem
    ) -> Gradients:
        key_tokens, key_heads, size = key.shape
        copies = int(_tasks_for(problem, key)[:, -1].max())
        grad_query = query.new_empty(query.shape, dtype=torch.float32)
        grad_key = grad_query.new_zeros(copies, key_heads, key_tokens, _padded_size(size))
        grad_value = torch.zeros_like(grad_key)
        gradients = {"grad_output": grad, "grad_query": grad_query, "grad_key": grad_key, "grad_value": grad_value}
        _run(problem, query, key, value, **attended._asdict(), **gradients)

        def by_token(by_copy: Tensor) -> Tensor:
            total = by_copy.sum(0) if copies > 1 else by_copy[0]
            return total[..., :size].transpose(0, 1).contiguous().to(key.dtype)

        return grad_query.to(query.dtype), by_token(grad_key), by_token(grad_value)
