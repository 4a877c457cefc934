"""Times the steps of one of TRL's trainers. It imports transformers, so import it only in the measuring process."""

import time
from itertools import pairwise
from typing import Any

import torch
from torch._dynamo.utils import counters
from transformers import TrainerCallback

from benchmarks.measuring import Timing, peak_memory


class _StepClock(TrainerCallback):
    """Notes the time and the number of compiled graphs, when training begins and after each step."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.graphs: list[int] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        self.graphs.append(counters["stats"]["unique_graphs"])

    on_train_begin = on_step_end


def common_arguments(folder: str, steps: int, learning_rate: float) -> dict[str, Any]:
    """The arguments of a TRL config for a timed run: a constant rate, no recomputation, and every step logged."""
    return {
        "output_dir": folder,
        "max_steps": steps,
        "learning_rate": learning_rate,
        "lr_scheduler_type": "constant",
        "gradient_checkpointing": False,
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def time_trl(trainer: Any) -> Timing:
    """Trains, and returns each step's seconds, tokens and loss. The trainer must have `common_arguments`."""
    clock = _StepClock()
    trainer.add_callback(clock)
    trainer.train()
    if clock.graphs[-1] > clock.graphs[1]:
        print("Note: TRL compiled again after its first step, and that time counts against it.")
    log = trainer.state.log_history[: trainer.args.max_steps]
    tokens_so_far = [0, *(round(entry["num_tokens"]) for entry in log)]
    seconds = [after - before for before, after in pairwise(clock.times)]
    tokens = [after - before for before, after in pairwise(tokens_so_far)]
    return Timing(seconds, tokens, [entry["loss"] for entry in log], peak_memory())
