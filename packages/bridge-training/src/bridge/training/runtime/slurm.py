"""Makes one job of the tasks that `srun` starts."""

import os
import re
from dataclasses import dataclass

from bridge.errors import ConfigError

# Below the ports that Linux gives to outgoing connections.
_PORTS = range(20_000, 30_000)


@dataclass(frozen=True)
class SlurmStep:
    """One `srun`, as this task sees it."""

    task: int
    tasks: int
    local_task: int
    """The task's number on its node."""
    address: str
    port: int

    def variables(self, local_rank: int = 0, ranks_per_task: int = 1) -> dict[str, str]:
        """What torchrun would tell one of this task's ranks about the job."""
        return {
            "RANK": str(self.task * ranks_per_task + local_rank),
            "WORLD_SIZE": str(self.tasks * ranks_per_task),
            "MASTER_ADDR": self.address,
            "MASTER_PORT": str(self.port),
        }


def first_host(hosts: str) -> str:
    """The first host of a Slurm node list, such as `gpu07` of `gpu[07-09,12],cpu1`."""
    lowest = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts)
    return lowest.partition(",")[0]


def _text(name: str) -> str:
    if not os.environ.get(name):
        raise ConfigError(f"SLURM_STEP_NUM_TASKS says that srun started this task, but {name} is not set.")
    return os.environ[name]


def _number(name: str, default: int | None = None) -> int:
    if default is not None and name not in os.environ:
        return default
    if not _text(name).isdecimal():
        raise ConfigError(f"{name} is {_text(name)!r}, which is no whole number.")
    return int(_text(name))


def find_step() -> SlurmStep | None:
    """None unless `srun` started this process beside others, and nothing else has given it a rank.

    A batch script has SLURM_NTASKS and SLURM_PROCID too, though it is only one process. So the step's variables decide.
    """
    is_settled = "RANK" in os.environ or os.environ.get("WORLD_SIZE") == "1"
    is_shell = "SLURM_PTY_PORT" in os.environ  # `srun --pty bash`
    if is_settled or is_shell:
        return None
    tasks = _number("SLURM_STEP_NUM_TASKS", 1)
    if tasks == 1:
        return None
    # Jobs and steps that share a node each get a port of their own.
    port = _PORTS[(10 * _number("SLURM_JOB_ID", 0) + _number("SLURM_STEP_ID", 0)) % len(_PORTS)]
    return SlurmStep(
        task=_number("SLURM_PROCID"),
        tasks=tasks,
        local_task=_number("SLURM_LOCALID"),
        address=os.environ.get("MASTER_ADDR") or first_host(_text("SLURM_STEP_NODELIST")),
        port=_number("MASTER_PORT", port),
    )


def unused_tasks_notice() -> str | None:
    """A notice for a process that is about to train alone, if Slurm gave its job several tasks."""
    tasks = _number("SLURM_NTASKS", 1)
    if tasks == 1 or "SLURM_STEP_NUM_TASKS" in os.environ or "WORLD_SIZE" in os.environ:
        return None
    return f"Slurm gave this job {tasks} tasks, and only one process trains. Start `bridge train` with srun to use all"
