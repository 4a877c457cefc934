"""Shows how far a long pass has come: a bar on a terminal, and a line now and then in a log."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, Self

SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_DRAWINGS = 0.25


class PassProgress:
    """Rank 0 reports, on standard error. A pass that is soon over shows nothing."""

    def __init__(self, label: str, total: int, unit: str = "") -> None:
        self._label = label
        self._total = total
        self._unit = unit
        self._is_silent = os.environ.get("RANK", "0") != "0" or sys.stderr is None
        self._is_terminal = not self._is_silent and sys.stderr.isatty()
        self._started = time.monotonic()
        self._last_shown = self._started
        self._bar: Any = None

    def update(self, done: int, detail: str = "") -> None:
        now = time.monotonic()
        interval = _SECONDS_BETWEEN_DRAWINGS if self._is_terminal else SECONDS_BETWEEN_LINES
        if self._is_silent or now - self._last_shown < interval:
            return
        self._last_shown = now
        count = f"{done:,} of {self._total:,} {self._unit}".strip()
        elapsed = str(timedelta(seconds=round(now - self._started)))
        status = ", ".join(filter(None, [count, detail, elapsed]))
        with suppress(OSError):  # a closed pipe must not end the pass
            if self._is_terminal:
                self._draw(done, status)
            else:
                print(f"{self._label}: {status}", file=sys.stderr, flush=True)

    def _draw(self, done: int, status: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        if self._bar is None:
            # It has no thread of its own, which a worker could be forked in the middle of.
            columns = self._label, BarColumn(), "{task.fields[status]}"
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
            self._bar.add_task("", total=self._total, status=status)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, status=status, refresh=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()


def with_progress[T](items: Iterable[T], label: str, total: int) -> Iterator[T]:
    with PassProgress(label, total) as progress:
        for done, item in enumerate(items):
            progress.update(done)
            yield item
