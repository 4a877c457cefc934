"""Scoped handlers for the signals that ask a run to stop."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handling(signals: Iterable[signal.Signals], handler: Callable[[int], None]) -> Iterator[None]:
    """Does nothing outside the main thread, where Python allows no handlers."""
    if threading.current_thread() is not threading.main_thread():
        signals = ()
    previous = {number: signal.signal(number, lambda received, _: handler(received)) for number in signals}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
