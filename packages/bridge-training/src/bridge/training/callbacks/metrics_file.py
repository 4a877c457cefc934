"""`metrics.jsonl`: one line for each step, however often the run was resumed."""

import json

from bridge.training.callbacks import Callback
from bridge.training.checkpoint.folder import drop_steps_after
from bridge.training.state import GlobalState


class MetricsFile(Callback):
    def on_train_start(self, state: GlobalState) -> None:
        with state.runtime.together(), state.folder.writing():
            if state.runtime.is_main:
                drop_steps_after(state.folder.metrics, state.step)

    def on_step_end(self, state: GlobalState) -> None:
        with state.runtime.together(), state.folder.writing():
            if state.runtime.is_main:
                with state.folder.metrics.open("a") as file:
                    file.write(json.dumps(state.metrics) + "\n")
