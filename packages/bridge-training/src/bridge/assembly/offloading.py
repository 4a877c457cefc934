"""`model.offload`: what the backward pass will need waits in host memory, and so does a frozen embedding."""

import weakref
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from bridge.nn.recomputation import Kept, keep_in_place


def host_tensor_like(tensor: Tensor) -> Tensor:
    """On a CPU this is one more copy in the same memory, which lets the rest be tested there."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)


class _Parked:
    """On a GPU, copies run on a stream of their own beside the blocks' work."""

    def __init__(self, tensor: Tensor, stream: torch.cuda.Stream | None, earlier: "_Parked | None") -> None:
        self._device = tensor.device
        self._stream = stream
        self._earlier = None if earlier is None else weakref.ref(earlier)
        self._fetched: Tensor | None = None
        self._on_host = host_tensor_like(tensor)
        self._copy(self._on_host, tensor.detach())

    def _copy(self, target: Tensor, source: Tensor) -> None:
        if self._stream is None:
            target.copy_(source)
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        (source if source.is_cuda else target).record_stream(self._stream)

    def _fetch(self) -> Tensor:
        if self._fetched is None:
            self._fetched = torch.empty(self._on_host.shape, dtype=self._on_host.dtype, device=self._device)
            self._copy(self._fetched, self._on_host)
        return self._fetched

    def __call__(self) -> Tensor:
        tensor = self._fetch()
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
        earlier = None if self._earlier is None else self._earlier()
        if earlier is not None:  # the backward pass will ask for it next
            earlier._fetch()
        return tensor


class HostMemory:
    def __init__(self) -> None:
        self._latest: weakref.ref[_Parked] | None = None

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def park(self, tensor: Tensor) -> Kept:
        if tensor.ndim < 2:  # such as a kernel's boundaries and random state
            return keep_in_place(tensor)
        stream = self._stream if tensor.is_cuda else None
        if stream is not None:
            torch.cuda.current_stream().wait_stream(stream)  # or the blocks could outrun the copies and fill the GPU
        parked = _Parked(tensor, stream, None if self._latest is None else self._latest())
        self._latest = weakref.ref(parked)
        return parked

    def parking(self) -> AbstractContextManager[Any]:
        """For a block's inputs. Those without a gradient, such as positions, are shared by all blocks and stay."""

        def pack(tensor: Tensor) -> Kept:
            return self.park(tensor) if tensor.requires_grad else keep_in_place(tensor)

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept())


def keep_on_host(embedding: nn.Module) -> None:
    """Tokens go to the table, and their rows come back. It stops being a parameter, as those tell a model's device."""
    weight = embedding.get_parameter("weight")
    device = weight.device
    table = host_tensor_like(weight).copy_(weight.detach())
    del embedding.weight
    embedding.weight = table
    weight.data = weight.new_empty(0)
    embedding.register_forward_pre_hook(lambda _, inputs: (inputs[0].cpu(), *inputs[1:]))
    embedding.register_forward_hook(lambda _, inputs, rows: rows.to(device))
