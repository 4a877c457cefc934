"""A signal to stop has the run finish its step and save. A second Ctrl-C stops at once."""

import os
import signal
from contextlib import ExitStack, suppress

from bridge.training.callbacks import Callback
from bridge.training.signals import STOP_SIGNALS, handling
from bridge.training.state import GlobalState


class StopOnSignal(Callback):
    def __init__(self) -> None:
        self._handlers = ExitStack()

    def on_train_start(self, state: GlobalState) -> None:
        def request_stop(number: int) -> None:
            if number == state.stop_signal == signal.SIGINT:
                raise KeyboardInterrupt
            if state.runtime.is_main and not state.stop_requested:
                with suppress(OSError):  # the reader may have had the same signal
                    os.write(2, b"\nSaving after this step, then stopping.\n")  # `print` may be what was interrupted
            state.stop_requested = True
            state.stop_signal = number

        self._handlers.enter_context(handling(STOP_SIGNALS, request_stop))

    def close(self, state: GlobalState) -> None:
        self._handlers.close()
