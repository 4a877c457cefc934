"""Joins the ranks of a run: gloo on CPUs, NCCL on GPUs, and one rank on its own by the same path."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

from bridge.errors import UserError
from bridge.training.config import ConfigContainer
from bridge.training.runtime import PeerError, cpu, hardware
from bridge.training.timing import StepTimer

# Long, because rank 0 may download or generate while the others wait. A dead rank is noticed by the watchdog.
TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Runtime:
    """This rank's device and process groups, and the ways in which it talks to the other ranks."""

    device: torch.device
    dtype: torch.dtype
    groups: ProcessGroupCollection
    control: dist.ProcessGroup
    """All ranks over gloo, for messages between hosts."""
    saving: dist.ProcessGroup
    """The same again, for the thread that writes checkpoints."""
    timer: StepTimer

    @property
    def rank(self) -> int:
        return self.control.rank()

    @property
    def size(self) -> int:
        """The number of ranks in the run."""
        return self.control.size()

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which logs and writes the run's files."""
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Every rank's `value`, in the order of the ranks. All of them must call it."""
        self.check_peers()
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def any(self, flag: bool) -> bool:
        """Whether any rank has set `flag`. All of them must call it."""
        return self.any_of(flag, False)[0]

    def check_peers(self) -> None:
        """Waits for every rank, and raises `PeerError` if one has failed."""
        self.any(False)

    def any_of(self, first: bool, second: bool) -> tuple[bool, bool]:
        """Whether any rank has set each flag. Raises `PeerError` if a rank has called `announce_failure` instead."""
        counts = torch.tensor([first, second, False], dtype=torch.int64)
        dist.all_reduce(counts, group=self.control)
        any_first, any_second, any_failure = counts.bool().tolist()
        if any_failure:
            raise PeerError("Another rank has failed.")
        return any_first, any_second

    def announce_failure(self, patience: timedelta) -> bool:
        """Answers the other ranks' next `any_of`. False if they ask none, being dead or inside the model."""
        work = dist.all_reduce(torch.tensor([0, 0, 1]), group=self.control, async_op=True)
        try:
            return bool(work.wait(patience))
        except RuntimeError:
            return False

    def synchronize(self) -> None:
        """Waits for the computation. Weights that are being gathered may still be on their way."""
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    @contextmanager
    def together(self) -> Iterator[None]:
        """A user error on any rank is raised on all. The block itself may not communicate after it can fail."""
        failure = None
        try:
            yield
        except UserError as error:
            failure = error
        if self.any(failure is not None):
            raise next(error for error in self.gather(failure) if error)

    def building(self) -> AbstractContextManager[None]:
        """Surrounds the construction of Megatron's models and optimizers."""
        return cpu.tensors_posing_as_cuda() if self.device.type == "cpu" else nullcontext()


def _new_gloo_group() -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=TIMEOUT))


def _join_ranks(device: torch.device) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group(backend, timeout=TIMEOUT)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=TIMEOUT)


@contextmanager
def start_runtime(config: ConfigContainer) -> Iterator[Runtime]:
    """Uses the process group that exists, or else makes one from torchrun's variables and removes it afterwards."""
    parallel = config.parallel
    with ExitStack() as cleanup:
        if hardware.device_type() == "cuda":
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
            torch.cuda.set_device(device)
        else:
            device = torch.device("cpu")
            cleanup.enter_context(cpu.adapted())
            hardware.keep_freed_memory()
        owns_group = not dist.is_initialized()
        if owns_group:
            _join_ranks(device)

        def leave(failure: type[BaseException] | None, *_: object) -> None:
            # After a failure on this rank alone the others are inside a collective, and NCCL would wait for them.
            if failure is None or issubclass(failure, UserError) or dist.get_world_size() == 1 or device.type == "cpu":
                parallel_state.destroy_model_parallel()
                if owns_group:
                    dist.destroy_process_group()

        cleanup.push(leave)
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=parallel.tensor,
            pipeline_model_parallel_size=parallel.pipeline,
            context_parallel_size=parallel.context,
            expert_model_parallel_size=parallel.expert,
            expert_tensor_parallel_size=1,
            distributed_timeout_minutes=int(TIMEOUT.total_seconds() // 60),
        )
        model_parallel_cuda_manual_seed(config.train.seed % 2**32)
        control = _new_gloo_group()
        saving = _new_gloo_group()
        dtype = hardware.dtype_of(hardware.precision(config))
        groups = ProcessGroupCollection.use_mpu_process_groups()
        yield Runtime(device, dtype, groups, control, saving, StepTimer(device))
