"""torch's `SummaryWriter` on a file that survives a deleted folder or a full disk.

TensorBoard's own file is written by a thread that dies at the first failure, and then raises in whoever logs next.
"""

import io
import os
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from bridge.training.callbacks.logger import LogFile


class _EventFile:
    """Has the methods of TensorBoard's `EventFileWriter`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # TensorBoard reads a folder's files in the order of their names.
        self._file = LogFile(folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}")
        self._records = io.BytesIO()

    def get_logdir(self) -> str:
        return str(self._folder)

    def add_event(self, event: Event) -> None:
        RecordWriter(self._records).write(event.SerializeToString())

    def flush(self) -> None:
        self._file.append(self._records.getvalue())
        self._records = io.BytesIO()

    def close(self) -> None:
        self.flush()


class _FileWriter(FileWriter):
    def __init__(self, folder: Path) -> None:
        self.event_writer = _EventFile(folder)


class EventWriter(SummaryWriter):
    """Writes at each `flush`. Hides what an interrupted run logged from `first_step` on."""

    # torch leaves these unannotated, and first sets them to None.
    file_writer: Any
    all_writers: Any

    def __init__(self, folder: Path, first_step: int) -> None:
        self._events = _FileWriter(folder)
        super().__init__(str(folder))
        self._events.add_event(Event(file_version="brain.Event:2"))
        self._events.add_event(Event(session_log=SessionLog(status=SessionLog.START)), first_step)

    def _get_file_writer(self) -> FileWriter:
        self.file_writer = self._events
        self.all_writers = {self._events.get_logdir(): self._events}
        return self._events
