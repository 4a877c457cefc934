"""Makes each step's batch ahead of time: in a pool of workers where the task allows it, and into pinned memory."""

import copy
import pickle
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import is_dataclass
from typing import Any, Self

import torch
from torch import Tensor

from bridge.data.workers import WorkerPool, can_fork, worker_count
from bridge.training.batch import Batch
from bridge.training.runtime.distributed import Runtime
from bridge.training.task import Task

MOST_STEPS_AHEAD = 32
"""What `Task.plan_batch` promises."""
_SPARE_STEPS = 2
# Each worker holds a batch, and on a CPU the model needs the cores.
_MOST_DEFAULT_WORKERS = {"cuda": 8, "cpu": 2}


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of nested lists, tuples, dicts and dataclasses, with their tensors changed. Other objects are shared."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    if type(value) is dict:
        return {key: map_tensors(item, change) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
        changed = copy.copy(value)
        vars(changed).update(map_tensors(vars(value), change))
        return changed
    return value


def _pinned(tensor: Tensor) -> Tensor:
    is_expanded = 0 in tensor.stride()  # such a view cannot be written to, and so neither can its pinned copy
    return tensor.pin_memory() if tensor.is_cpu and tensor.layout == torch.strided and not is_expanded else tensor


def _storage_of(content: Any, dtype: torch.dtype) -> Any:
    storage = torch.from_numpy(content).untyped_storage()
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


class TensorPickler(pickle.Pickler):
    """Hands each tensor's storage over as an array, which is sent without a copy.

    torch would write it with `torch.save`, in a form that megatron-core then keeps it from loading.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._contents: dict[tuple[int, int], Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.UntypedStorage):
            return _storage_of, (self._content(value), torch.uint8)
        if isinstance(value, torch.TypedStorage):
            return _storage_of, (self._content(value._untyped_storage), value.dtype)
        return NotImplemented

    def _content(self, storage: torch.UntypedStorage) -> Any:
        """One array for all the views of a storage."""
        key = storage.data_ptr(), storage.nbytes()
        if key not in self._contents:
            self._contents[key] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        return self._contents[key]


class BatchLoader:
    """Forks its workers at once. Create it before the model, or they would keep a copy of each page that it changes."""

    def __init__(self, task: Task, runtime: Runtime) -> None:
        self._task = task
        self._runtime = runtime
        self._upcoming: dict[int, Future[Batch]] = {}
        self._cleanup = ExitStack()
        self._pool: WorkerPool[Any, Batch] | None = None
        self.workers = self._worker_count() if task.loading == "pool" and can_fork() else 0
        self._steps_ahead = self.workers + _SPARE_STEPS if self.workers else 1
        self._planner = self._threads(1)
        self._receivers = self._threads(self.workers or 1)
        if self.workers:
            self._pool = WorkerPool(lambda plan: task.load_batch(plan, runtime), self.workers, TensorPickler)
            self._cleanup.enter_context(self._pool)

    def _worker_count(self) -> int:
        data = self._task.config.data
        most = MOST_STEPS_AHEAD - _SPARE_STEPS if data.workers else _MOST_DEFAULT_WORKERS[self._runtime.device.type]
        return min(worker_count(data), most)

    def _threads(self, count: int) -> ThreadPoolExecutor:
        threads = ThreadPoolExecutor(count, "bridge-data", initializer=self._use_own_device)
        self._cleanup.callback(threads.shutdown, cancel_futures=True)
        return threads

    def _use_own_device(self) -> None:
        """Or pinning would open a context on the first GPU, from every rank."""
        if self._runtime.device.type == "cuda":
            torch.cuda.set_device(self._runtime.device)

    def _load(self, step: int, plan: Future[Any] | None) -> Batch:
        batch = self._pool.call(plan.result()) if self._pool and plan else self._task.batch(step, self._runtime)
        if self._runtime.device.type == "cuda":
            batch.micro_batches = map_tensors(batch.micro_batches, _pinned)
        return batch

    def _request(self, step: int) -> None:
        if step not in self._upcoming:
            plan = self._planner.submit(self._task.plan_batch, step) if self._pool else None
            self._upcoming[step] = self._receivers.submit(self._load, step, plan)

    def look_ahead(self, step: int, last_step: int) -> None:
        """Begins to load `step`, and those after it that there is room for."""
        for upcoming in range(step, min(step + self._steps_ahead, last_step + 1)):
            self._request(upcoming)

    def take(self, step: int, last_step: int) -> Batch:
        """Steps are taken in order. An error in loading one is raised only when it is taken."""
        self._request(step)
        batch = self._upcoming.pop(step).result()
        self.look_ahead(step + 1, last_step)
        return batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        self._upcoming.clear()
