"""`metrics.jsonl`: one line for each step, however often the run was resumed."""

import json
from itertools import takewhile

from bridge.training.callbacks import Callback
from bridge.training.state import GlobalState


class MetricsFile(Callback):
    def on_train_start(self, state: GlobalState) -> None:
        with state.runtime.together(), state.folder.writing():
            if state.runtime.is_main:
                with state.folder.metrics.open("a+b") as file:
                    file.seek(0)
                    file.truncate(sum(map(len, takewhile(lambda line: _is_kept(line, state.step), file))))

    def on_step_end(self, state: GlobalState) -> None:
        with state.runtime.together(), state.folder.writing():
            if state.runtime.is_main:
                with state.folder.metrics.open("a") as file:
                    file.write(json.dumps(state.metrics) + "\n")


def _is_kept(line: bytes, resumed_step: int) -> bool:
    """Steps after the checkpoint will be run again, and a kill can leave half a line."""
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["step"] <= resumed_step)
    except (ValueError, KeyError, TypeError):
        return False
