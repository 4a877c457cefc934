"""The part of a parameter that this rank counts, such that all ranks together count each value once."""

from collections.abc import Iterable

import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from bridge.nn.sharded import held_part, is_shard


def _is_copy(parameter: nn.Parameter) -> bool:
    """Whether another tensor-parallel rank or pipeline stage counts this same parameter."""
    if not parallel_state.is_initialized():
        return False
    is_divided = getattr(parameter, "tensor_model_parallel", False) or not getattr(parameter, "allreduce", True)
    is_replicated = not is_divided and parallel_state.get_tensor_model_parallel_rank() > 0
    return getattr(parameter, "shared", False) or is_replicated


def _is_first_replica(parameter: nn.Parameter) -> bool:
    if not parallel_state.is_initialized():
        return not dist.is_initialized() or dist.get_rank() == 0
    if getattr(parameter, "allreduce", True):
        return bool(parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0)
    return bool(parallel_state.get_expert_data_parallel_rank() == 0)


def _flat_unless_copy(shard: nn.Parameter, values: Tensor) -> Tensor:
    """Under `parallel.shard` a rank counts the rows that it holds."""
    flat = values.reshape(-1)
    return flat[:0] if _is_copy(shard) else flat


class Shares:
    """Gives this rank's share of each weight and gradient. The distributed optimizer reduces only that share here."""

    def __init__(self, model: Iterable[nn.Module]) -> None:
        self._owned: dict[nn.Parameter, range] = {}
        for chunk in model:
            if not getattr(getattr(chunk, "ddp_config", None), "use_distributed_optimizer", False):
                continue
            for buffer in [*vars(chunk)["buffers"], *vars(chunk)["expert_parallel_buffers"]]:
                group = buffer.data_parallel_group
                for bucket in buffer.buckets:
                    shard = bucket.grad_data.chunk(group.size())[group.rank()]
                    for parameter in bucket.params_list:
                        start = shard.storage_offset() - parameter.main_grad.storage_offset()
                        self._owned[parameter] = range(max(start, 0), max(start + len(shard), 0))

    def _counted(self, parameter: nn.Parameter) -> slice:
        size = getattr(parameter, "unpadded_size", parameter.numel())
        owned = self._owned.get(parameter, range(size if _is_first_replica(parameter) else 0))
        return slice(0, 0) if _is_copy(parameter) else slice(min(owned.start, size), min(owned.stop, size))

    def weight(self, parameter: nn.Parameter) -> Tensor:
        """This rank's share of a weight, from the fp32 master if there is one, since bf16 hides small updates."""
        if is_shard(parameter):
            return _flat_unless_copy(parameter, held_part(parameter))
        counted = self._counted(parameter)
        master = getattr(parameter, "main_param", None)
        if master is not None and parameter in self._owned:
            return master.detach()[: counted.stop - counted.start]
        return parameter.detach().reshape(-1)[counted]

    def gradient(self, parameter: nn.Parameter) -> Tensor | None:
        """This rank's share of a gradient, or None if the parameter has none."""
        gradient = getattr(parameter, "main_grad", parameter.grad)
        if gradient is not None and is_shard(parameter):
            return _flat_unless_copy(parameter, held_part(gradient))
        return None if gradient is None else gradient.reshape(-1)[self._counted(parameter)]
