"""`metrics.jsonl`: one line for each step, however often the run was resumed. Step 0 has `baseline.json`."""

import json

from bridge.training.best import BASELINE_FILE
from bridge.training.callbacks.logger import LogFile, Logger, Outage
from bridge.training.checkpoint.folder import drop_steps_after, write_atomically
from bridge.training.state import GlobalState


class MetricsFile(Logger):
    def on_train_start(self, state: GlobalState) -> None:
        super().on_train_start(state)
        self._file = LogFile(state.folder.metrics)
        with state.runtime.together(), state.folder.writing():
            if state.runtime.is_main:
                drop_steps_after(state.folder.metrics, state.step)

    def log_baseline(self, state: GlobalState) -> None:
        """Writes a file of its own, since programs that read `metrics.jsonl` expect a loss on each line."""
        path = state.folder.path / BASELINE_FILE
        with Outage(path).tolerated():
            write_atomically(path, f"{json.dumps(state.metrics)}\n")

    def log(self, state: GlobalState) -> None:
        self._file.append(f"{json.dumps(state.metrics)}\n".encode())
