"""Times the steps of one of TRL's trainers. It imports transformers, so import it only in the measuring process."""

from typing import Any

import torch
from transformers import TrainerCallback

from benchmarks.measuring import StepMeter, Timing


class _StepClock(TrainerCallback):
    """A step begins when the last one ends, since the trainer fetches its batches before `on_step_begin`."""

    def __init__(self, meter: StepMeter) -> None:
        self._meter = meter

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._meter.start_step()

    def on_step_end(self, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
        self._meter.end_step()
        if state.global_step < arguments.max_steps:
            self._meter.start_step()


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
    """Trains, and returns what each step took and gave. The trainer must have `common_arguments`."""
    meter = StepMeter(trainer.args.max_steps)
    trainer.add_callback(_StepClock(meter))
    trainer.train()
    earlier_tokens = 0
    for entry in trainer.state.log_history[: trainer.args.max_steps]:
        meter.note(round(entry["num_tokens"]) - earlier_tokens, entry["loss"], entry["grad_norm"])
        earlier_tokens = round(entry["num_tokens"])
    return meter.finish()
