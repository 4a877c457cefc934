"""Context parallelism by trading tokens for heads.

Each rank holds a run of the pack's tokens. Around attention or a state-space scan it holds every
token of some heads instead, so those kernels run unchanged and all ranks have equal work.
"""

import math

import torch.distributed as dist
from torch import Tensor

from bridge.nn.collectives import GroupHandle, exchange


def to_all_tokens(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """[my tokens, heads, ...] to [all tokens, my heads, ...]. Shared key heads are repeated until they divide."""
    if group.size() == 1:
        return x
    repeats = group.size() // math.gcd(int(x.shape[1]), group.size())
    if repeats > 1:
        x = x.repeat_interleave(repeats, dim=1)
    by_rank = x.unflatten(1, (group.size(), -1)).transpose(0, 1)
    return exchange(by_rank, GroupHandle.of(group)).flatten(0, 1)


def to_all_heads(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """[all tokens, my heads, ...] to [my tokens, heads, ...]."""
    if group.size() == 1:
        return x
    by_rank = x.unflatten(0, (group.size(), -1))
    return exchange(by_rank, GroupHandle.of(group)).transpose(0, 1).flatten(1, 2)


def own_part(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """This rank's equal share of the first axis."""
    if group.size() == 1:
        return x
    return x.chunk(group.size())[group.rank()]


def summed(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The sum over the group, through which each rank's gradient reaches its own term."""
    if group.size() == 1:
        return x
    total = x.detach().clone()
    dist.all_reduce(total, group=group)
    return total + (x - x.detach())
