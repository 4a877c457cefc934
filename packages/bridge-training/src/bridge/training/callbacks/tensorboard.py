"""Every metric as a TensorBoard scalar."""

from bridge.training.callbacks.logger import Logger, Outage
from bridge.training.state import GlobalState


class TensorBoard(Logger):
    def __init__(self) -> None:
        self._outage = Outage("TensorBoard")

    def on_train_start(self, state: GlobalState) -> None:
        super().on_train_start(state)
        if state.runtime.is_main:
            with self._outage.tolerated():
                from bridge.training.callbacks.event_file import EventWriter  # slow to import

                first_step = state.step + 1 if state.step else 0  # a new run also logs its validation at step 0
                state.tensorboard_logger = EventWriter(state.folder.tensorboard, first_step)

    def log(self, state: GlobalState) -> None:
        if state.tensorboard_logger is None:
            return
        with self._outage.tolerated():
            for name, value in state.metrics.items():
                if name != "step":
                    state.tensorboard_logger.add_scalar(name, value, state.step)
            state.tensorboard_logger.flush()

    def close(self, state: GlobalState) -> None:
        if state.tensorboard_logger is not None:
            state.tensorboard_logger.close()
