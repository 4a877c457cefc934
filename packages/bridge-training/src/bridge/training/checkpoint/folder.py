"""A run's folder: who may write to it, and which checkpoints in it are complete."""

import fcntl
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from bridge.errors import CheckpointError
from bridge.settings import user_path
from bridge.training.versioned import read_versioned

RUN_FORMAT = 1
_OWN_NAMES = ("config.yaml", "metrics.jsonl", "checkpoints", "tensorboard", "assets", "inspect")
_COMPLETE = re.compile(r"step-(0|[1-9]\d*)")
_UNFINISHED = ".unfinished-"


def flush_to_disk(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    """Writes a file so that a kill leaves either its old content or its new one."""
    scratch = path.with_name(_UNFINISHED + path.name)
    scratch.write_text(text, "utf-8")
    flush_to_disk(scratch)
    scratch.replace(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Makes a folder, and afterwards gives all that was written in it the modes that the umask allows.

    safetensors writes files that only their owner can read, and a copy keeps the mode of its original.
    """
    path.mkdir()
    folder_mode = stat.S_IMODE(path.stat().st_mode)
    yield path
    for member in [path, *path.rglob("*")]:
        if not member.is_symlink():
            with suppress(PermissionError):  # some file systems have no modes
                member.chmod(folder_mode if member.is_dir() else folder_mode & 0o666)


def _step_in(line: str) -> int | None:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return None


def drop_steps_after(path: Path, step: int) -> None:
    """Removes later steps, which will run again, from a file of JSON lines, and any half line that a kill left."""
    path.touch()
    scratch = path.with_name(_UNFINISHED + path.name)
    with (
        path.open(encoding="utf-8-sig", errors="surrogateescape") as lines,
        scratch.open("w", encoding="utf-8", errors="surrogateescape") as kept,
    ):
        for line in filter(str.strip, lines):
            logged = _step_in(line)
            is_kept = line.endswith("\n") if logged is None else logged <= step
            if is_kept:
                kept.write(line.removesuffix("\n") + "\n")
    flush_to_disk(scratch)
    scratch.replace(path)


def step_of(checkpoint: Path) -> int | None:
    """The step in the name of a complete checkpoint. None for any other name."""
    match = _COMPLETE.fullmatch(checkpoint.name)
    return int(match[1]) if match else None


class RunFolder:
    """The paths within a run's `output`. Creating one touches nothing."""

    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)
        self.marker = self.path / "run.json"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.traces = self.path / "traces"
        self.assets = self.path / "assets"
        self.asset_checksums = self.path / "asset-checksums.json"
        self.inspection = self.path / "inspect"
        self.checkpoints = self.path / "checkpoints"

    @classmethod
    def existing(cls, path: str | Path) -> Self:
        """The folder of a run that exists, and that this version can read."""
        folder = cls(path)
        if not folder.marker.is_file():
            raise CheckpointError(f"{path} is not a run folder. Give the folder that was `output` in training.")
        read_versioned(folder.marker, RUN_FORMAT)
        return folder

    @property
    def run_id(self) -> str:
        return str(read_versioned(self.marker, RUN_FORMAT).get("id"))

    def saved_steps(self) -> list[int]:
        """The steps that have a complete checkpoint, in order."""
        steps = map(step_of, self.checkpoints.glob("step-*"))
        return sorted(step for step in steps if step is not None)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def unfinished(self, name: int | str) -> Path:
        """Where a checkpoint is written. The next run removes what a kill leaves there."""
        return self.checkpoints / f"{_UNFINISHED}{name}"

    def describe_latest(self) -> str:
        """A sentence about the latest checkpoint, for the end of an error."""
        steps = self.saved_steps()
        return f"The checkpoint of step {steps[-1]} is intact." if steps else "No checkpoint has been saved yet."

    def write_error(self, cause: object) -> CheckpointError:
        """The error for a failed write, with the free space and what is still intact."""
        existing = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        free = shutil.disk_usage(existing).free / 2**30
        return CheckpointError(
            f"Cannot write to {self.path} ({free:.2f} GiB free): {cause}. {self.describe_latest()} "
            "Make room or fix the cause, then run the same command."
        )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turns an `OSError` in the block into a `write_error`."""
        try:
            yield
        except OSError as error:
            raise self.write_error(error) from None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder a run's, and holds a lock on it that the system releases however this process ends."""
        if not self.marker.exists():
            for name in _OWN_NAMES:
                if (self.path / name).exists():
                    raise CheckpointError(
                        f"output: {self.path} is not a Bridge run, but holds {name}. Choose another folder."
                    )
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        with lock:
            with self.writing():
                try:
                    # Unlike flock, a POSIX lock is not inherited by the compiler's forked workers.
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except (BlockingIOError, PermissionError):
                    raise CheckpointError(
                        f"output: another run is using {self.path}. Stop it, or choose another folder."
                    ) from None
                if not self.marker.exists():
                    write_atomically(self.marker, json.dumps({"format": RUN_FORMAT, "id": uuid.uuid4().hex}))
                read_versioned(self.marker, RUN_FORMAT)
                self.checkpoints.mkdir(exist_ok=True)
                self.discard_unfinished()
            yield

    def discard_unfinished(self) -> None:
        """Removes the checkpoints that were being written or deleted."""
        for path in self.checkpoints.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(path, ignore_errors=True)

    def publish(self, step: int, keep: int | None, best: int | None = None) -> None:
        """Makes a written checkpoint visible, and only then removes all but the last `keep` and the `best` step."""
        for path in [*self.unfinished(step).iterdir(), self.unfinished(step)]:
            flush_to_disk(path)
        with suppress(OSError):  # a log that fails must not cost a checkpoint
            flush_to_disk(self.metrics)
        self.unfinished(step).rename(self.checkpoint(step))
        flush_to_disk(self.checkpoints)
        too_old = self.saved_steps()[:-keep] if keep else []
        for old in too_old:  # renamed first, so that a kill leaves no half checkpoint under a whole one's name
            if old != best:
                self.checkpoint(old).rename(self.unfinished(old))
        self.discard_unfinished()
