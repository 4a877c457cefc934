"""Writes checkpoints through Megatron's `dist_checkpointing`, on a thread of their own.

The optimizer's state changes only in an update, so it can be written without a copy while the next
step's forward and backward passes run. `finish` must be called before that step's update.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from pathlib import Path
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.strategies.torch import (
    MCoreSavePlanner,
    TorchDistSaveShardedStrategy,
    mcore_to_pyt_state_dict,
)

from bridge.checksums import LISTING, listing_of
from bridge.errors import NonFiniteError
from bridge.nn.nf4 import Nf4Weight
from bridge.training.checkpoint.reader import CHECKPOINT_FORMAT, INDEX_FILE, STATE_FILE
from bridge.training.checkpoint.storage import ChecksummedWriter
from bridge.training.checkpoint.tensors import sharded_frozen, sharded_state
from bridge.training.state import GlobalState


@dataclass
class _Request:
    written: Future[dict[str, dict[str, str]]] = field(default_factory=Future)
    """On rank 0, gives the checksums of every rank's parts."""
    finalize_fns: list[Callable[[], None]] = field(default_factory=list)


class _ThreadedSave(TorchDistSaveShardedStrategy):
    """Megatron's own background saving needs a CUDA-only package, and a copy of the state."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__()
        self._group = group
        self._device = device

    def async_save(self, sharded_state_dict: Any, checkpoint_dir: Path) -> _Request:
        by_key = defaultdict(list)
        for shard in nested_values(sharded_state_dict):
            if isinstance(shard, dist_checkpointing.ShardedTensor):  # plain values go to JSON, not to a pickle
                by_key[shard.key].append(shard)
        request = _Request()
        tensors = mcore_to_pyt_state_dict(by_key)
        Thread(target=self._write, args=(tensors, checkpoint_dir, request), daemon=True).start()
        return request

    def _write(self, tensors: dict[str, Any], folder: Path, request: _Request) -> None:
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            planner = MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
            storage = ChecksummedWriter(Path(folder), self._group.rank())
            dcp.save(tensors, storage_writer=storage, planner=planner, process_group=self._group)
            request.written.set_result(storage.checksums)
        except BaseException as error:  # torch's CheckpointException is not an Exception
            request.written.set_exception(error)


def _cause(error: dcp.CheckpointException) -> str:
    """Why a write failed. torch reports it as a RuntimeError with the system's reason, if any, further down."""
    failure, _ = next(iter(error.failures.values()))
    text = str(failure).partition("\n")[0]
    if "unexpected pos" in text or "write failed" in text:
        return "the disk is full or refused the write"
    return text


def _description(state: GlobalState, identity: dict[str, Any]) -> str:
    """The text of `state.json`. Every rank must call this, since it may gather from all of them."""
    described: dict[str, Any] = {
        "format": CHECKPOINT_FORMAT,
        "step": state.step,
        "precision": state.cfg.model.precision,
    }
    data = state.task.data_state(state.step)
    if data is not None:
        described["data"] = data
    if state.callback_states:
        described["callbacks"] = state.callback_states
    if state.best is not None:
        described["best"] = asdict(state.best)
    if state.cfg.model.quantize:
        weights = [module for module in state.model[0].modules() if isinstance(module, Nf4Weight)]
        own_names = {name for weight in weights for name in weight.names}
        described["quantised"] = sorted(set().union(*state.runtime.gather(own_names)))
    return json.dumps(described | {"identity": identity}, indent=2)


class PendingCheckpoint:
    """Starts to save the current step. Every rank creates one, and every rank finishes it."""

    def __init__(self, state: GlobalState, identity: dict[str, Any]) -> None:
        self.step = state.step
        self._state = state
        runtime = state.runtime
        folder = state.folder
        pieces = [held for held in state.optimizer.state_pieces() if not held.piece.is_copy]
        finite = [extreme.isfinite() for held in pieces for extreme in held.weight.aminmax()]
        if runtime.any(bool(finite) and not torch.stack(finite).all()):
            raise NonFiniteError(
                f"Step {self.step} left weights that are not finite, so it was not saved. "
                f"{folder.describe_latest()} Lower optimizer.lr."
            )
        with runtime.together(), folder.writing():
            if runtime.is_main:
                folder.checkpoints.mkdir(exist_ok=True)  # it may have been deleted to make room
                folder.unfinished(self.step).mkdir()
        self._best_step = state.best.step if state.best else None
        self._description = _description(state, identity)
        tensors = sharded_state(pieces) + sharded_frozen(state.layout, runtime.groups.dp_cp.rank() == 0)
        self._request: _Request = dist_checkpointing.save(
            {"tensors": tensors},
            str(folder.unfinished(self.step)),
            _ThreadedSave(runtime.saving, runtime.device),
            validate_access_integrity=False,  # torch checks that the pieces tile each tensor
            async_sharded_save=True,
        )

    def finish(self) -> None:
        """Waits for the writing to end, and makes the checkpoint visible."""
        runtime = self._state.runtime
        folder = self._state.folder
        try:
            part_checksums = self._request.written.result()
        except dcp.CheckpointException as error:  # raised on every rank
            failure = folder.write_error(_cause(error))
            if runtime.is_main:
                folder.discard_unfinished()
            raise failure from None
        # In place of `finalize_fns`, which would leave the other ranks waiting if rank 0 could not write.
        with runtime.together(), folder.writing():
            if runtime.is_main:
                scratch = folder.unfinished(self.step)
                save_config(CheckpointingConfig("torch_dist", 1), str(scratch))
                (scratch / STATE_FILE).write_text(self._description)
                descriptions = [scratch / STATE_FILE, scratch / INDEX_FILE]
                (scratch / LISTING).write_text(listing_of(scratch, descriptions, parts=part_checksums))
                folder.publish(self.step, self._state.cfg.checkpoint.keep, self._best_step)
