"""Ends this rank when another has failed, since a collective would wait for it until the timeout.

Each rank counts heartbeats in the rendezvous store and watches the next rank's. A rank that fails
leaves its cause there for the others to print.
"""

import contextlib
import ctypes
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import NamedTuple, NoReturn

from torch.distributed import DistError, PrefixStore, Store, TCPStore, is_initialized

from bridge.errors import ConfigError
from bridge.training.console import say_error, say_warning
from bridge.training.runtime.launch import LAUNCHER_PID

BEAT_SECONDS = 1.0
GRACE_SECONDS = 5.0
SILENCE_SECONDS = 45.0
STARTUP_SECONDS = 1800.0
"""The silence allowed before a rank has joined the others. One that downloads or indexes is not silent."""
_VARIABLES = ("RANK", "MASTER_ADDR", "MASTER_PORT")
_PR_SET_PDEATHSIG = 1


def die_with_launcher() -> None:
    """Has Linux kill this rank when its launcher dies, so that no orphan keeps the run folder locked."""
    launcher = os.environ.get(LAUNCHER_PID)
    if launcher:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(launcher):
            os._exit(1)


class Failure(NamedTuple):
    cause: str
    status: int
    """What every rank exits with."""


def _open_store(address: str, port: int) -> TCPStore:
    """torch would open it only once rank 0 has read its data, and will share this one."""
    try:
        return TCPStore(address, port, is_master=True, wait_for_workers=False, multi_tenant=True)
    except DistError as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"Rank 0 cannot listen on port {port}. Set MASTER_PORT to another. {reason}") from None


class Watchdog:
    """Beats from the start of the process, so that a mistake on one node also ends the ranks that wait for it."""

    def __init__(self) -> None:
        missing = [name for name in _VARIABLES if name not in os.environ]
        if missing:
            raise ConfigError(f"WORLD_SIZE says that this is one of several ranks, but {missing[0]} is not set.")
        self._rank = int(os.environ["RANK"])
        self._ranks = int(os.environ["WORLD_SIZE"])
        self._neighbour = (self._rank + 1) % self._ranks
        self._address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        is_host = self._rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._server = _open_store(*self._address) if is_host else None

        self._store: Store | None = None
        self._has_joined = False
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="bridge-watchdog", daemon=True).start()

    def blame(self, cause: str, status: int = 1) -> Failure:
        """Records `cause` unless another rank failed first, and returns the first."""
        failure = Failure(cause, status)
        _wait_until(lambda: self._store is not None, SILENCE_SECONDS)
        with contextlib.suppress(DistError):
            if self._store is not None:
                return Failure(*json.loads(self._store.compare_set("failure", "", json.dumps(failure))))
        return failure

    def wait_for(self, ranks: Iterable[int], seconds: float) -> None:
        """Waits until those ranks have stopped, for at most `seconds`."""
        store = self._store
        keys = [f"stopped/{rank}" for rank in ranks]
        with contextlib.suppress(DistError):
            if store is not None:
                _wait_until(lambda: store.check(keys), seconds)

    def stop(self, linger: float | None = None) -> None:
        """Tells the others that this rank is about to exit, so that its silence is no failure."""
        self._stopped.set()
        with contextlib.suppress(DistError):
            if self._store is not None:
                self._store.set(f"stopped/{self._rank}", "")
        if self._server is not None:  # the store goes with this process, and the others may not have read it yet
            self.wait_for(range(self._ranks), linger or SILENCE_SECONDS)

    def exit_now(self, failure: Failure) -> NoReturn:
        """Reports the failure and exits, without the cleanup in which process groups wait for dead ranks."""
        say_error(f"Rank {self._rank} is stopping. {failure.cause}")
        self.stop(linger=2 * BEAT_SECONDS if self._has_joined else None)  # a rank may be dead, and never stop
        os._exit(failure.status)

    def _connect(self) -> Store:
        store = TCPStore(*self._address, timeout=timedelta(seconds=STARTUP_SECONDS))
        store.set_timeout(timedelta(seconds=SILENCE_SECONDS))
        return PrefixStore(f"bridge/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)

    def _watch(self) -> None:
        try:
            self._store = self._connect()
            failure = self._beat(self._store)
        except DistError:
            host, port = self._address
            failure = Failure(f"The first node does not answer at {host}:{port}.", 1)
        # The main thread gets a moment to finish, or to report a failure of its own.
        if failure and not self._stopped.wait(GRACE_SECONDS):
            self.exit_now(failure)

    def _beat(self, store: Store) -> Failure | None:
        """Returns once this rank has stopped, or any has failed."""
        last_count = 0
        silent_beats = 0
        while not self._stopped.is_set():
            store.add(f"beats/{self._rank}", 1)
            if is_initialized() and not self._has_joined:
                self._has_joined = True
                store.set(f"joined/{self._rank}", "")

            # Counted in beats, not by the clock, so that a job suspended as a whole survives.
            count = store.add(f"beats/{self._neighbour}", 0)
            silent_beats = silent_beats + 1 if count == last_count else 0
            last_count = count
            if silent_beats * BEAT_SECONDS > SILENCE_SECONDS:
                self._judge_silence(store, silent_beats * BEAT_SECONDS)

            if store.check(["failure"]):
                return Failure(*json.loads(store.get("failure")))
            self._stopped.wait(BEAT_SECONDS)
        return None

    def _judge_silence(self, store: Store, seconds: float) -> None:
        neighbour = self._neighbour
        if store.check([f"stopped/{neighbour}"]):
            return
        # NCCL's start waits for no other rank, so the neighbour may be starting still, however far this rank is.
        has_joined = store.check([f"joined/{neighbour}"])
        if has_joined or seconds > STARTUP_SECONDS:
            self.blame(f"Rank {neighbour} has not answered for {seconds:.0f} s; it or its node is gone.")
        elif seconds <= SILENCE_SECONDS + BEAT_SECONDS:
            say_warning(f"Rank {self._rank} is still waiting for rank {neighbour} to start.")


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 20)
