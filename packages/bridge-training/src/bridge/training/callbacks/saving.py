"""Saves every `checkpoint.every` steps, and at the last."""

import time
from typing import Any

from bridge.training.callbacks import Callback
from bridge.training.checkpoint.writer import PendingCheckpoint
from bridge.training.state import GlobalState


class Saving(Callback):
    def __init__(self, identity: dict[str, Any]) -> None:
        self._identity = identity
        self._pending: PendingCheckpoint | None = None

    def on_step_end(self, state: GlobalState) -> None:
        every = state.cfg.checkpoint.every
        if state.is_last_step or (every and state.step % every == 0):
            self._pending = PendingCheckpoint(state, self._identity)
            if state.is_last_step or not state.cfg.checkpoint.background:
                self._finish()

    def before_update(self, state: GlobalState) -> None:
        started = time.perf_counter()
        self._finish()
        state.paused_seconds += time.perf_counter() - started

    def _finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.finish()
