"""Counts the bytes that a rank sends and holds in a real step."""

import json
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bridge.training.callbacks import Callback
from bridge.training.state import GlobalState


def _bytes(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(tensors))


class _Sent(TorchDispatchMode):
    """What each collective would send around a ring."""

    total = 0.0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation.namespace == "c10d":
            name = operation.__name__.partition(".")[0].strip("_")
            given = dict(zip((argument.name for argument in operation._schema.arguments), args, strict=False))
            group = dist.ProcessGroup.unbox(given["process_group"])
            ranks = group.size()
            if name.startswith("allreduce"):
                self.total += 2 * _bytes(args[0]) * (ranks - 1) / ranks
            elif name.startswith("allgather"):
                self.total += _bytes(args[1]) * (ranks - 1)
            elif name == "alltoall_base" and (splits := given["input_split_sizes"]):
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
        parameters, pieces = list(state.model[0].parameters()), list(state.optimizer.state_pieces())
        masters = [piece.weight for piece in pieces] if parameters[0].element_size() < 4 else []
        counts = {
            "stage": state.runtime.groups.pp.rank(),
            "sent": self._sent.total,
            "weights": _bytes(parameters),
            "gradients": _bytes([parameter.main_grad for parameter in parameters]),
            "optimizer": _bytes([masters, [(piece.exp_avg, piece.exp_avg_sq) for piece in pieces]]),
        }
        Path(state.folder.path, f"bytes-{state.runtime.rank}.json").write_text(json.dumps(counts))
