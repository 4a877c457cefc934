"""What `bridge train` does with its own process: launch ranks, be one of several, or train alone."""

import os
import re
import time
import traceback

import torch

from bridge.errors import ConfigError, UserError
from bridge.training.config import ConfigContainer
from bridge.training.console import lossy_output, say, say_error
from bridge.training.fitting import out_of_memory_advice
from bridge.training.layouts import check_devices, current_ranks
from bridge.training.overrides import override
from bridge.training.runtime import PeerError
from bridge.training.runtime.launch import launch
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.runtime.slurm import SlurmStep, find_step, unused_tasks_notice
from bridge.training.runtime.watchdog import BEAT_SECONDS, GRACE_SECONDS, Watchdog, die_with_launcher
from bridge.training.task import create_task
from bridge.training.train import preflight, train

_LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


@lossy_output()
def train_as_process(config: ConfigContainer, nproc: int) -> int:
    """Runs `bridge train` in this process, or on `nproc` new ones. Returns the exit status."""
    die_with_launcher()
    step = find_step()
    if nproc > 1:
        return _launch_ranks(config, nproc, step)
    if step:
        _become_rank(step)
    if current_ranks() > 1:
        return _train_as_rank(config)
    notice = unused_tasks_notice()
    if notice:
        say(f"Note: {notice}")
    try:
        return _status(train(config).signal)
    except torch.OutOfMemoryError:
        raise ConfigError(out_of_memory_advice(config, 1)) from None


def _status(signal: int | None) -> int:
    return 128 + signal if signal else 0


def _launch_ranks(config: ConfigContainer, nproc: int, step: SlurmStep | None) -> int:
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        raise ConfigError("--nproc starts ranks, and torchrun has already started them. Use one or the other.")
    silence_libraries()
    check_devices(nproc)
    if step is None:  # with other nodes, the ranks must be there to tell them of a mistake
        preflight(create_task(config), nproc)  # mistakes show once, and the ranks find the data indexed
    spelt_out = override(config, {"model.recompute": config.model.wanted_recompute})  # the ranks read it from a file
    return launch(spelt_out, nproc, step=step)


def _become_rank(step: SlurmStep) -> None:
    gpus = torch.cuda.device_count()
    local_rank = step.local_task % gpus if gpus else step.local_task  # with --gpus-per-task, each sees only its own
    os.environ.update(step.variables(), LOCAL_RANK=str(local_rank))


def _train_as_rank(config: ConfigContainer) -> int:
    watchdog = Watchdog()
    rank = int(os.environ["RANK"])
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    try:
        return _status(train(config).signal)
    except UserError as error:
        if local_rank == 0:
            say_error(str(error))
        watchdog.blame(f"Rank {rank}: {error}", status=2)
        if local_rank != 0:  # a node's first rank speaks for it, and a launcher ends the rest when one exits
            watchdog.wait_for([rank - local_rank], 2 * GRACE_SECONDS)
        return 2
    except Exception as error:
        watchdog.exit_now(watchdog.blame(_describe(error, rank, config)))
    finally:
        watchdog.stop()


def _describe(error: Exception, rank: int, config: ConfigContainer) -> str:
    """The cause of a failure, for the other ranks to print. An unexpected error also prints its traceback."""
    if isinstance(error, PeerError):
        return str(error)
    if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
        time.sleep(BEAT_SECONDS)  # the rank that failed first may still be recording why
        return f"Rank {rank} lost its connection to another rank, which has died or been killed."
    if isinstance(error, torch.OutOfMemoryError):
        return f"Rank {rank}: {out_of_memory_advice(config, current_ranks())}"
    traceback.print_exception(error)
    return f"Rank {rank} raised {type(error).__name__}: {error}"
