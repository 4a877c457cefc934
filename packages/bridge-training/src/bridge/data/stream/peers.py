"""How the ranks join their shares of a round, on the loader's thread and over a gloo group of their own."""

from contextlib import suppress
from threading import Lock, Thread
from typing import Any

import torch.distributed as dist


class StreamClosedError(RuntimeError):
    """The run has ended, on this rank or on another, so no step will need this round."""


class Peers:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.rank = group.rank()
        self.size = group.size()
        self._lock = Lock()
        self._is_closed = False

    def _exchange(self, shares: list[Any] | None) -> list[Any] | None:
        """None if any rank gives None. That is the last exchange on every rank."""
        with self._lock:
            if self._is_closed:
                return None
            gathered = [shares] * self.size
            if self.size > 1:
                dist.all_gather_object(gathered, shares, group=self._group)
            self._is_closed = None in gathered
            return None if self._is_closed else [share for own in gathered for share in own or ()]

    def join[T](self, shares: list[T]) -> list[T]:
        joined = self._exchange(shares)
        if joined is None:
            raise StreamClosedError
        return joined

    def close(self, patience: float) -> None:
        """Releases ranks that have read further ahead and are waiting for this one. They may also be dead."""

        def say_goodbye() -> None:
            with suppress(RuntimeError):
                self._exchange(None)

        thread = Thread(target=say_goodbye, daemon=True)
        thread.start()
        thread.join(patience)
