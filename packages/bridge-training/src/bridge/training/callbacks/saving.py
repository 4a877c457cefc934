"""Saves by the step's number, by the clock, at the best and the last step, and before an error ends the run."""

import time
from collections.abc import Sequence
from typing import Any

from bridge.training.callbacks import Callback
from bridge.training.callbacks.own import collect_states
from bridge.training.checkpoint.writer import PendingCheckpoint
from bridge.training.console import say
from bridge.training.state import GlobalState


class Saving(Callback):
    """Writes checkpoints. `others` are the callbacks whose state is saved, and which hear of each save."""

    def __init__(self, identity: dict[str, Any], others: Sequence[Callback]) -> None:
        self._identity = identity
        self._others = others
        self._pending: PendingCheckpoint | None = None

    def on_train_start(self, state: GlobalState) -> None:
        self._last_step = state.step
        self._last_time = time.monotonic()

    def _is_due(self, state: GlobalState) -> bool:
        settings = state.cfg.checkpoint
        minutes = (time.monotonic() - self._last_time) / 60
        by_step = settings.every is not None and state.step % settings.every == 0
        by_clock = settings.every_minutes is not None and minutes >= settings.every_minutes
        is_best = state.best is not None and state.best.step == state.step
        return by_step or by_clock or is_best

    def on_step_end(self, state: GlobalState) -> None:
        # Clocks differ between ranks, and an earlier callback may just have asked to stop on one of them.
        wants_to_stop = state.stopping or state.stop_requested
        is_due, state.stopping = state.runtime.any_of(self._is_due(state), wants_to_stop)
        if is_due or state.is_last_step:
            self._start(state)
            if state.is_last_step or not state.cfg.checkpoint.background:
                self._finish(state)

    def before_update(self, state: GlobalState) -> None:
        started = time.perf_counter()
        self._finish(state)
        state.paused_seconds += time.perf_counter() - started

    def on_error(self, state: GlobalState) -> None:
        self._finish(state)
        if state.step > self._last_step:
            self._start(state)
            self._finish(state)
            say(f"Saved step {state.step} before stopping. The same command resumes.")

    def _start(self, state: GlobalState) -> None:
        self._last_step = state.step  # also if this save fails, since another try would fail alike
        with state.runtime.together():
            state.callback_states = collect_states(self._others)
        self._pending = PendingCheckpoint(state, self._identity)

    def _finish(self, state: GlobalState) -> None:
        pending = self._pending
        self._pending = None
        if pending:
            pending.finish()
            self._last_time = time.monotonic()
            for callback in self._others:
                callback.on_save(state, state.folder.checkpoint(pending.step))
