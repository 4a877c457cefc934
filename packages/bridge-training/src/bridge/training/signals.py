"""Scoped handlers for the signals that ask a run to stop."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

# SIGHUP is a closed terminal, and SIGUSR1 is what Slurm is asked to send before a time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


@contextmanager
def handling(signals: Iterable[signal.Signals], handler: Callable[[int], None]) -> Iterator[None]:
    """Sends `signals` to `handler` during the block. Python allows that only in the main thread."""
    if threading.current_thread() is not threading.main_thread():
        signals = ()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        signals = set(signals) - {signal.SIGHUP}
    previous = {number: signal.signal(number, lambda received, _: handler(received)) for number in signals}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
