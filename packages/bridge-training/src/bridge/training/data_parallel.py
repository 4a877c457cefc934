"""Megatron's data parallelism: fp32 gradients that are summed over ranks, and weights gathered after an update.

Megatron lays parameters end to end in buckets, and each rank updates an equal share of each bucket. Under
`parallel.shard` the buckets hold only the parameters that stay whole, and a rank updates the shards that it holds.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor, nn

from bridge.nn.layers import mark
from bridge.nn.sharded import held_part, is_shard
from bridge.training.runtime.distributed import Runtime
from bridge.training.timing import COMMUNICATION

_BUCKET_SIZE = 40_000_000


class OwnShare(NamedTuple):
    """Consecutive values of the model that this rank updates."""

    weights: Tensor
    gradients: Tensor
    starts: dict[nn.Parameter, int]
    """Where each parameter begins, in order. That is before zero if another rank updates its first values."""


class _Bucket(NamedTuple):
    megatron: Any
    group: dist.ProcessGroup

    @property
    def own(self) -> slice:
        size = len(self.megatron.param_data) // self.group.size()
        return slice(self.group.rank() * size, (self.group.rank() + 1) * size)


def _nothing(*_: Any, **__: Any) -> None:
    return None


@contextmanager
def _hidden(shards: list[nn.Parameter]) -> Iterator[None]:
    """Megatron takes every parameter that requires a gradient."""
    for shard in shards:
        shard.requires_grad_(False)
    try:
        yield
    finally:
        for shard in shards:
            shard.requires_grad_(True)


def _main_grad(shard: Tensor) -> Tensor:
    gradient: Tensor = vars(shard)["main_grad"]
    return gradient


def _move_to_main_grad(shard: Tensor) -> None:
    """torch would add up a bf16 shard's gradients in bf16."""
    assert shard.grad is not None
    _main_grad(shard).add_(held_part(shard.grad))
    shard.grad = None


def _is_block(module: nn.Module) -> bool:
    return bool(vars(module).get("is_block"))


def _parameters_outside_blocks(module: nn.Module) -> Iterator[nn.Parameter]:
    if not _is_block(module):
        yield from module.parameters(recurse=False)
        for child in module.children():
            yield from _parameters_outside_blocks(child)


class DataParallelModel(DistributedDataParallel):
    """Gives each trained parameter a `main_grad`: its fp32 gradient, summed over data-parallel ranks."""

    def __init__(self, module: nn.Module, runtime: Runtime, overlap: bool) -> None:
        groups = runtime.groups
        # Without one there is nothing to reduce, though a collective over one rank would still copy every buffer.
        has_replica = groups.dp_cp.size() > 1 or groups.expt_dp.size() > 1
        overlap = overlap and has_replica
        bucket_size = _BUCKET_SIZE if overlap else None
        settings = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=overlap,
            bucket_size=bucket_size,
        )
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        shards = [parameter for parameter in trained if is_shard(parameter)]
        whole = [parameter for parameter in trained if not is_shard(parameter)]
        buffers = DistributedOptimizer.compute_full_param_layout(
            whole, bucket_size, groups.dp_cp.size(), settings, groups.expt_dp.size()
        )
        config: Any = module.config
        with _hidden(shards):
            super().__init__(config, settings, module, pg_collection=groups, full_param_layout=buffers)
        config.finalize_model_grads_func = runtime.timer.phase(COMMUNICATION)(finalize_model_grads)
        config.no_sync_func = self.no_sync
        if not has_replica:
            self.finish_grad_sync = _nothing

        self._runtime = runtime
        self._shards = shards
        for shard in shards:
            mark(shard, main_grad=torch.zeros_like(held_part(shard), dtype=torch.float32))
            shard.register_post_accumulate_grad_hook(_move_to_main_grad)
        # Each tensor-parallel rank's copy of these sees other tokens. With the mark, Megatron would gather them to sum.
        self._summed_shards = [shard for shard in shards if vars(shard).pop("sequence_parallel", False)]

        self._flat_buffers = [*self.buffers, *self.expert_parallel_buffers]
        self._buckets = [
            _Bucket(bucket, buffer.data_parallel_group) for buffer in self._flat_buffers for bucket in buffer.buckets
        ]
        self._zeroed_versions: dict[Tensor, int] = {}
        self._gathering: dict[_Bucket, dist.Work] = {}
        self._awaited_by_blocks: set[_Bucket] = set()

    def _make_backward_post_hook(self, param: nn.Parameter) -> Callable[..., None]:
        """Bridge's linear layers add to `main_grad` themselves, and leave no `grad`, which Megatron's hook expects."""
        megatron_hook = super()._make_backward_post_hook(param)

        def hook(*arguments: Any) -> None:
            if param.grad is not None:
                megatron_hook(*arguments)
            elif self.ddp_config.overlap_grad_reduce:
                self.param_to_bucket_group[param].register_grad_ready(param, self.force_all_reduce)

        return hook

    def own_shares(self) -> Iterator[OwnShare]:
        for bucket in self._buckets:
            own = bucket.own
            places = sorted(bucket.megatron.param_to_index.items(), key=lambda item: item[1])
            starts = {p: start - own.start for p, (start, stop) in places if start < own.stop and stop > own.start}
            yield OwnShare(bucket.megatron.param_data[own], bucket.megatron.grad_data[own], starts)
        for shard in self._shards:
            if held_part(shard).numel():
                yield OwnShare(held_part(shard).view(-1), _main_grad(shard).view(-1), {shard: 0})

    def scale_gradients(self, scaling_factor: Tensor) -> None:
        """Megatron calls this last in a step's passes."""
        super().scale_gradients(scaling_factor)
        for shard in self._summed_shards:
            dist.all_reduce(_main_grad(shard), group=self._runtime.groups.tp)
        for shard in self._shards:
            _main_grad(shard).mul_(scaling_factor)

    def note_zeroed_shares(self) -> None:
        """The update has zeroed this rank's shares. A buffer that is all one share needs no more zeroing."""
        unshared = [buffer.grad_data for buffer in self._flat_buffers if buffer.data_parallel_group.size() == 1]
        gradients = [*unshared, *map(_main_grad, self._shards)]
        self._zeroed_versions = {gradient: gradient._version for gradient in gradients}

    def zero_grad_buffer(self) -> None:
        for parameter in self.params_with_grad:
            parameter.grad_added_to_main_grad = False
        for bucket_group in [*self.bucket_groups, *self.expert_parallel_bucket_groups]:
            bucket_group.reset()
        for gradient in [*(buffer.grad_data for buffer in self._flat_buffers), *map(_main_grad, self._shards)]:
            if self._zeroed_versions.get(gradient) != gradient._version:  # any write raises a tensor's version
                gradient.zero_()

    def overlap_gathering(self) -> None:
        """From now on a block's weights may arrive as late as its next call, so nothing else may read them."""
        outside = set(_parameters_outside_blocks(self.module))
        self._awaited_by_blocks = {bucket for bucket in self._buckets if outside.isdisjoint(bucket.megatron.params)}
        for block in filter(_is_block, self.module.modules()):
            parameters = set(block.parameters())
            needed = [bucket for bucket in self._buckets if not parameters.isdisjoint(bucket.megatron.params)]
            block.register_forward_pre_hook(partial(self._wait_for, needed), prepend=True)

    def gather_weights(self) -> None:
        """Gives every rank the others' shares.

        All ranks start all of the gathers here, in one order. Waiting for one later involves no other rank, so
        ranks may go on to call different blocks, or none.
        """
        in_forward_order = [bucket for bucket in reversed(self._buckets) if bucket.group.size() > 1]
        needed_now = [bucket for bucket in in_forward_order if bucket not in self._awaited_by_blocks]
        needed_later = [bucket for bucket in in_forward_order if bucket in self._awaited_by_blocks]
        with self._runtime.timer.phase(COMMUNICATION):
            for bucket in needed_now + needed_later:
                weights = bucket.megatron.param_data
                work = dist.all_gather_into_tensor(weights, weights[bucket.own], bucket.group, async_op=True)
                assert work is not None
                self._gathering[bucket] = work
            self._wait_for(needed_now)

    def wait_for_weights(self) -> None:
        self._wait_for(self._buckets)

    def _wait_for(self, buckets: list[_Bucket], *_: Any) -> None:
        """On a GPU it is the stream that waits, and not the host."""
        for bucket in buckets:
            if bucket in self._gathering:
                self._gathering.pop(bucket).wait()
