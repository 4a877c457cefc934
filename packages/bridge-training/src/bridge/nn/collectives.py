"""The communication inside a block, by torch's functional collectives, which a compiled graph can hold.

Each `start_` function returns at once. Its result may be read only after `finish`, and other work can go between.
"""

from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

_operators = torch.ops._c10d_functional


class GroupHandle(NamedTuple):
    """A process group, as plain values."""

    name: str
    size: int

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> Self:
        return cls(group.group_name, group.size())


def start_gathering(x: Tensor, peers: GroupHandle) -> Tensor:
    """All-gather: joins every rank's tensor along the first axis."""
    return _operators.all_gather_into_tensor(x.contiguous(), peers.size, peers.name)


def start_scattering(x: Tensor, peers: GroupHandle) -> Tensor:
    """Reduce-scatter: sums every rank's tensor, and gives this rank its share of the first axis."""
    return _operators.reduce_scatter_tensor(x.contiguous(), "sum", peers.size, peers.name)


def finish(started: Tensor) -> Tensor:
    return _operators.wait_tensor(started)


def _exchanged(x: Tensor, peers: GroupHandle) -> Tensor:
    one_each = [1] * peers.size
    return finish(_operators.all_to_all_single(x.contiguous(), one_each, one_each, peers.name))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: GroupHandle) -> Tensor:
        ctx.peers = peers
        return finish(start_gathering(x, peers))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return finish(start_scattering(grad, ctx.peers)), None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: GroupHandle) -> Tensor:
        ctx.peers = peers
        return finish(start_scattering(x, peers))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return finish(start_gathering(grad, ctx.peers)), None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: GroupHandle) -> Tensor:
        ctx.peers = peers
        return _exchanged(x, peers)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _exchanged(grad, ctx.peers), None


def gather(x: Tensor, peers: GroupHandle) -> Tensor:
    """`start_gathering`, finished and with a gradient."""
    return _Gather.apply(x, peers)


def scatter(x: Tensor, peers: GroupHandle) -> Tensor:
    """`start_scattering`, finished and with a gradient."""
    return _Scatter.apply(x, peers)


def exchange(x: Tensor, peers: GroupHandle) -> Tensor:
    """All-to-all: sends `x[n]` to rank n, and puts what that rank sent in its place."""
    return _Exchange.apply(x, peers)
