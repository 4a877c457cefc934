"""What `bridge train` does with its own process: launch ranks, be one of several, or train alone."""

import os
import re
import time
import traceback

import torch

from bridge.errors import ConfigError, UserError
from bridge.training.config import ConfigContainer
from bridge.training.console import say_error
from bridge.training.layouts import check_devices, current_ranks
from bridge.training.runtime.launch import launch
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.runtime.watchdog import BEAT_SECONDS, Watchdog, die_with_launcher, exit_now
from bridge.training.task import create_task
from bridge.training.train import preflight, train

_LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")
_OUT_OF_MEMORY = (
    "The GPU is out of memory. Lower train.micro_batch_tokens, set model.recompute=true or lora.rank=16, "
    "or use more GPUs. `bridge check` estimates what each needs."
)


def train_as_process(config: ConfigContainer, nproc: int) -> int:
    """Returns the exit status."""
    die_with_launcher()
    if nproc > 1:
        if "WORLD_SIZE" in os.environ:
            raise ConfigError("--nproc starts ranks, and torchrun has already started them. Use one or the other.")
        silence_libraries()
        check_devices(nproc)
        preflight(create_task(config), nproc)  # mistakes show once, and the ranks find the data indexed
        return launch(config, nproc)
    if current_ranks() > 1:
        return _train_as_rank(config)
    try:
        return _status(train(config).signal)
    except torch.OutOfMemoryError:
        raise ConfigError(_OUT_OF_MEMORY) from None


def _status(signal: int | None) -> int:
    return 128 + signal if signal else 0


def _train_as_rank(config: ConfigContainer) -> int:
    rank, watchdog = int(os.environ["RANK"]), Watchdog()
    try:
        return _status(train(config).signal)
    except UserError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3 * BEAT_SECONDS)  # every rank has this error, and a launcher ends the rest when one exits
        else:
            say_error(str(error))
        return 2
    except Exception as error:
        if _LOST_PEER.search(str(error)):
            time.sleep(BEAT_SECONDS)  # the rank that failed first may still be recording why
            cause = f"Rank {rank} lost its connection to another rank, which has died or been killed."
        elif isinstance(error, torch.OutOfMemoryError):
            cause = f"Rank {rank}: {_OUT_OF_MEMORY}"
        else:
            traceback.print_exc()
            cause = f"Rank {rank} raised {type(error).__name__}: {error}"
        exit_now(f"Rank {rank} is stopping. {watchdog.blame(cause)}")
    finally:
        watchdog.stop()
