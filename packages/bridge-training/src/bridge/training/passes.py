"""Takes a batch through Megatron's schedule, and averages what it reports over all ranks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor, nn

from bridge.training.runtime.distributed import Runtime
from bridge.training.state import GlobalState
from bridge.training.task import LOSS, Batch, LossFunction

type ForwardStep = Callable[[Iterator[Any], nn.Module], tuple[Tensor, LossFunction | None]]


def run_schedule(
    model: nn.Module,
    step: ForwardStep,
    micro_batches: Sequence[Any],
    runtime: Runtime,
    *,
    forward_only: bool,
    force_all_reduce: bool = False,
) -> list[Any]:
    """What the loss function reported for each micro-batch; nothing before the last pipeline stage."""
    stages = runtime.groups.pp
    schedule = get_forward_backward_func(pp_size=stages.size(), vp_size=None)
    return schedule(
        forward_step_func=step,
        data_iterator=iter(micro_batches),
        model=[model],
        num_microbatches=len(micro_batches),
        seq_length=0,  # packs vary, so stages tell each other their shapes
        micro_batch_size=1,
        forward_only=forward_only,
        p2p_communicator=P2PCommunicator(stages, model.config) if stages.size() > 1 else None,
        pg_collection=runtime.groups,
        force_all_reduce=force_all_reduce,
    )


def run_pass(state: GlobalState, batch: Batch, training: bool) -> None:
    """Runs the task's forward step on a batch, and adds what it reports to `state.reports`."""
    state.task.before_pass(state, batch)
    model = state.model[0]
    model.train(training)
    step = partial(state.task.forward_step, state)
    # gloo's reduce-scatter is an all-reduce on a copy of the gradient buffer.
    all_reduces = state.runtime.device.type == "cpu" and not state.cfg.parallel.overlap
    with torch.set_grad_enabled(training):
        state.reports += run_schedule(
            model, step, batch.micro_batches, state.runtime, forward_only=not training, force_all_reduce=all_reduces
        )


def reduce_means(state: GlobalState) -> dict[str, Tensor]:
    """Empties `state.reports`. Ranks that repeat a sum repeat its count, so each mean is the global one."""
    names = [LOSS, *state.task.reported]
    totals = torch.zeros(len(names), 2, dtype=torch.float64, device=state.runtime.device)
    for report in state.reports:
        for name, sum_and_count in report.items():
            totals[names.index(name)] += sum_and_count
    state.reports.clear()
    dist.all_reduce(totals)
    means = totals[:, 0] / totals[:, 1]
    return dict(zip(["loss", *names[1:]], means.unbind(), strict=True))


def to_host(values: dict[str, Tensor]) -> dict[str, float]:
    """Reads scalars from the device, with one wait for all of them."""
    stacked = torch.stack([value.double() for value in values.values()])
    return dict(zip(values, stacked.tolist(), strict=True))


def take_means(state: GlobalState) -> dict[str, float]:
    return to_host(reduce_means(state))
