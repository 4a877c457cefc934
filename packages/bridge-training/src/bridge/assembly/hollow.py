"""Constructs a model whose matrices take no memory yet, for those that no device could hold in full.

A hollow parameter keeps its shape, type, device and identity, which one on torch's meta device would not.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_is_hollowing = ContextVar("is_hollowing", default=False)


def _hollow_out(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    if _is_hollowing.get() and parameter is not None and parameter.ndim > 1 and not parameter.is_meta:
        parameter.data = parameter.new_zeros(()).expand(parameter.shape)


class _SkippingWrites(TorchDispatchMode):
    """Some constructors draw starting values, which a hollow parameter has no room for."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        writes_values = operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags
        if writes_values and args and isinstance(args[0], Tensor) and is_hollow(args[0]):
            return args[0]
        return operation(*args, **(kwargs or {}))


@contextmanager
def hollow_parameters(enabled: bool) -> Iterator[None]:
    """A `construct` that gives parameters their values does so inside `hollow_parameters(False)`."""
    token = _is_hollowing.set(enabled)
    try:
        hook = nn.modules.module.register_module_parameter_registration_hook(_hollow_out)
        with hook, _SkippingWrites() if enabled else nullcontext():
            yield
    finally:
        _is_hollowing.reset(token)


def is_hollow(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())


def allocate(tensor: Tensor, device: torch.device) -> None:
    tensor.data = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
