"""Starts the ranks of a run on this machine.

They get the variables torchrun would give them. Unlike torchrun, this waits as long as a save takes
after a signal, and passes on the exit status of the first rank to fail without a report of its own.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from torch.distributed import TCPStore

from bridge.training.config import ConfigContainer
from bridge.training.console import say_error
from bridge.training.runtime.slurm import SlurmStep
from bridge.training.signals import STOP_SIGNALS, handling

LAUNCHER_PID = "BRIDGE_LAUNCHER_PID"
_GRACE_SECONDS = 20


def _rank_environment(rank: int, ranks: int, rendezvous: TCPStore | SlurmStep) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0))
    defaults = {"OMP_NUM_THREADS": str(max(cores // ranks, 1))}
    local = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(ranks), LAUNCHER_PID: str(os.getpid())}
    if isinstance(rendezvous, SlurmStep):
        return {**defaults, **os.environ, **local, **rendezvous.variables(rank, ranks)}
    job = {
        "RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(rendezvous.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # the launcher holds the port, so no rank races for it
    }
    return {**defaults, "GLOO_SOCKET_IFNAME": "lo", **os.environ, **local, **job}


@contextmanager
def _ranks(
    command: list[str], count: int, output: IO[str] | None, step: SlurmStep | None
) -> Iterator[list[subprocess.Popen[bytes]]]:
    rendezvous = step or TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for rank in range(count):
            # In a session of its own a rank hears Ctrl-C once, from the launcher, and not also from the terminal.
            environment = _rank_environment(rank, count, rendezvous)
            processes.append(subprocess.Popen(command, env=environment, stdout=output, start_new_session=True))
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def launch(config: ConfigContainer, ranks: int, output: IO[str] | None = None, step: SlurmStep | None = None) -> int:
    """Trains on `ranks` processes and returns the exit status. Their progress goes to `output`, or to ours.

    With `step`, they join the ranks that its other tasks launch.
    """
    with tempfile.TemporaryDirectory(prefix="bridge-") as folder:
        path = Path(folder, "config.yaml")
        path.write_text(config.to_yaml(), "utf-8")
        command = [sys.executable, "-m", "bridge.training.cli", "train", str(path)]
        with _ranks(command, ranks, output, step) as processes:

            def forward(number: int) -> None:
                for process in processes:
                    process.send_signal(number)

            with handling(STOP_SIGNALS, forward):
                return _wait(processes, first_rank=step.task * ranks if step else 0)


def _wait(processes: list[subprocess.Popen[bytes]], first_rank: int) -> int:
    """Waits for the ranks, and returns the status of the first to fail. The others then get some time to end."""
    stopped = {128 + number for number in STOP_SIGNALS}
    failure = 0
    deadline = float("inf")
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes]
        for rank, status in enumerate(statuses, first_rank):
            if status and not failure:
                failure = status if status > 0 else 128 - status
                if status < 0 and failure not in stopped:
                    hint = ", often a sign of too little memory" if status == -signal.SIGKILL else ""
                    say_error(f"Rank {rank} was killed by {signal.Signals(-status).name}{hint}.")
                # A rank that stopped on a signal has saved; rank 0 may still be closing its logs.
                deadline = time.monotonic() + _GRACE_SECONDS * (10 if status in stopped else 1)
        if None not in statuses:
            break
        time.sleep(0.05)
    return failure
