"""Refuses a parallel layout that cannot work, and names some that can."""

import math
import os
from itertools import product

import torch

from bridge.errors import ConfigError
from bridge.training.config import ParallelConfig
from bridge.training.task import Task

_KINDS = ("tensor", "pipeline", "context", "expert")
_SUGGESTIONS = 8


def _problem(task: Task, parallel: ParallelConfig, ranks: int) -> str | None:
    if problem := task.layout_problem(parallel):
        return problem
    if ranks % (needed := parallel.ranks_per_replica):
        return f"tensor x pipeline x context is {needed}, so the ranks (--nproc) must be a multiple of that"
    if ranks % (needed := parallel.expert * parallel.pipeline):
        return f"expert x pipeline is {needed}, so the ranks (--nproc) must be a multiple of that"
    return None


def fewest_ranks(parallel: ParallelConfig) -> int:
    return math.lcm(parallel.ranks_per_replica, parallel.expert * parallel.pipeline)


def describe(parallel: ParallelConfig) -> str:
    settings = [f"parallel.{kind}={getattr(parallel, kind)}" for kind in _KINDS if getattr(parallel, kind) > 1]
    if parallel.shard:
        settings.append("parallel.shard=true")
    return " ".join(settings)


def check_layout(task: Task, ranks: int) -> None:
    if (problem := _problem(task, task.config.parallel, ranks)) is None:
        return
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    simplest_first = sorted(product(divisors, repeat=len(_KINDS)), key=lambda sizes: (-sizes.count(1), sizes[::-1]))
    candidates = (ParallelConfig.model_validate(dict(zip(_KINDS, sizes, strict=True))) for sizes in simplest_first)
    working = [describe(c) or "data parallel alone" for c in candidates if _problem(task, c, ranks) is None]
    raise ConfigError(
        f"{describe(task.config.parallel) or 'This layout'} cannot run on {ranks} rank{'s' * (ranks > 1)}: {problem}. "
        "Layouts that can:" + "".join(f"\n  {layout}" for layout in working[:_SUGGESTIONS])
    )


def check_devices(local_ranks: int) -> None:
    if torch.cuda.is_available() and local_ranks > (found := torch.cuda.device_count()):
        raise ConfigError(f"{local_ranks} ranks need as many GPUs, and this machine has {found}. Lower --nproc.")


def current_ranks() -> int:
    """The size of the job that this process belongs to."""
    if torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1"))
