"""`metrics.jsonl`: one line for each step, however often the run was resumed."""

import json

from bridge.training.callbacks.logger import LogFile, Logger
from bridge.training.checkpoint.folder import drop_steps_after
from bridge.training.state import GlobalState


class MetricsFile(Logger):
    def on_train_start(self, state: GlobalState) -> None:
        super().on_train_start(state)
        self._file = LogFile(state.folder.metrics)
        with state.runtime.together(), state.folder.writing():
            if state.runtime.is_main:
                drop_steps_after(state.folder.metrics, state.step)

    def log(self, state: GlobalState) -> None:
        self._file.append(f"{json.dumps(state.metrics)}\n".encode())
