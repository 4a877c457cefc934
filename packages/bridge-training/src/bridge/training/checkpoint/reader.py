"""Reads a checkpoint: whole tensors in one process, or each rank's pieces into its optimizer.

torch's index is unpickled against Megatron's allow-list, and tensors are loaded with `weights_only`.
A checkpoint that holds anything but tensors is refused.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.strategies.checkpointable import CheckpointableShardedTensor, LocalShardsContainer
from megatron.core.safe_globals import SafeDCPUnpickler
from torch import Tensor
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from bridge.errors import CheckpointError, some_of
from bridge.nn.pieces import Shape, whole
from bridge.training.checkpoint.tensors import EMA, WEIGHT, sharded, sharded_state
from bridge.training.config import Precision
from bridge.training.optimizer import Optimizer
from bridge.training.versioned import read_versioned

CHECKPOINT_FORMAT = 1
STATE_FILE = "state.json"


class _Unused:
    def __setstate__(self, state: object) -> None:
        pass


class _IndexUnpickler(SafeDCPUnpickler):
    """Skips the tensor properties, which reading does not need and an older torch cannot unpickle."""

    def find_class(self, module: str, name: str) -> Any:
        return _Unused if name == "TensorProperties" else super().find_class(module, name)


class Checkpoint:
    def __init__(self, path: Path, ema: bool = False) -> None:
        """With `ema`, `weight` gives a tensor's moving average where the run kept one."""
        self.path, self._ema = path, ema
        described = read_versioned(path / STATE_FILE, CHECKPOINT_FORMAT)
        with self._reading():
            self.step = int(described["step"])
            self.precision: Precision = described["precision"]
            self.identity: dict[str, Any] = described["identity"]
            self.data_state: dict[str, Any] | None = described.get("data")
            self._reader = dcp.FileSystemReader(path)
            self._index = _IndexUnpickler(io.BytesIO((path / ".metadata").read_bytes())).load()
            entries = self._index.state_dict_metadata
            self._tensors = {k: e for k, e in entries.items() if isinstance(e, dcp.TensorStorageMetadata)}
            self._shapes = {key: tuple(entry.size) for key, entry in self._tensors.items()}
            if others := entries.keys() - self._shapes.keys():
                raise ValueError(f"{some_of(others)} is not a tensor")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, AttributeError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            reason = str(error).partition("\n")[0]
            raise CheckpointError(
                f"{self.path} is damaged ({reason}). Move it away to use the one before it."
            ) from None

    @property
    def weights(self) -> dict[str, Shape]:
        """The whole model's tensors or, under LoRA, the adapters' alone."""
        prefix = f"{WEIGHT}/"
        return {key.removeprefix(prefix): shape for key, shape in self._shapes.items() if key.startswith(prefix)}

    @property
    def has_ema(self) -> bool:
        return any(key.startswith(f"{EMA}/") for key in self._shapes)

    def require_same(self, identity: dict[str, Any], remedy: str) -> None:
        for key, value in identity.items():
            if (saved := self.identity.get(key, value)) != value:
                is_digest = str(value).startswith("sha256:")
                change = "its content differs" if is_digest else f"it was {saved} and is now {value}"
                raise CheckpointError(f"{key} has changed since step {self.step} was saved: {change}. {remedy}")

    def weight(self, name: str) -> Tensor:
        kind = EMA if self._ema and f"{EMA}/{name}" in self._shapes else WEIGHT
        tensor = torch.empty(self._shapes[f"{kind}/{name}"])
        self._load([sharded(kind, whole(name, tensor.shape), tensor)])
        return tensor

    def restore(self, optimizer: Optimizer) -> None:
        self._load(sharded_state(optimizer.state_pieces()))

    def _load(self, shards: Iterable[ShardedTensor]) -> None:
        by_key = defaultdict(list)
        with self._reading():
            for shard in shards:
                if self._shapes.get(shard.key) != shard.global_shape:
                    raise ValueError(f"it has no {shard.key} of shape {shard.global_shape}")
                by_key[shard.key].append(CheckpointableShardedTensor.from_sh_ten(shard))
            # torch's `load` would read the index again for every call, and an export makes one per tensor.
            planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
            planner.state_dict = {key: LocalShardsContainer(parts) for key, parts in by_key.items()}
            items = [
                item
                for key, parts in planner.state_dict.items()
                for item in create_read_items_for_chunk_list(key, self._tensors[key], parts.__create_chunk_list__())
            ]
            self._reader.set_up_storage_reader(self._index, True)
            self._reader.read_data(dcp.LoadPlan(items), planner).wait()
