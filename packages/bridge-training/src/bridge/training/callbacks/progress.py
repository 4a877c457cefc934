"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import NamedTuple

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from bridge.training.best import VALIDATION_PREFIX
from bridge.training.callbacks import Callback
from bridge.training.callbacks.validation import is_validated
from bridge.training.console import say
from bridge.training.runtime.hardware import peak_flops
from bridge.training.state import GlobalState
from bridge.training.timing import PHASES

_RECENT_STEPS = 20
_SECONDS_BETWEEN_LINES = 1.0


class _StepWork(NamedTuple):
    seconds: float
    tokens: int
    flops: float


def _say_validation(state: GlobalState) -> None:
    results = {name: value for name, value in state.metrics.items() if name.startswith(VALIDATION_PREFIX)}
    listed = ", ".join(f"{name.removeprefix(VALIDATION_PREFIX)} {value:.4f}" for name, value in results.items())
    say(f"step {state.step}: validation {listed}")


class ProgressReport(Callback):
    """Shows the loss, the speed and the time left, and at the end where a step's time went."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._recent: deque[_StepWork] = deque(maxlen=_RECENT_STEPS)
        self._last_line = float("-inf")
        self._total_seconds = 0.0
        self._phase_seconds = dict.fromkeys(PHASES, 0.0)

    def on_train_start(self, state: GlobalState) -> None:
        self._first_step = state.step + 1
        self._peak = peak_flops(state.cfg)
        if state.runtime.is_main and sys.stdout.isatty():
            self._bar = Progress(MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}", markup=False))
            self._bar.add_task("first step", total=state.total_steps, completed=state.step)
            self._bar.start()

    def on_step_end(self, state: GlobalState) -> None:
        assert state.batch is not None
        if state.step == self._first_step + 1:
            self._recent.clear()  # the first step compiles
            self._total_seconds = 0.0
            self._phase_seconds = dict.fromkeys(PHASES, 0.0)
        self._total_seconds += state.metrics["seconds"]
        for phase in PHASES:
            self._phase_seconds[phase] += state.metrics[f"{phase}_seconds"]
        self._recent.append(_StepWork(state.metrics["seconds"], state.batch.tokens, state.batch.flops))

        status = self._status(state)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=state.step, description=status)
        elif state.is_last_step or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"step {state.step}/{state.total_steps}  {status}")
        if is_validated(state):
            _say_validation(state)

    def _status(self, state: GlobalState) -> str:
        """The last step's loss, and the speed over the recent steps."""
        seconds = sum(step.seconds for step in self._recent)
        tokens = sum(step.tokens for step in self._recent)
        flops = sum(step.flops for step in self._recent)
        parts = [f"{name} {state.metrics[name]:.4f}" for name in ("loss", "reward") if name in state.metrics]
        parts.append(f"{tokens / seconds:,.0f} tokens/s")
        if self._peak:
            parts.append(f"MFU {flops / seconds / (self._peak * state.runtime.size):.1%}")
        steps_left = state.total_steps - state.step
        seconds_left = round(steps_left * seconds / len(self._recent))
        parts.append(f"{timedelta(seconds=seconds_left)} left")
        return "  ".join(parts)

    def on_validation(self, state: GlobalState) -> None:
        if state.step == 0:
            _say_validation(state)

    def on_train_end(self, state: GlobalState) -> None:
        shares = (f"{phase} {seconds / self._total_seconds:.0%}" for phase, seconds in self._phase_seconds.items())
        say(f"Time in a step: {', '.join(shares)}")

    def close(self, state: GlobalState) -> None:
        if self._bar:
            self._bar.stop()
