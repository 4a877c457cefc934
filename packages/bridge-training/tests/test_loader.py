"""The loader, with tasks that do nothing but make batches."""

import multiprocessing
import os
import signal
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from bridge.data.config import DataConfig
from bridge.errors import DataError
from bridge.training.batch import Batch
from bridge.training.loader import BatchLoader, map_tensors

RUNTIME = SimpleNamespace(device=torch.device("cpu"))


class Steps:
    """`make` gives a step's one micro-batch."""

    def __init__(self, make, loading="pool", workers=2):
        self.make, self.loading, self.planned = make, loading, []
        self.config = SimpleNamespace(data=DataConfig(workers=workers))

    def plan_batch(self, step):
        self.planned.append(step)
        return step

    def batch(self, step, runtime):
        return Batch([self.make(step)], 0, 0, 0.0)

    load_batch = batch


def taken(task, steps, first=1):
    with BatchLoader(task, RUNTIME) as loader:
        return [loader.take(step, steps).micro_batches[0] for step in range(first, steps + 1)]


def is_running(pid):
    return any(child.pid == pid for child in multiprocessing.active_children())


def test_workers_load_steps_side_by_side_and_they_arrive_in_order():
    barrier = multiprocessing.get_context("fork").Barrier(3)

    def make(step):
        if step in (6, 7, 8):
            barrier.wait(60)
        return step, os.getpid()

    task = Steps(make, workers=3)
    steps, pids = zip(*taken(task, 12, first=5), strict=True)
    assert list(steps) == task.planned == list(range(5, 13))
    assert len(set(pids) - {os.getpid()}) == 3
    assert not any(map(is_running, pids))


def test_a_task_that_asks_for_no_pool_is_loaded_in_this_process_one_step_ahead():
    made, third = [], threading.Event()

    def make(step):
        made.append(step)
        if step == 3:
            third.set()
        return lambda: step  # which cannot be pickled

    with BatchLoader(Steps(make, loading="next"), RUNTIME) as loader:
        assert [loader.take(step, 100).micro_batches[0]() for step in (1, 2)] == [1, 2]
        assert third.wait(60)
    assert made == [1, 2, 3]


def test_tensors_arrive_with_their_values_types_and_strides():
    def make(step):
        whole = torch.arange(3 * 400 * 500, dtype=torch.float32).view(3, 400, 500)
        views = [whole.permute(1, 2, 0), whole[1, 5:9, ::2], whole[0, 0].expand(4, -1), whole[:, :0]]
        others = [
            torch.tensor(step),
            torch.zeros(0, 3),
            torch.nn.Parameter(torch.ones(2)),
            torch.ones(2).to(torch.uint16),
        ]
        return [*views, whole.bfloat16(), whole > 7, *others]

    (arrived,) = taken(Steps(make), 1)
    for tensor, expected in zip(arrived, make(1), strict=True):
        assert torch.equal(tensor, expected)
        assert (tensor.dtype, tensor.stride()) == (expected.dtype, expected.stride())
    arrived[0].zero_()
    assert not arrived[1].any()


@pytest.mark.parametrize("error", [DataError("No."), KeyError("fault")])
def test_an_error_is_raised_at_its_own_step(error):
    def make(step):
        if step == 3:
            raise error
        return step

    with BatchLoader(Steps(make), RUNTIME) as loader:
        assert [loader.take(step, 9).micro_batches for step in (1, 2)] == [[1], [2]]
        with pytest.raises(type(error)) as raised:
            loader.take(3, 9)
    assert raised.value.args == error.args
    assert ("in make" in "".join(getattr(raised.value, "__notes__", []))) == isinstance(error, KeyError)


def test_a_worker_outlives_a_signal_to_the_whole_job_and_one_that_is_killed_is_reported():
    def make(step):
        os.kill(os.getpid(), signal.SIGKILL if step == 3 else signal.SIGTERM)
        return step

    with BatchLoader(Steps(make, workers=1), RUNTIME) as loader:
        assert [loader.take(step, 9).micro_batches for step in (1, 2)] == [[1], [2]]
        with pytest.raises(DataError, match="A data worker was killed"):
            loader.take(3, 9)


def test_every_tensor_of_a_batch_is_reached_for_pinning():
    @dataclass(frozen=True)
    class Part:
        values: torch.Tensor
        further: object

    part = Part(torch.zeros(1), [(torch.zeros(1), "text"), {"key": Part(torch.zeros(1), None)}])
    changed = map_tensors(part, lambda tensor: tensor + 1)
    assert changed == Part(torch.ones(1), [(torch.ones(1), "text"), {"key": Part(torch.ones(1), None)}])
    assert part.values == 0
