"""What the loggers share. A logger's failure is a warning, and never ends a run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from bridge.training.callbacks import Callback
from bridge.training.console import say_warning

if TYPE_CHECKING:
    from bridge.training.state import GlobalState

MAX_UNWRITTEN_BYTES = 64 << 20


class Outage:
    """Turns the failures of one log into warnings: one each time that it stops working."""

    def __init__(self, name: object) -> None:
        self._name = name
        self._is_ongoing = False

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        """Turns an error in the block into a warning. The block may not communicate with other ranks."""
        try:
            yield
        except Exception as error:
            if not self._is_ongoing:
                say_warning(f"Cannot log to {self._name}, and training goes on: {error}")
            self._is_ongoing = True
        else:
            self._is_ongoing = False


class LogFile:
    """A file that only grows. What cannot be written waits in memory, and goes out with the next record."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten = bytearray()
        self._outage = Outage(path)

    def append(self, record: bytes) -> None:
        if len(self._unwritten) < MAX_UNWRITTEN_BYTES:
            self._unwritten += record
        with self._outage.tolerated():
            self._path.parent.mkdir(exist_ok=True)  # it may have been deleted
            with self._path.open("ab", buffering=0) as file:
                while self._unwritten:
                    written = file.write(self._unwritten)
                    del self._unwritten[:written]


class Logger(Callback):
    """Logs each step once on rank 0, also a step after which an earlier callback raised."""

    def log(self, state: GlobalState) -> None:
        """Records `state.metrics`. Subclasses implement it."""
        raise NotImplementedError

    def log_baseline(self, state: GlobalState) -> None:
        """Records the validation at step 0."""
        self.log(state)

    def on_train_start(self, state: GlobalState) -> None:
        self._logged_step = state.step

    def on_validation(self, state: GlobalState) -> None:
        if state.runtime.is_main and state.step == 0:
            self.log_baseline(state)

    def on_step_end(self, state: GlobalState) -> None:
        if state.runtime.is_main and state.step > self._logged_step:
            self._logged_step = state.step
            self.log(state)

    def on_error(self, state: GlobalState) -> None:
        self.on_step_end(state)
