"""A streamed run's workers, and what it reports of the rows that it skips."""

import ctypes
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch.distributed as dist

from bridge.data.stream.feed import Feed
from bridge.training.callbacks import Callback
from bridge.training.console import say
from bridge.training.runtime.distributed import TIMEOUT, Runtime
from bridge.training.signals import STOP_SIGNALS
from bridge.training.state import GlobalState
from bridge.training.task import Task

DEFAULT_WORKERS = 2
_PR_SET_PDEATHSIG = 1


class _StreamReport(Callback):
    def __init__(self, feed: Feed[Any]) -> None:
        self._feed = feed

    def on_step_end(self, state: GlobalState) -> None:
        after = self._feed.after[state.step]
        state.metrics["bad_rows"] = after.bad_rows
        for note in after.notes:
            say(f"Note: {note}")


def _live_as_long_as_the_rank() -> None:
    """A signal to stop reaches a job's every process, and the rank needs its workers until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextmanager
def streaming(task: Task, runtime: Runtime) -> Iterator[list[Callback]]:
    """Surrounds the loop, and gives the callbacks that a stream adds. All ranks read, whatever their place."""
    feed = task.feed
    if feed is None:
        yield []
        return
    group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=TIMEOUT))
    with feed.in_workers(group, task.config.data.workers or DEFAULT_WORKERS, _live_as_long_as_the_rank):
        yield [_StreamReport(feed)]
