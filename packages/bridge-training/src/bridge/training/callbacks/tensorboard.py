"""Every metric as a TensorBoard scalar."""

import contextlib

from bridge.training.callbacks import Callback
from bridge.training.state import GlobalState


class TensorBoard(Callback):
    def on_train_start(self, state: GlobalState) -> None:
        with state.runtime.together(), state.folder.writing():
            if state.runtime.is_main:
                from torch.utils.tensorboard import SummaryWriter

                # `purge_step` hides what an interrupted run logged after its last checkpoint.
                state.tensorboard_logger = SummaryWriter(
                    state.folder.tensorboard, purge_step=state.step + 1, flush_secs=10
                )

    def on_step_end(self, state: GlobalState) -> None:
        with state.runtime.together(), state.folder.writing():
            if state.tensorboard_logger is not None:
                for name, value in state.metrics.items():
                    if name != "step":
                        state.tensorboard_logger.add_scalar(name, value, state.step)

    def close(self, state: GlobalState) -> None:
        if state.tensorboard_logger is not None:
            with contextlib.suppress(OSError):  # a full disk is already being reported
                state.tensorboard_logger.close()
