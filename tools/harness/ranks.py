"""Worker processes that outlive a test, and keep what they have imported and compiled."""

import gc
import os
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from bridge.errors import UserError
from harness.forks import process_context, replace_environment

TIMEOUT_SECONDS = 240


def _join(store: dist.Store, rank: int, ranks: int) -> None:
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    # Otherwise a rank whose call fails at once hangs up while another is still connecting.
    store.set(f"joined/{rank}", "")
    store.wait([f"joined/{other}" for other in range(ranks)])


def _serve(rank: int, connection: Connection) -> None:
    own = {"OMP_NUM_THREADS": "1", "RANK": str(rank), "LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
    while True:
        try:
            store, ranks, environment, function, arguments = connection.recv()
        except EOFError:
            return
        replace_environment(environment | own)
        _join(dist.FileStore(store, ranks), rank, ranks)
        try:
            outcome = function(*arguments)
        except UserError as error:
            outcome = error
        except BaseException:
            connection.send(RuntimeError(f"rank {rank}: {traceback.format_exc()}"))
            return
        dist.destroy_process_group()
        connection.send(outcome)
        del outcome
        gc.collect()
        gc.freeze()  # so that the collection at the end of a run skips what this call has imported


class Ranks:
    def __init__(self) -> None:
        self._workers: list[tuple[Any, Connection]] = []

    def run(self, ranks: int, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Calls an importable function on every rank of a new process group. A user error must reach them all."""
        context = process_context()
        while len(self._workers) < ranks:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(len(self._workers), theirs))
            process.start()
            theirs.close()
            self._workers.append((process, ours))

        connections = [connection for _, connection in self._workers[:ranks]]
        with tempfile.TemporaryDirectory() as folder:
            for connection in connections:
                connection.send((f"{folder}/store", ranks, dict(os.environ), function, arguments))
            try:
                outcomes = _collect(connections)
            except BaseException:
                self.close()
                raise
        errors = [outcome for outcome in outcomes if isinstance(outcome, UserError)]
        if errors:
            assert len(errors) == ranks, f"only {len(errors)} of {ranks} ranks raised {errors[0]}"
            raise errors[0]
        return outcomes

    def close(self) -> None:
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers.clear()


def _collect(connections: list[Connection]) -> list[Any]:
    outcomes: dict[Any, Any] = {}
    while len(outcomes) < len(connections):
        waiting = [connection for connection in connections if connection not in outcomes]
        ready: list[Any] = wait(waiting, TIMEOUT_SECONDS)
        if not ready:
            raise TimeoutError(f"{len(waiting)} ranks hang; the others gave {list(outcomes.values())}")
        outcome = ready[0].recv()
        outcomes[ready[0]] = outcome
        if isinstance(outcome, RuntimeError):
            raise outcome
    return [outcomes[connection] for connection in connections]
