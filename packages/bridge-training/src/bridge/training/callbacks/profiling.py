"""A trace of each step in `logging.trace_steps`, one file per rank, for Perfetto or chrome://tracing."""

import os

import torch

from bridge.training.callbacks import Callback
from bridge.training.callbacks.logger import Outage
from bridge.training.console import say
from bridge.training.state import GlobalState


class Profiling(Callback):
    """Runs torch's profiler around the chosen steps."""

    def __init__(self) -> None:
        self._profiler: torch.profiler.profile | None = None

    def on_train_start(self, state: GlobalState) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # above its every message
        missed = [step for step in state.cfg.logging.trace_steps if not state.step < step <= state.total_steps]
        if missed:
            say(f"Note: logging.trace_steps names step {missed[0]}, which this run will not take")

    def on_step_start(self, state: GlobalState) -> None:
        if state.step + 1 in state.cfg.logging.trace_steps:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()

    def on_step_end(self, state: GlobalState) -> None:
        profiler = self._profiler
        if profiler is None:
            return
        self.close(state)
        path = state.folder.traces / f"step-{state.step}-rank-{state.runtime.rank}.json.gz"
        with Outage(path).tolerated():
            path.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(path))
            say(f"Wrote {path}")

    def close(self, state: GlobalState) -> None:
        profiler = self._profiler
        self._profiler = None
        if profiler is not None:
            profiler.stop()
