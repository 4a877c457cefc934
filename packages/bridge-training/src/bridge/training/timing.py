"""Where a step's time goes.

On a GPU the clock is a series of CUDA events, so timing makes the host wait for nothing. Communication
that overlaps other work costs no time, and that inside layers counts as compute: a trace shows it.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch

PHASES = DATA, COMPUTE, COMMUNICATION, OPTIMIZER = "data", "compute", "communication", "optimizer"


class StepTimer:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._open: list[str | None] = [None]
        self._marks: list[tuple[str | None, Any]] = []

    def _mark(self) -> None:
        moment: Any = torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter()
        if self._on_gpu:
            moment.record()
        self._marks.append((self._open[-1], moment))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time in an inner phase is not counted for the outer one."""
        self._open.append(name)
        self._mark()
        try:
            with torch.profiler.record_function(f"bridge.{name}"):
                yield
        finally:
            self._open.pop()
            self._mark()

    def reset(self) -> None:
        self._marks.clear()

    def seconds(self) -> dict[str, float]:
        """By phase, since the last reset. The device must have finished its work."""
        totals = dict.fromkeys(PHASES, 0.0)
        for (name, start), (_, end) in pairwise(self._marks):
            if name is not None:
                totals[name] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        return totals
