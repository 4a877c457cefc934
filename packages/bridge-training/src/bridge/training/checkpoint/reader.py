"""Reads a checkpoint: whole tensors in one process, or each rank's pieces into its optimizer.

Every byte is compared with its checksum before it is used. torch's index is unpickled against Megatron's
allow-list, and tensors are loaded with `weights_only`. A checkpoint that holds anything but tensors is refused.
"""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.safe_globals import SafeDCPUnpickler
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from bridge.checksums import LISTING, DamageError, Listing, new_hash
from bridge.errors import CheckpointError, UserError, some_of
from bridge.nn.pieces import Shape, whole
from bridge.training.best import Best
from bridge.training.checkpoint.folder import RunFolder, step_of
from bridge.training.checkpoint.tensors import EMA, WEIGHT, sharded, sharded_state
from bridge.training.config import Precision
from bridge.training.optimizer import Optimizer
from bridge.training.runtime.hardware import dtype_of
from bridge.training.versioned import require_format

CHECKPOINT_FORMAT = 2
_FORMAT_WITHOUT_CHECKSUMS = 1
STATE_FILE = "state.json"
INDEX_FILE = ".metadata"


class _Unused:
    """Stands in for a pickled object that reading does not need."""

    def __setstate__(self, state: object) -> None:
        pass


class _IndexUnpickler(SafeDCPUnpickler):
    """Skips the tensor properties, which reading does not need and an older torch cannot unpickle."""

    def find_class(self, module: str, name: str) -> Any:
        return _Unused if name == "TensorProperties" else super().find_class(module, name)


def _box(tensor: Tensor, corner: Sequence[int], shape: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))]


class Checkpoint:
    """One saved step. Opening it reads and checks its descriptions; tensors are read when they are asked for."""

    def __init__(self, path: Path, ema: bool = False) -> None:
        """With `ema`, `weight` gives a tensor's moving average where the run kept one."""
        self.path = path
        self._ema = ema
        self._stored_keys: dict[str, str] = {}
        with self._reading():
            self._part_checksums = self._verify_descriptions()
            described = self._read_state()
            self.step = int(described["step"])
            self.precision: Precision = described["precision"]
            self.identity: dict[str, Any] = described["identity"]
            self.data_state: dict[str, Any] | None = described.get("data")
            self.callback_states: dict[str, Any] = described.get("callbacks", {})
            self.best = Best(**described["best"]) if "best" in described else None
            self.quantised = {name: dtype_of(self.precision) for name in described.get("quantised", ())}
            """The source's tensors that the run held in 4 bits, and the type that each was rounded from."""

            self._index = _IndexUnpickler(io.BytesIO((path / INDEX_FILE).read_bytes())).load()
            entries = self._index.state_dict_metadata
            self._tensors = {
                key: entry for key, entry in entries.items() if isinstance(entry, dcp.TensorStorageMetadata)
            }
            self._shapes = {key: tuple(entry.size) for key, entry in self._tensors.items()}
            others = entries.keys() - self._shapes.keys()
            if others:
                raise DamageError(f"{some_of(others)} is not a tensor")

    def _verify_descriptions(self) -> dict[str, dict[str, str]] | None:
        """Checks every file but those of tensors, and returns the checksums of their parts if there are any."""
        if not (self.path / LISTING).exists():
            return None
        listing = Listing(self.path / LISTING, self.path)
        listing.verify_all()
        return listing.content["parts"]

    def _read_state(self) -> dict[str, Any]:
        described: dict[str, Any] = json.loads((self.path / STATE_FILE).read_bytes())
        if described["format"] != _FORMAT_WITHOUT_CHECKSUMS:
            require_format(self.path / STATE_FILE, described["format"], CHECKPOINT_FORMAT)
            if self._part_checksums is None:
                raise DamageError(f"{LISTING} is missing")
        if step_of(self.path) not in (None, described["step"]):
            raise DamageError(f"{STATE_FILE} says that it is of step {described['step']}")
        return described

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # a damaged pickle without a checksum can raise anything
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise CheckpointError(f"{self.path} is damaged ({reason}). {self._fallback()}") from None

    def _fallback(self) -> str:
        folder = RunFolder(self.path.parent.parent)
        earlier = [step for step in folder.saved_steps() if step < (step_of(self.path) or 0)]
        if not earlier:
            return "The run has no earlier checkpoint. Restore this one from a copy, or move it away to start afresh."
        return f"Move it out of {folder.checkpoints} to fall back on {folder.checkpoint(earlier[-1]).name}."

    @property
    def weights(self) -> dict[str, Shape]:
        """The shapes of the saved weights, by name: the whole model's or, under LoRA, the adapters' alone."""
        prefix = f"{WEIGHT}/"
        return {key.removeprefix(prefix): shape for key, shape in self._shapes.items() if key.startswith(prefix)}

    @property
    def has_ema(self) -> bool:
        return any(key.startswith(f"{EMA}/") for key in self._shapes)

    def rename(self, current_name: Callable[[str], str]) -> None:
        """Offers under their current names the tensors that an earlier release stored under others."""
        for key in list(self._shapes):
            kind, _, name = key.partition("/")
            renamed = f"{kind}/{current_name(name)}"
            self._stored_keys[renamed] = key
            self._shapes[renamed] = self._shapes.pop(key)

    def first_difference(self, identity: dict[str, Any]) -> str | None:
        """The first key that was saved with another value."""
        return next((key for key, value in identity.items() if self.identity.get(key, value) != value), None)

    def require_same(self, identity: dict[str, Any], remedy: str) -> None:
        """Refuses an identity that differs from the saved one, with the `remedy` at the end of the message."""
        key = self.first_difference(identity)
        if key is None:
            return
        is_digest = str(identity[key]).startswith("sha256:")
        change = "its content differs" if is_digest else f"it was {self.identity[key]} and is now {identity[key]}"
        raise CheckpointError(f"{key} has changed since step {self.step} was saved: {change}. {remedy}")

    def weight(self, name: str) -> Tensor:
        """One whole weight, in fp32."""
        kind = EMA if self._ema and f"{EMA}/{name}" in self._shapes else WEIGHT
        with self._reading():
            tensor = torch.empty(self._shapes[f"{kind}/{name}"])
        self._load([sharded(kind, whole(name, tensor.shape), tensor)])
        return tensor

    def restore(self, optimizer: Optimizer) -> None:
        """Loads this rank's share of the weights and of the optimizer's state."""
        self._load(sharded_state(optimizer.state_pieces()))

    def _load(self, shards: Iterable[ShardedTensor]) -> None:
        with self._reading():
            for shard in shards:
                self._fill(shard)

    def _fill(self, shard: ShardedTensor) -> None:
        """Copies from each stored part that overlaps the shard."""
        if self._shapes.get(shard.key) != shard.global_shape:
            raise DamageError(f"it has no {shard.key} of shape {shard.global_shape}")
        wanted = dcp.ChunkStorageMetadata(torch.Size(shard.global_offset), torch.Size(shard.local_shape))
        filled = 0
        key = self._stored_keys.get(shard.key, shard.key)
        for overlap in create_read_items_for_chunk_list(key, self._tensors[key], [wanted]):
            source = _box(self._read_part(overlap.storage_index), overlap.storage_offsets, overlap.lengths)
            _box(shard.data, overlap.dest_offsets, overlap.lengths).copy_(source)
            filled += source.numel()
        if filled != shard.data.numel():
            raise DamageError(f"it holds only some of {shard.key}")

    def _read_part(self, index: MetadataIndex) -> Tensor:
        place = self._index.storage_data[index]
        with (self.path / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            content = file.read(place.length)
        if self._part_checksums is not None:
            expected = self._part_checksums[place.relative_path][str(place.offset)]
            if new_hash(content).hexdigest() != expected:
                raise DamageError(f"{index.fqn} in {place.relative_path} does not match its checksum")
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
