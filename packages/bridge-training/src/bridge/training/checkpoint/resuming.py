"""What the ranks settle before they build a model: that they share the run folder, and where to resume from."""

import time
import uuid
from pathlib import Path
from typing import Any

from bridge.data.indexing import FINGERPRINT_RULES
from bridge.errors import CheckpointError, ConfigError
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.checkpoint.reader import Checkpoint
from bridge.training.earlier_run import IMPLIED_IDENTITY, comparable_identity
from bridge.training.overrides import read_yaml
from bridge.training.runtime.distributed import Runtime
from bridge.training.task import Task

# NFS may go on answering from its cache for this long, by default.
VISIBLE_WITHIN_SECONDS = 60.0
_BEFORE_EXPERT_ADAPTERS: dict[str, Any] = {"lora.expert_rank": None, "lora.train_whole": []}
_NOT_SHAPING_ROWS = {"validation", "workers", "pack"}


def _appears(path: Path, deadline: float) -> bool:
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def require_shared(folder: RunFolder, runtime: Runtime) -> None:
    """Rehearses a save with empty files: rank 0 makes a folder, each rank writes to it, and rank 0 finds them all."""
    if runtime.size == 1:
        return
    probe = folder.unfinished(runtime.gather(uuid.uuid4().hex)[0])

    def not_shared(rank: int) -> CheckpointError:
        return CheckpointError(
            f"output: ranks 0 and {rank} do not see the same {folder.path}, so no checkpoint would be whole. "
            "Choose a folder on a disk that all nodes share."
        )

    try:
        with runtime.together(), folder.writing():
            if runtime.is_main:
                probe.mkdir()
        with runtime.together(), folder.writing():
            if not _appears(probe, time.monotonic() + VISIBLE_WITHIN_SECONDS):
                raise not_shared(runtime.rank)
            (probe / str(runtime.rank)).touch()
        with runtime.together():
            deadline = time.monotonic() + VISIBLE_WITHIN_SECONDS
            for rank in range(runtime.size):
                if runtime.is_main and not _appears(probe / str(rank), deadline):
                    raise not_shared(rank)
    finally:
        if runtime.is_main:
            folder.discard_unfinished()


def _changed_data_settings(folder: RunFolder, task: Task) -> list[str]:
    """The settings that may explain why the same files now give other rows."""
    if not folder.config.exists():
        return []
    earlier = read_yaml(folder.config).data.model_dump(exclude=_NOT_SHAPING_ROWS)
    current = task.config.data.model_dump(exclude=_NOT_SHAPING_ROWS)
    if earlier["train"] != current["train"]:
        return []
    changed = [key for key, value in current.items() if earlier.get(key, value) != value]
    return [f"data.{key} was {earlier[key]} and is now {current[key]}" for key in changed]


def _with_earlier_fingerprint(identity: dict[str, Any], checkpoint: Checkpoint, task: Task) -> dict[str, Any]:
    """Before 0.2, one hash ran over all rows. It is taken again only to resume a checkpoint that has it."""
    if FINGERPRINT_RULES.keys() <= checkpoint.identity.keys():
        return identity
    earlier = task.earlier_data_identity()
    return identity if earlier is None else identity | {"data.train": earlier}


def checkpoint_to_resume(folder: RunFolder, identity: dict[str, Any], task: Task) -> Checkpoint | None:
    steps = folder.saved_steps()
    if not steps:
        return None
    checkpoint = Checkpoint(folder.checkpoint(steps[-1]))
    checkpoint.identity = IMPLIED_IDENTITY | _BEFORE_EXPERT_ADAPTERS | checkpoint.identity

    remedy = f"Restore it to resume {folder.path}, or choose another output to start afresh."
    if checkpoint.identity.get("data.stream", False) != task.is_streamed:
        raise CheckpointError(
            f"data.stream cannot be turned on or off after step {checkpoint.step}, since a stream has another order "
            f"than an index. {remedy}"
        )
    identity = _with_earlier_fingerprint(identity, checkpoint, task)
    identity = comparable_identity(identity, checkpoint.identity, checkpoint.path, task.config, task.data_files())
    has_other_rows = checkpoint.first_difference(identity) == "data.train"
    changes = _changed_data_settings(folder, task) if has_other_rows else []
    if changes:
        raise CheckpointError(
            f"{', and '.join(changes)}, so the rows differ from those trained on up to step {checkpoint.step}. {remedy}"
        )
    checkpoint.require_same(identity, remedy)
    checkpoint.rename(task.current_name)

    if checkpoint.has_ema != (task.config.ema.decay is not None):
        remedy = "Set it again" if checkpoint.has_ema else "Unset it, or export the run and start a new one from that"
        raise CheckpointError(f"ema.decay cannot be turned on or off after step {checkpoint.step}. {remedy}.")
    if bool(checkpoint.quantised) != bool(task.config.model.quantize):
        remedy = "Set it again" if checkpoint.quantised else "Unset it, or start a new run from the exported adapter"
        raise CheckpointError(f"model.quantize cannot be turned on or off after step {checkpoint.step}. {remedy}.")
    task.resume_with(checkpoint.weights)
    if checkpoint.step > task.steps:
        raise ConfigError(f"train.steps is {task.steps}, but {folder.path} is already at step {checkpoint.step}.")
    return checkpoint


def require_agreement(runtime: Runtime, identity: dict[str, Any], checkpoint: Checkpoint | None) -> None:
    """Nodes can see different files under the same path."""
    views = runtime.gather(identity | {"output": checkpoint and checkpoint.step})
    for rank, view in enumerate(views):
        differing = [key for key in view if view[key] != views[0].get(key)]
        if differing:
            raise CheckpointError(
                f"Ranks 0 and {rank} see a different {differing[0]}. Every node needs the same files."
            )
