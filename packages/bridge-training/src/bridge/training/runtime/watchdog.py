"""Ends this rank when another has failed, since a collective would wait for it until the timeout.

Each rank counts heartbeats in the rendezvous store and watches the next rank's. A rank that fails
leaves its cause there for the others to print.
"""

import contextlib
import ctypes
import os
import signal
import threading
import time
from datetime import timedelta
from typing import NoReturn

from torch.distributed import DistError, PrefixStore, Store, TCPStore

from bridge.training.console import say_error
from bridge.training.runtime.launch import LAUNCHER_PID

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 45.0
_PR_SET_PDEATHSIG = 1


def die_with_launcher() -> None:
    """Otherwise SIGKILL on the launcher would leave ranks that hold the run folder."""
    if launcher := os.environ.get(LAUNCHER_PID):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(launcher):
            os._exit(1)


class Watchdog:
    def __init__(self) -> None:
        self._rank, self._ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._store: Store | None = None
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="bridge-watchdog", daemon=True).start()

    def stop(self) -> None:
        """This rank has finished, and its silence from here on is no failure."""
        self._stopped.set()
        with contextlib.suppress(DistError):
            if self._store is not None:
                self._store.set(f"finished/{self._rank}", "")

    def blame(self, cause: str) -> str:
        """Records `cause` unless another rank failed first, and returns the first."""
        with contextlib.suppress(DistError):
            if self._store is not None:
                return bytes(self._store.compare_set("cause", "", cause)).decode()
        return cause

    def _connect(self) -> Store:
        from torch.distributed import is_initialized

        while not is_initialized():  # until then the store may not be listening
            time.sleep(BEAT_SECONDS / 10)
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = TCPStore(*address, timeout=timedelta(seconds=SILENCE_SECONDS))
        return PrefixStore(f"bridge/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)

    def _watch(self) -> None:
        neighbour = (self._rank + 1) % self._ranks
        try:
            self._store = store = self._connect()
            last_count, silent_beats = 0, 0
            while not self._stopped.is_set():
                store.add(f"beats/{self._rank}", 1)
                count = store.add(f"beats/{neighbour}", 0)
                # Counted in beats, not by the clock, so that a job suspended as a whole survives.
                last_count, silent_beats = count, silent_beats + 1 if count == last_count else 0
                if silent_beats * BEAT_SECONDS > SILENCE_SECONDS and not store.check([f"finished/{neighbour}"]):
                    self.blame(
                        f"Rank {neighbour} has not answered for {SILENCE_SECONDS:.0f} s; it or its node is gone."
                    )
                if store.check(["cause"]):
                    self._abort(store.get("cause").decode())
                self._stopped.wait(BEAT_SECONDS)
        except DistError:
            self._abort("The connection to the first node was lost.")

    def _abort(self, cause: str) -> None:
        # The main thread gets a moment to finish, or to report a failure of its own.
        if not self._stopped.wait(5 * BEAT_SECONDS):
            exit_now(f"Rank {self._rank} is stopping. {cause}")


def exit_now(message: str) -> NoReturn:
    """Without the interpreter's cleanup, in which process groups wait for ranks that are gone."""
    say_error(message)
    os._exit(1)
