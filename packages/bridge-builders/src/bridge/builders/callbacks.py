"""Oumi's callbacks. They are transformers callbacks, so they also run in its `Trainer` and in TRL's."""

import json
import math
import os
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerState

from bridge.builders.configs import MixedPrecisionDtype, TrainingConfig
from bridge.builders.errors import warn
from bridge.errors import NonFiniteError
from bridge.settings import user_path
from bridge.training.callbacks.logger import Outage
from bridge.training.checkpoint.folder import drop_steps_after, write_atomically
from bridge.training.config import ConfigContainer, ModelConfig
from bridge.training.layouts import current_ranks
from bridge.training.runtime import hardware

TELEMETRY_FORMAT = 1
WARM_UP_STEPS = 2


def _rank_file(folder: str | Path, stem: str, suffix: str) -> Path:
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else int(os.environ.get("RANK", "0"))
    folder = user_path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{stem}_rank{rank:04d}{suffix}"


class MetricsLoggerCallback(TrainerCallback):
    """One line for each logged step, however often the run was resumed."""

    def __init__(self, output_dir: str | Path) -> None:
        self._output_dir = output_dir
        self._outage = Outage(output_dir)

    @property
    def path(self) -> Path:
        return _rank_file(self._output_dir, "metrics", ".jsonl")

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        drop_steps_after(self.path, state.global_step)

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: Any = None, **kwargs: Any) -> None:
        with self._outage.tolerated(), self.path.open("a") as file:
            file.write(json.dumps({"step": getattr(state, "global_step", 0), **(logs or {})}, default=float) + "\n")


class MfuCallback(TrainerCallback):
    """Adds `mfu` to each log: 6 FLOPs for each parameter and token since the last one, over the devices' peak."""

    def __init__(self, parameters: int, peak_flops: float) -> None:
        self._seconds_per_token = 6 * parameters / peak_flops
        self._seconds = 0.0
        self._started = 0.0
        self._tokens_before = 0

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._seconds = 0.0
        self._tokens_before = state.num_input_tokens_seen

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, seconds: float | None = None, **kwargs: Any) -> None:
        self._seconds += seconds or time.perf_counter() - self._started

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: Any = None, **kwargs: Any) -> None:
        tokens = state.num_input_tokens_seen - self._tokens_before
        if tokens and self._seconds:
            logs["mfu"] = tokens * self._seconds_per_token / (self._seconds * current_ranks())
        self.on_train_begin(args, state, control)


class ProfilerStepCallback(TrainerCallback):
    def __init__(self, profiler: Any) -> None:
        self._profiler = profiler

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._profiler.step()


class NanInfDetectionCallback(TrainerCallback):
    """For other loops. Bridge's own stops sooner, before the update, with the same error."""

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: Any = None, **kwargs: Any) -> None:
        for name, value in (logs or {}).items():
            if name.endswith("loss") and not math.isfinite(value):
                step = getattr(state, "global_step", 0)
                raise NonFiniteError(f"The {name} at step {step} is {value}. Lower training.learning_rate.")


class TelemetryCallback(TrainerCallback):
    """Summarises the steps' times, without the first two, which compile and allocate."""

    def __init__(self, output_dir: str | Path | None) -> None:
        self._output_dir = output_dir
        self._started = 0.0
        self._seconds: list[float] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, seconds: float | None = None, **kwargs: Any) -> None:
        self._seconds.append(seconds or time.perf_counter() - self._started)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        timed = self._seconds[WARM_UP_STEPS:]
        if timed:
            logs["mean_step_seconds"] = statistics.fmean(timed)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        timed = self._seconds[WARM_UP_STEPS:]
        measures = {"mean": statistics.fmean, "median": statistics.median, "min": min, "max": max}
        summary = {
            "format": TELEMETRY_FORMAT,
            "steps": len(timed),
            "step_seconds": {name: measure(timed) for name, measure in measures.items()} if timed else None,  # type: ignore[operator]
            "peak_gpu_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None,
        }
        if self._output_dir:
            with Outage(self._output_dir).tolerated():
                write_atomically(_rank_file(self._output_dir, "telemetry", ".json"), json.dumps(summary, indent=2))


def _mfu(config: TrainingConfig, model: nn.Module) -> list[TrainerCallback]:
    is_half = config.training.mixed_precision_dtype != MixedPrecisionDtype.NONE or any(
        parameter.element_size() == 2 for parameter in model.parameters()
    )
    peak = hardware.peak_flops(ConfigContainer(model=ModelConfig(precision="bf16" if is_half else "fp32")))
    obstacles = {
        "needs a GPU whose peak is known, in 16 bits": peak is None,
        "is not counted for PEFT": config.training.use_peft,
        "needs data.train.pack and model.model_max_length": not (
            config.data.train.pack and config.model.model_max_length
        ),
    }
    if peak is None or any(obstacles.values()):
        warn(f"MFU is not logged: it {next(reason for reason, applies in obstacles.items() if applies)}.")
        return []
    embeddings = {part.weight for part in model.modules() if isinstance(part, nn.Embedding)}
    return [MfuCallback(sum(p.numel() for p in model.parameters() if p not in embeddings), peak)]


def build_training_callbacks(config: TrainingConfig, model: nn.Module, profiler: Any | None) -> list[TrainerCallback]:
    """The metrics file and, with `include_performance_metrics`: MFU, the profiler, the loss check and telemetry."""
    output = config.training.output_dir
    callbacks: list[TrainerCallback] = [MetricsLoggerCallback(output)] if output else []
    if config.training.include_performance_metrics:
        callbacks += _mfu(config, model)
        callbacks += [] if profiler is None else [ProfilerStepCallback(profiler)]
        callbacks += [NanInfDetectionCallback(), TelemetryCallback(output)]
    return callbacks
