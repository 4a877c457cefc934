"""Refuses a parallel layout that cannot work, and names some that can."""

import math
import os
from collections.abc import Iterator
from itertools import islice, product

import torch

from bridge.errors import ConfigError
from bridge.training.config import ParallelConfig
from bridge.training.console import counted
from bridge.training.task import Task

_KINDS = ("tensor", "pipeline", "context", "expert")
_SUGGESTIONS = 8


def _problem(task: Task, parallel: ParallelConfig, ranks: int) -> str | None:
    """Why the task cannot run in this layout on that many ranks, or None if it can."""
    problem = task.layout_problem(parallel)
    if problem:
        return problem
    products = {
        "tensor x pipeline x context": parallel.ranks_per_replica,
        "expert x pipeline": parallel.expert * parallel.pipeline,
    }
    for name, needed in products.items():
        if ranks % needed:
            return f"{name} is {needed}, so the ranks (--nproc) must be a multiple of that"
    return None


def fewest_ranks(parallel: ParallelConfig) -> int:
    """The smallest number of ranks that a layout runs on."""
    return math.lcm(parallel.ranks_per_replica, parallel.expert * parallel.pipeline)


def describe(parallel: ParallelConfig) -> str:
    """A layout as the overrides that give it. Empty for plain data parallelism."""
    settings = [f"parallel.{kind}={getattr(parallel, kind)}" for kind in _KINDS if getattr(parallel, kind) > 1]
    if parallel.shard:
        settings.append("parallel.shard=true")
    return " ".join(settings)


def _working_layouts(task: Task, ranks: int) -> Iterator[ParallelConfig]:
    """Every layout in which the task can run on that many ranks, those with the fewest kinds of parallelism first."""
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    all_sizes = product(divisors, repeat=len(_KINDS))
    for sizes in sorted(all_sizes, key=lambda sizes: (-sizes.count(1), sizes[::-1])):
        layout = ParallelConfig.model_validate(dict(zip(_KINDS, sizes, strict=True)))
        if _problem(task, layout, ranks) is None:
            yield layout


def check_layout(task: Task, ranks: int) -> None:
    """Refuses the config's layout if it cannot run on that many ranks, and lists some that can."""
    problem = _problem(task, task.config.parallel, ranks)
    if problem is None:
        return
    refused = describe(task.config.parallel) or "This layout"
    suggested = islice(_working_layouts(task, ranks), _SUGGESTIONS)
    listed = "".join(f"\n  {describe(layout) or 'data parallel alone'}" for layout in suggested)
    raise ConfigError(f"{refused} cannot run on {counted(ranks, 'rank')}: {problem}. Layouts that can:{listed}")


def check_devices(local_ranks: int) -> None:
    """Refuses more ranks on this machine than it has GPUs. On CPUs any number will do."""
    if not torch.cuda.is_available():
        return
    found = torch.cuda.device_count()
    if local_ranks > found:
        raise ConfigError(f"{local_ranks} ranks need as many GPUs, and this machine has {found}. Lower --nproc.")


def current_ranks() -> int:
    """The size of the job that this process belongs to."""
    if torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1"))
