"""Counts the bytes that a rank sends and holds in a real step."""

import json
import weakref
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from bridge.assembly import offloading
from bridge.training.callbacks import Callback
from bridge.training.config import ConfigContainer
from bridge.training.state import GlobalState
from bridge.training.task import create_task
from bridge.training.train import train


def _bytes(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(tensors))


class _Sent(TorchDispatchMode):
    """What each collective would send around a ring."""

    total = 0.0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation.namespace == "_c10d_functional" and "wait" not in operation.__name__:
            ranks = dist.distributed_c10d._resolve_process_group(args[-1]).size()
            is_gathering = operation.__name__.startswith("all_gather")
            self.total += _bytes(args[0]) * (ranks - 1) / (1 if is_gathering else ranks)
        elif operation.namespace == "c10d":
            name = operation.__name__.partition(".")[0].strip("_")
            given = dict(zip((argument.name for argument in operation._schema.arguments), args, strict=False))
            group = dist.ProcessGroup.unbox(given["process_group"])
            ranks = group.size()
            if name.startswith("allreduce"):
                self.total += 2 * _bytes(args[0]) * (ranks - 1) / ranks
            elif name.startswith("allgather"):
                self.total += _bytes(args[1]) * (ranks - 1)
            elif name == "alltoall_base" and given["input_split_sizes"]:
                splits = given["input_split_sizes"]
                self.total += _bytes(args[1]) * (1 - splits[group.rank()] / max(sum(splits), 1))
            elif name.startswith(("reduce_scatter", "alltoall")):
                self.total += _bytes(args[1]) * (ranks - 1) / ranks
            elif name in ("send", "broadcast"):
                self.total += _bytes(args[0])
            else:
                assert name == "recv", name
        return operation(*args, **(kwargs or {}))


class CountBytes(Callback):
    """Leaves `bytes-RANK.json` in the run folder."""

    def on_step_start(self, state: GlobalState) -> None:
        self._sent = _Sent().__enter__()

    def on_step_end(self, state: GlobalState) -> None:
        self._sent.__exit__(None, None, None)
        parameters = list(state.model[0].parameters())
        pieces = list(state.optimizer.state_pieces())
        masters = [piece.weight for piece in pieces] if parameters[0].element_size() < 4 else []
        counts = {
            "stage": state.runtime.groups.pp.rank(),
            "sent": self._sent.total,
            "weights": _bytes(parameters),
            "gradients": _bytes([parameter.main_grad for parameter in parameters]),
            "optimizer": _bytes([masters, [(piece.exp_avg, piece.exp_avg_sq) for piece in pieces]]),
        }
        Path(state.folder.path, f"bytes-{state.runtime.rank}.json").write_text(json.dumps(counts))


class _LiveTensors(TorchDispatchMode):
    """The most bytes that tensors hold at once on the device. Operations run eagerly meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = operation(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor) and not each.is_meta]
        storages = [tensor.untyped_storage() for tensor in tensors if not isinstance(tensor, DTensor)]
        new = {id(storage): storage for storage in storages if id(storage) not in self._storages}
        if new and not operation.is_view and not operation._schema.is_mutable:
            self._storages.update(new)
            # Sizes are read anew, since `fully_shard` frees and regains memory by resizing.
            self.peak = max(self.peak, sum(storage.nbytes() for storage in list(self._storages.values())))
        return results


class _NotePeaks(Callback):
    def __init__(self, live: _LiveTensors) -> None:
        self._live = live
        self.peaks = {"loading": 0, "training": 0}

    def on_train_start(self, state: GlobalState) -> None:
        self.peaks["loading"] = self._live.peak

    def on_step_end(self, state: GlobalState) -> None:
        self.peaks["training"] = self._live.peak


def counted_peaks(config: ConfigContainer) -> dict[str, int]:
    """Trains, and gives the most bytes in this rank's tensors: until the first step, and until the last has ended.

    What `model.offload` moves to the host does not count, even where the device is the host.
    """
    task = create_task(config)
    # The probe's stand-in has values only for tensors of up to 1 MiB. In a toy that is every one, so it is not counted.
    task.summary()
    live = _LiveTensors()
    noted = _NotePeaks(live)
    on_host = offloading.host_tensor_like

    def uncounted(tensor: torch.Tensor) -> torch.Tensor:
        with _disable_current_modes():
            return on_host(tensor)

    with live, patch.object(offloading, "host_tensor_like", uncounted):
        train(task, [noted])
    return noted.peaks


class RequireShardedBytes(Callback):
    """Of NF4's codes. A GPU may copy bf16 values by way of fp32, which does not keep every bit pattern."""

    def on_step_end(self, state: GlobalState) -> None:
        codes = [tensor for name, tensor in state.model[0].named_parameters() if name.endswith("nf4.codes")]
        assert codes
        assert all(isinstance(tensor, DTensor) and tensor.dtype == torch.uint8 for tensor in codes)
