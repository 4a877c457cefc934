"""Forked processes that index, load and write data. They inherit their work, so only its results are pickled."""

import ctypes
import gc
import io
import multiprocessing
import os
import pickle
import signal
import socket
import struct
import sys
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any, NoReturn, Self

import numpy as np

from bridge.data.config import DataConfig
from bridge.errors import DataError, UserError

_PR_SET_PDEATHSIG = 1
# A scheduler or a terminal sends these to every process of a job, and the parent may still have a step to finish.
_PARENTS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_SECONDS_TO_END = 5
_SIZE = struct.Struct("<Q")


def worker_count(config: DataConfig) -> int:
    """`data.workers`, or else this rank's share of the machine's cores."""
    usable = len(os.sched_getaffinity(0))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    share = (os.cpu_count() or usable) // local_ranks
    return config.workers or max(min(usable, share), 1)


def can_fork() -> bool:
    """Python allows a daemon, such as a worker of another pool, no processes of its own."""
    return not multiprocessing.current_process().daemon


def _run_as_worker(work: Callable[[], None], parent: int) -> NoReturn:
    status = 1
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in _PARENTS_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        gc.freeze()  # a collection would copy every page that is shared with the parent
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)  # the parent's OpenMP threads do not exist here
        if os.getppid() == parent:
            work()
            status = 0
    finally:
        os._exit(status)


def start_worker(work: Callable[[], None]) -> BaseProcess:
    """Runs `work` in a process that ends with this thread. It prints nothing, and exits with 1 if `work` raises."""
    process = multiprocessing.get_context("fork").Process(target=_run_as_worker, args=(work, os.getpid()))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about the libraries' idle threads
        process.start()
    return process


def stop_workers(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def _pickled(value: Any, pickler: type[pickle.Pickler]) -> list[memoryview]:
    """The pickle, and then the arrays that it refers to, which are sent without a copy."""
    arrays: list[pickle.PickleBuffer] = []
    stream = io.BytesIO()
    pickler(stream, protocol=5, buffer_callback=arrays.append).dump(value)
    return [stream.getbuffer(), *(array.raw() for array in arrays)]


def _send(channel: socket.socket, buffers: list[memoryview]) -> None:
    sizes = [len(buffers), *map(len, buffers)]
    channel.sendall(b"".join(map(_SIZE.pack, sizes)))
    for buffer in buffers:
        channel.sendall(buffer)


def _read(channel: socket.socket, size: int) -> memoryview:
    """One call reads it all, so the interpreter is free for the training thread meanwhile."""
    buffer = np.empty(size, np.uint8).data
    filled = 0
    while filled < size:
        count = channel.recv_into(buffer[filled:], 0, socket.MSG_WAITALL)
        if not count:
            raise ConnectionResetError
        filled += count
    return buffer


def _receive(channel: socket.socket) -> Any:
    (count,) = _SIZE.unpack(_read(channel, _SIZE.size))
    sizes = _SIZE.iter_unpack(_read(channel, count * _SIZE.size))
    content, *arrays = [_read(channel, size) for (size,) in sizes]
    return pickle.loads(content, buffers=arrays)


def _sendable(error: Exception) -> Exception:
    """A fault keeps the traceback that it had in the worker."""
    if isinstance(error, UserError):
        return error
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:  # not every exception can be pickled
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In a data worker:\n{trace}")
    return copy


def _serve(channel: socket.socket, function: Callable[[Any], Any], pickler: type[pickle.Pickler]) -> None:
    while True:
        argument = _receive(channel)
        try:
            answer = _pickled((function(argument), None), pickler)
        except Exception as error:
            answer = _pickled((None, _sendable(error)), pickler)
        _send(channel, answer)
        del answer


def _lost(process: BaseProcess) -> DataError:
    process.join(_SECONDS_TO_END)
    status = process.exitcode or 0
    if status == -signal.SIGKILL:
        return DataError("A data worker was killed, which is often a sign of too little memory. Lower data.workers.")
    how = f"with {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
    return DataError(f"A data worker ended {how}. A decoder may have crashed on one of the rows that it was reading.")


@dataclass(frozen=True)
class _Worker:
    process: BaseProcess
    channel: socket.socket


class WorkerPool[A, R]:
    """Calls `function` in `count` processes, which are forked at once.

    Results come through sockets. Unlike torch's loader this needs no room in /dev/shm, of which a container has little.
    """

    def __init__(self, function: Callable[[A], R], count: int, pickler: type[pickle.Pickler] = pickle.Pickler) -> None:
        self._pickler = pickler
        self._workers = [self._start(function) for _ in range(count)]
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count, "bridge-worker")

    def _start(self, function: Callable[[A], R]) -> _Worker:
        ours, theirs = socket.socketpair()
        with theirs:
            return _Worker(start_worker(lambda: _serve(theirs, function, self._pickler)), ours)

    def submit(self, argument: A) -> Future[R]:
        return self._threads.submit(self.call, argument)

    def call(self, argument: A) -> R:
        """Waits for an idle worker, and then for its result. Several threads may call it."""
        worker = self._idle.get()
        try:
            _send(worker.channel, _pickled(argument, self._pickler))
            result, error = _receive(worker.channel)
        except ConnectionError:
            raise _lost(worker.process) from None
        finally:
            self._idle.put(worker)
        if error is not None:
            raise error
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        stop_workers([worker.process for worker in self._workers])
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.channel.close()
