"""`bridge train` as a real process, and the ordinary accidents that befall one."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import psutil

from bridge.training.checkpoint.folder import RunFolder
from bridge.training.config import ConfigContainer
from harness.forks import BRIDGE, Forked

PATIENCE = 240


class Training(Forked):
    """Prints to a pipe, or to a terminal, that this object reads. `output` is what has arrived so far."""

    def __init__(
        self,
        config: ConfigContainer,
        ranks: int = 1,
        *,
        on_terminal: bool = False,
        program: Sequence[object] = BRIDGE,
        variables: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self.folder = RunFolder(Path(cwd or ".", str(config.output)))
        self.output = ""
        self._has_launcher = ranks > 1
        settings = self.folder.path.absolute().with_name(f"{self.folder.path.name}-{time.monotonic_ns()}.yaml")
        settings.write_text(config.to_yaml())

        reading, writing = os.openpty() if on_terminal else os.pipe()
        os.set_blocking(reading, False)
        self._reading: int | None = reading
        arguments = [*program, "train", settings, "--nproc", ranks]
        super().__init__(arguments, env={**os.environ, **(variables or {})}, cwd=cwd, stdout=writing, stderr=writing)
        os.close(writing)

    def _read(self) -> None:
        if self._reading is None:
            return
        with contextlib.suppress(OSError):  # nothing is waiting, or the terminal's other end has closed
            for text in iter(partial(os.read, self._reading, 1 << 16), b""):
                self.output += text.decode(errors="replace")

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while True:
            has_ended = self.poll() is not None
            self._read()
            if condition():
                return
            if has_ended or time.monotonic() > deadline:
                raise AssertionError(f"The run has status {self.returncode}, and printed:\n{self.output}")
            time.sleep(0.01)

    def wait_for_step(self, step: int) -> None:
        self.wait_until(lambda: steps_logged(self.folder) >= step)

    def finish(self) -> int:
        """Returns the exit status."""
        self.wait_until(lambda: self.poll() is not None)
        self._read()
        return self.wait()

    def ranks(self) -> list[psutil.Process]:
        process = psutil.Process(self.pid)
        return process.children() if self._has_launcher else [process]  # a rank's children are its workers

    def lose_reader(self) -> None:
        if self._reading is not None:
            os.close(self._reading)
            self._reading = None

    def interrupt_pipeline(self) -> None:
        """Ctrl-C on `bridge train 2>&1 | tee log`, which also ends tee."""
        self.lose_reader()
        os.killpg(self.pid, signal.SIGINT)

    def hang_up(self) -> None:
        self.lose_reader()
        os.killpg(self.pid, signal.SIGHUP)

    def __exit__(self, *details: object) -> None:
        """Also waits for the ranks, which hold the run folder until they have died with their launcher."""
        ranks = []
        with contextlib.suppress(psutil.NoSuchProcess):
            ranks = self.ranks() if self.poll() is None else []
        super().__exit__(*details)
        self.lose_reader()
        deadline = time.monotonic() + PATIENCE
        while any(map(_is_alive, ranks)):
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, PATIENCE)
            time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def slurm_task(task: int, tasks: int, port: int) -> dict[str, str]:
    """What `srun --ntasks-per-node=1` sets, for nodes that are all this machine."""
    return {
        "SLURM_JOB_ID": "42",
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": str(tasks),
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_STEP_NODELIST": f"127.0.0.[1-{tasks}]",
        "SLURM_PROCID": str(task),
        "SLURM_LOCALID": "0",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
    }


@contextlib.contextmanager
def slurm_tasks(config: ConfigContainer, program: Sequence[object], tasks: int = 2) -> Iterator[list[Training]]:
    """A rank for each task. Unlike those of `--nproc`, they all run `program`."""
    port = free_port()
    with contextlib.ExitStack() as started:
        trainings = []
        for task in range(tasks):
            variables = slurm_task(task, tasks, port) | {"SLURM_LOCALID": str(task)}
            trainings.append(started.enter_context(Training(config, program=program, variables=variables)))
        yield trainings


def steps_logged(folder: RunFolder) -> int:
    return folder.metrics.read_bytes().count(b"\n") if folder.metrics.is_file() else 0


def fail_writes(process: psutil.Process, beyond: int) -> None:
    """From now on the system refuses to let the process make a file larger than that, as a full disk would."""
    process.rlimit(resource.RLIMIT_FSIZE, (beyond, resource.RLIM_INFINITY))
