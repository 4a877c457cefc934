"""`samples.jsonl`: some of the replies that the model wrote during the run, with their scores."""

import json

from bridge.training.callbacks.logger import LogFile, Logger
from bridge.training.checkpoint.folder import drop_steps_after
from bridge.training.state import GlobalState

SAMPLES_FILE = "samples.jsonl"


class SamplesFile(Logger):
    def on_train_start(self, state: GlobalState) -> None:
        super().on_train_start(state)
        path = state.folder.path / SAMPLES_FILE
        self._file = LogFile(path)
        with state.runtime.together(), state.folder.writing():
            if state.runtime.is_main and path.exists():
                drop_steps_after(path, state.step or -1)  # a run that starts afresh validates step 0 again

    def log(self, state: GlobalState) -> None:
        for sample in state.samples:
            self._file.append(f"{json.dumps({'step': state.step, **sample})}\n".encode())
