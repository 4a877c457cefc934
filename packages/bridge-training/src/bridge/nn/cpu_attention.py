"""Attention as one C++ kernel for each pass, for compiled runs on a CPU.

Scores stay in a core's cache, and threads share out whole segments rather than meet after every small product.
"""

import ctypes
import functools
import math
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from bridge.nn.compiling import are_kernels_compiled
from bridge.nn.scoring import PLAIN, Scoring, add_sinks, sink_gradient
from bridge.nn.segments import Segments

# Each thread on one segment and key head needs its own copy of the keys' and values' gradients.
_MOST_COPIES = 8
_SIZES = "key_heads", "group", "size", "key_tokens", "padded_size", "causal", "window"
_TENSORS = "query", "key", "value", "output", "log_total", "grad_output", "grad_query", "grad_key", "grad_value"


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in _SIZES),
        ("scale", ctypes.c_float),
        ("soft_cap", ctypes.c_float),
        *((name, ctypes.c_void_p) for name in _TENSORS),
    )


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
    tasks, start, key_start = [], 0, 0
    for length, keys in zip(lengths, key_lengths, strict=True):
        copies = min(max(math.ceil(length * keys / most), 1), _MOST_COPIES)
        tasks += [(start, length, key_start, keys, h, copy, copies) for h in range(key_heads) for copy in range(copies)]
        start, key_start = start + length, key_start + keys
    return torch.tensor(sorted(tasks, key=lambda task: -task[1] * task[3] / task[-1]), dtype=torch.int64, device="cpu")


def _run(tasks: Tensor, settings: dict[str, float], **tensors: Tensor) -> None:
    tensors |= {name: tensors[name].transpose(0, 1) for name in ("key", "value")}
    wide = {name: tensor.contiguous().float() for name, tensor in tensors.items()}
    problem = _Problem(**settings, **{name: tensor.data_ptr() for name, tensor in wide.items()})
    listed = ctypes.c_void_p(tasks.data_ptr()), ctypes.c_int64(len(tasks))
    _library().attend(ctypes.byref(problem), *listed, torch.get_num_threads())


class _CpuAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        tasks: Tensor,
        settings: dict[str, float],
    ) -> Tensor:
        output, log_total = (query.new_empty(shape, dtype=torch.float32) for shape in (query.shape, query.shape[:2]))
        _run(tasks, settings, query=query, key=key, value=value, output=output, log_total=log_total)
        if sinks is not None:
            output, log_total = add_sinks(output, log_total, sinks)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_total, sinks)
        ctx.tasks, ctx.settings = tasks, settings
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, sinks = ctx.saved_tensors
        saved = dict(zip(_TENSORS, tensors, strict=False))
        query, (key_tokens, key_heads, size) = saved["query"], saved["key"].shape
        shape = int(ctx.tasks[:, -1].max()), key_heads, key_tokens, ctx.settings["padded_size"]
        grad_query = query.new_empty(query.shape, dtype=torch.float32)
        by_copy = {name: grad_query.new_zeros(shape) for name in ("grad_key", "grad_value")}
        _run(ctx.tasks, ctx.settings, **saved, grad_output=grad_output, grad_query=grad_query, **by_copy)
        summed = (grad.sum(0) if len(grad) > 1 else grad[0] for grad in by_copy.values())
        grad_key, grad_value = (grad[..., :size].transpose(0, 1).contiguous().to(query.dtype) for grad in summed)
        grad_sinks = None if sinks is None else sink_gradient(grad_output, saved["output"], saved["log_total"], sinks)
        return grad_query.to(query.dtype), grad_key, grad_value, grad_sinks, None, None


def cpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    keys: Segments,
    causal: bool,
    window: int | None,
    scoring: Scoring = PLAIN,
) -> Tensor:
    (key_tokens, key_heads, size), panel = key.shape, _library().panel_width()
    group = query.shape[1] // key_heads
    # The kernel takes the shapes on trust.
    fits = query.shape == (sum(segments.lengths), key_heads * group, size) and key_tokens == sum(keys.lengths)
    if not fits or value.shape != key.shape:
        raise ValueError(f"queries {query.shape}, keys {key.shape} and values {value.shape} do not fit their segments")
    sizes = key_heads, group, size, key_tokens, -(-size // panel) * panel, causal, min(window or 0, key_tokens)
    tasks = _tasks(segments.lengths, keys.lengths, key_heads, torch.get_num_threads())
    settings: dict[str, float] = dict(zip(_SIZES, sizes, strict=True))
    settings |= {"scale": scoring.scale_for(query), "soft_cap": scoring.soft_cap or 0.0}
    return _CpuAttention.apply(query, key, value, scoring.sinks, tasks, settings)
