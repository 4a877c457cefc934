"""Chooses the settings that were left to the GPU's memory, and says what would make a run fit that does not.

What is chosen here changes speed and memory, and not the run. Whatever would change the run is only advised.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from bridge.errors import UserError
from bridge.training.console import say
from bridge.training.layouts import check_layout
from bridge.training.overrides import override
from bridge.training.runtime import hardware
from bridge.training.task import Task, create_task

if TYPE_CHECKING:
    from bridge.training.config import ConfigContainer
    from bridge.training.runtime.distributed import Runtime

type Changes = dict[str, Any]

GIB = 1 << 30
# Below the last of these the host cannot keep a GPU busy, which costs more than recomputing.
_EFFICIENT_PACKS = (8192, 4096, 2048)
_SMALL_PACKS = (1024, 512)
_TRUSTED_SHARE = 0.9  # the estimate may be a tenth too low
# Weights and their state are counted exactly. Where they leave little room, a fifth of that room is the margin.
_COUNTED_USES = ("weights", "gradients", "optimizer")
_TRUSTED_SHARE_OF_ROOM = 0.8
_ADVISED_RANK = 16
_ADVISED_EXPERT_RANKS = (4, 1)
_MOST_ADVISED_RANKS = 512
_LEFT_TO_MEMORY = {"model.recompute": "auto", "model.offload": "auto", "train.micro_batch_tokens": None}


def spelt(changes: Changes) -> str:
    """As on the command line."""
    words = {True: "true", False: "false", None: "null"}
    return " ".join(f"{key}={words[v] if isinstance(v, bool | None) else v}" for key, v in changes.items())


@dataclass(frozen=True)
class Plan:
    chosen: Changes
    """Values for the settings that were unset."""
    memory: dict[str, int]
    """Estimated bytes on the fullest device, by use."""
    pack_tokens: int

    @property
    def total(self) -> int:
        return sum(self.memory.values())


@dataclass(frozen=True)
class Remedy:
    changes: Changes
    ranks: int | None
    """Set if it takes more GPUs."""
    memory_bytes: int

    def __str__(self) -> str:
        more_gpus = "" if self.ranks is None else f" --nproc {self.ranks}"
        return f"{spelt(self.changes)}{more_gpus}".strip()


@contextmanager
def configured(task: Task, config: ConfigContainer) -> Iterator[None]:
    """For settings that neither the model's description nor its rows depend on."""
    own = task.config
    task.config = config
    try:
        yield
    finally:
        task.config = own


def _choices(task: Task) -> list[Changes]:
    """Fastest first. The last needs the least memory."""
    model = task.config.model
    savings: list[Changes] = [{}]
    if model.wanted_recompute == "auto":
        ways: list[Any] = [False, "keep_attention", True] if task.can_recompute else [False]
        ways = [True] if model.offload is True else ways
        savings = [{"model.recompute": way} for way in ways]
    if model.offload == "auto" and savings[-1].get("model.recompute", model.recompute):
        savings.append(savings[-1] | {"model.offload": True})
    if task.config.train.micro_batch_tokens is not None:
        return savings
    choices = [saving | {"train.micro_batch_tokens": size} for saving in savings for size in _EFFICIENT_PACKS]
    return choices + [savings[-1] | {"train.micro_batch_tokens": size} for size in _SMALL_PACKS]


class Planner:
    def __init__(self, task: Task, budget: float) -> None:
        """`budget` is in bytes on each GPU."""
        self._task = task
        self._budget = budget
        self._largest_pack = cache(self._find_largest_pack)

    def _find_largest_pack(self, capacity: int, data_ranks: int) -> int:
        with configured(self._task, override(self._task.config, {"train.micro_batch_tokens": capacity})):
            return self._task.describe_data(data_ranks, 0).largest_pack

    def _estimate(self, task: Task, choice: Changes, ranks: int) -> Plan | None:
        try:
            config = override(task.config, choice)
        except UserError:  # this kind of model has no such setting
            return None
        tokens = self._largest_pack(hardware.micro_batch_tokens(config), ranks // config.parallel.ranks_per_replica)
        with configured(task, config):
            return Plan(choice, task.estimate_memory(ranks, tokens), tokens)

    def plan(self, ranks: int, task: Task | None = None) -> Plan:
        """The fastest that fits with room to spare, or else the leanest. Another `task` must have the same rows."""
        task = task or self._task
        choices = _choices(task)
        leanest = next(filter(None, (self._estimate(task, choice, ranks) for choice in reversed(choices))))
        if leanest.total > self._budget:
            return leanest
        counted = sum(leanest.memory.get(use, 0) for use in _COUNTED_USES)
        with_margin_of_room = counted + _TRUSTED_SHARE_OF_ROOM * (self._budget - counted)
        enough = max(_TRUSTED_SHARE * self._budget, with_margin_of_room, leanest.total)
        plans = filter(None, (self._estimate(task, choice, ranks) for choice in choices))
        return next(plan for plan in plans if plan.total <= enough)

    def _try(self, task: Task, changes: Changes, ranks: int) -> int | None:
        """The bytes that the run would then need, if it works and fits."""
        try:
            with configured(task, override(task.config, changes)):
                check_layout(task, ranks)
                plan = self.plan(ranks, task)
        except UserError:
            return None
        return plan.total if plan.total <= self._budget else None

    def _layouts(self, ranks: int) -> Iterator[Changes]:
        parallel = self._task.config.parallel
        yield {}
        shard = {} if parallel.shard else {"parallel.shard": True}
        if ranks > 1 and shard:
            yield shard
        replicas = ranks // parallel.ranks_per_replica
        for factor in (2, 4, 8):
            if replicas % factor == 0:
                yield shard | {"parallel.context": parallel.context * factor}

    def _methods(self) -> Iterator[Changes]:
        """Each trains less, or less exactly, than the one before."""
        config = self._task.config
        yield {}
        if config.optimizer.state == "fp32":
            yield {"optimizer.state": "bf16"}
        lora = {} if config.lora.enabled else {"lora.rank": _ADVISED_RANK}
        if lora:
            yield lora
        quantised = lora if config.model.quantize else lora | {"model.quantize": "nf4"}
        if quantised != lora:
            yield quantised
        for rank in _ADVISED_EXPERT_RANKS:
            if rank < (config.lora.expert_rank or config.lora.rank or 0):
                yield quantised | {"lora.expert_rank": rank}

    def _first_that_fits(self, method: Changes, ranks: int) -> Remedy | None:
        config = self._task.config
        current: Changes = {"model.recompute": config.model.wanted_recompute, "model.offload": config.model.offload}
        current |= {"train.micro_batch_tokens": config.train.micro_batch_tokens}
        unset = {key: value for key, value in _LEFT_TO_MEMORY.items() if current[key] != value}
        try:
            task = create_task(override(config, method)) if method else self._task
            task.check_settings()
        except UserError:
            return None
        for layout in self._layouts(ranks):
            for changes in ({}, unset) if unset else ({},):
                needed = self._try(task, changes | layout, ranks)
                if needed is not None:
                    return Remedy(changes | layout | method, None, needed)
        return None

    def remedies(self, ranks: int) -> list[Remedy]:
        """The mildest change that fits on these GPUs, and the fewest GPUs on which the run fits as it is."""
        on_these = next(filter(None, (self._first_that_fits(method, ranks) for method in self._methods())), None)
        remedies = [] if on_these is None else [on_these]
        keeps_the_run = on_these is not None and not any(
            key.startswith(("lora", "model.quantize", "optimizer")) for key in on_these.changes
        )
        more = 2 * ranks
        while not keeps_the_run and more <= _MOST_ADVISED_RANKS:
            found = self._first_that_fits({}, more)
            if found is not None:
                return [*remedies, Remedy(found.changes, more, found.memory_bytes)]
            more *= 2
        return remedies


def describe_remedies(remedies: list[Remedy]) -> str:
    if not remedies:
        return "No setting makes it fit. Take a larger GPU or a smaller model, or lower data.max_length."
    return "It would fit with:" + "".join(f"\n  {r}  (about {r.memory_bytes / GIB:.1f} GiB)" for r in remedies)


def fit_to_devices(task: Task, runtime: Runtime) -> None:
    """Settles `task.config` for the GPU with the least free memory, so that all ranks make the same packs."""
    free = hardware.free_gpu_memory()
    if free is None:
        return
    budget = min(runtime.gather(free))
    planner = Planner(task, budget)
    try:
        plan = planner.plan(runtime.size)
    except UserError:  # a model of the user's own has no estimate, and keeps the defaults
        return
    task.config = override(task.config, plan.chosen)
    if plan.chosen:
        say(f"Chosen for {budget / GIB:.1f} GiB of free GPU memory: {spelt(plan.chosen)}")
    if plan.total > budget:
        say(f"Note: by its estimate of {plan.total / GIB:.1f} GiB, this run may not fit")


def out_of_memory_advice(config: ConfigContainer, ranks: int) -> str:
    """The estimate may have been too low, so the remedies also need a tenth less than it."""
    try:
        task = create_task(config)
        task.check_settings()
        capacity = hardware.gpu_memory() or math.inf
        failed = Planner(task, capacity).plan(ranks)
        budget = min(capacity, _TRUSTED_SHARE * failed.total)
        planner = Planner(task, budget)
        leaner = planner.plan(ranks)
        fits_leaner = leaner.total <= budget
        remedies = [Remedy(leaner.chosen, None, leaner.total)] if fits_leaner else planner.remedies(ranks)
    except UserError:
        return "The GPU is out of memory. Lower train.micro_batch_tokens, or set model.recompute=true."
    return f"The GPU is out of memory. {describe_remedies(remedies)}"
