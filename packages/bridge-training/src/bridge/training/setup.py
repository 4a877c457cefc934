"""From a prepared task to a finished run: join the ranks, claim the folder, build, resume, loop."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from bridge.data.indexing import FINGERPRINT_RULES
from bridge.nn.compiling import compiled_kernels
from bridge.nn.kernel_checks import plain_kernels
from bridge.settings import user_path
from bridge.training import addons, startup
from bridge.training.best import Best, starting_record
from bridge.training.callbacks import Callback
from bridge.training.callbacks.best import FollowBest
from bridge.training.callbacks.ema import Ema
from bridge.training.callbacks.metrics_file import MetricsFile
from bridge.training.callbacks.own import restore_states
from bridge.training.callbacks.profiling import Profiling
from bridge.training.callbacks.progress import ProgressReport
from bridge.training.callbacks.samples_file import SamplesFile
from bridge.training.callbacks.saving import Saving
from bridge.training.callbacks.stopping import StopOnSignal
from bridge.training.callbacks.tensorboard import TensorBoard
from bridge.training.callbacks.validation import Validation
from bridge.training.callbacks.wandb import WeightsAndBiases
from bridge.training.checkpoint.assets import mend_assets, write_assets
from bridge.training.checkpoint.folder import RunFolder, write_atomically
from bridge.training.checkpoint.resuming import checkpoint_to_resume, require_agreement, require_shared
from bridge.training.config import ConfigContainer
from bridge.training.console import counted, say
from bridge.training.data_parallel import DataParallelModel
from bridge.training.fitting import fit_to_devices
from bridge.training.layouts import describe
from bridge.training.loader import BatchLoader
from bridge.training.loop import run_loop
from bridge.training.optimizer import Optimizer
from bridge.training.overrides import override, read_yaml
from bridge.training.runtime.distributed import Runtime, start_runtime
from bridge.training.state import GlobalState
from bridge.training.streaming import streaming
from bridge.training.task import Task


def run_task(task: Task, folder: RunFolder, callbacks: Sequence[Callback]) -> tuple[int, int | None, Best | None]:
    """Trains on this rank. Returns the step reached, any signal that cut the run short, and the best validation."""
    config = task.config
    with start_runtime(config) as runtime, ExitStack() as held:
        with runtime.together():
            if runtime.is_main:
                held.enter_context(folder.claimed())
        require_shared(folder, runtime)
        with runtime.together():
            identity = _identity(task)
            checkpoint = checkpoint_to_resume(folder, identity, task)
        require_agreement(runtime, identity, checkpoint)
        best = starting_record(config, checkpoint.best if checkpoint else None)
        is_out_of_patience = best is not None and best.is_out_of_patience(config.train.patience)
        if checkpoint and (checkpoint.step == task.steps or is_out_of_patience):
            with runtime.together(), folder.writing():
                if runtime.is_main:
                    mend_assets(task, folder)
            if checkpoint.step == task.steps:
                say(f"{folder.path} has finished its {task.steps} steps. Raise train.steps to continue it.")
            return checkpoint.step, None, best

        held.enter_context(plain_kernels(config.model.plain_kernels))
        from_addons = held.enter_context(addons.attached(config, runtime, folder))
        fit_to_devices(task, runtime)
        loader = held.enter_context(BatchLoader(task, runtime))
        state = _build(task, runtime, folder)
        state.best = best
        callbacks = [*task.callbacks(), *from_addons, *callbacks]
        if config.parallel.overlap is True and not any(callback.reads_weights for callback in callbacks):
            state.model[0].overlap_gathering()
        if checkpoint:
            with runtime.together():
                checkpoint.restore(state.optimizer)
                if checkpoint.data_state is not None:
                    task.resume_data(checkpoint.step, checkpoint.data_state)
                restore_states(callbacks, checkpoint.callback_states)
            state.optimizer.continue_from(checkpoint.step)
            state.step = checkpoint.step
        with runtime.together(), folder.writing():
            if runtime.is_main:
                _announce(task, state)
                _record(task, folder, is_new=checkpoint is None)

        held.enter_context(compiled_kernels(config.model.compile is True))
        with streaming(task, runtime) as stream_callbacks:
            run_loop(state, loader, _callbacks(config, identity, callbacks, stream_callbacks))
        stop_signal = next(filter(None, runtime.gather(state.stop_signal)), None)
        outcome = state.step, stop_signal, state.best
    del state
    gc.collect()  # the model's hooks form cycles, and the caller may need its memory
    return outcome


def _build(task: Task, runtime: Runtime, folder: RunFolder) -> GlobalState:
    """Builds this rank's model with its starting weights, and its optimizer."""
    config = task.config
    # megatron-core imports more of its modules as the model is built.
    with runtime.building(), startup.deferring_megatron_compiles(config.model.compile is True):
        module, layout = task.build_model(runtime)
        model = DataParallelModel(module, runtime, overlap=config.parallel.overlap is True)
        optimizer = Optimizer(model, layout, config.optimizer, runtime, ema=config.ema.decay is not None)
    return GlobalState(config, task, runtime, folder, [model], layout, optimizer, task.steps)


def _callbacks(
    config: ConfigContainer, identity: dict[str, Any], extra: Sequence[Callback], of_stream: Sequence[Callback]
) -> list[Callback]:
    """All callbacks in order: those that add metrics, then those that log them, and saving last."""
    loggers = [MetricsFile(), SamplesFile(), ProgressReport()]
    if config.logging.tensorboard:
        loggers.append(TensorBoard())
    if config.logging.wandb_project:
        loggers.append(WeightsAndBiases())
    averaging = [Ema()] if config.ema.decay else []
    profiling = [Profiling()] if config.logging.trace_steps else []
    return [
        StopOnSignal(),
        *of_stream,
        *averaging,
        *profiling,
        Validation(),
        *extra,
        FollowBest(follows_others=any(map(_may_add_metrics, extra))),
        *loggers,
        Saving(identity, extra),
    ]


def _may_add_metrics(callback: Callback) -> bool:
    kind = type(callback)
    return kind.on_step_end is not Callback.on_step_end or kind.on_validation is not Callback.on_validation


def _identity(task: Task) -> dict[str, Any]:
    """The settings that may not change between a checkpoint and its resumption."""
    config = task.config
    return {
        "task": config.task,
        "train.seed": config.train.seed,
        "train.batch_size": config.train.batch_size,
        **task.identity(),
        **FINGERPRINT_RULES,
    }


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _announce(task: Task, state: GlobalState) -> None:
    config = state.cfg
    runtime = state.runtime
    ranks = counted(runtime.size, f"{runtime.device.type.upper()} rank")
    hardware = f"{ranks} {describe(config.parallel)}"
    summary = task.summary()
    is_compiled = config.model.compile and (summary is None or summary.can_compile)
    mode = f"{config.model.precision}, {'compiled' if is_compiled else 'eager'}"
    name = config.model.source or "a new model"
    say(f"Training {name} ({task.parameter_count:,} parameters, {mode}) on {hardware.strip()}")
    if summary is not None:
        say(summary.describe_trainable())
    origin = "a stream" if task.is_streamed else f"{task.rows_per_epoch:,} per epoch"
    say(f"{state.total_steps:,} steps of {config.train.batch_size} rows, from {origin}")
    if state.step:
        say(f"Resuming from step {state.step}")
        _note_changed_settings(config, state.folder)


def _note_changed_settings(config: ConfigContainer, folder: RunFolder) -> None:
    if not folder.config.exists():
        return
    earlier = dict(_flattened(read_yaml(folder.config).model_dump()))
    for key, value in _flattened(_portable(config).model_dump()):
        if key in earlier and earlier[key] != value:
            say(f"Note: {key} was {earlier[key]} and is now {value}")


def _portable(config: ConfigContainer) -> ConfigContainer:
    """The config with absolute paths for what exports and reports read, so that they work from any directory."""
    values = dict(_flattened(config.model_dump()))
    paths = {key: user_path(values[key]) for key in config.path_keys if values[key]}
    return override(config, {key: path.resolve() for key, path in paths.items() if path.exists()})


def _record(task: Task, folder: RunFolder, is_new: bool) -> None:
    """Writes the config into the run folder, with the files that an export needs beside the weights."""
    write_atomically(folder.config, _portable(task.config).to_yaml())
    if is_new:
        write_assets(task, folder)
    else:
        mend_assets(task, folder)
