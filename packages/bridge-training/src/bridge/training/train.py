"""`train`, the way into a run from Python and from the command line."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bridge.data.in_memory import stored_rows
from bridge.errors import ConfigError
from bridge.scores.loading import as_list
from bridge.training import startup
from bridge.training.best import Best
from bridge.training.callbacks.own import load_callbacks
from bridge.training.check import check_settings
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.config import ConfigContainer
from bridge.training.console import lossy_output, say
from bridge.training.layouts import check_devices, current_ranks
from bridge.training.overrides import media_from_here, override
from bridge.training.runtime import hardware
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.sampling import Request
from bridge.training.task import Task, create_task

if TYPE_CHECKING:
    from torch import Tensor

    from bridge.training.callbacks import Callback

PREVIEW_TOKENS = 48


@dataclass(frozen=True)
class Outcome:
    """How `train` ended: the run folder, and the step reached out of `total_steps`."""

    output: Path
    step: int
    total_steps: int
    signal: int | None
    """What stopped the run before its last step, if a signal did."""
    best: Best | None = None
    """The best validation, under `checkpoint.best` or `train.patience`."""


def preflight(task: Task, ranks: int) -> list[str]:
    """Finds the mistakes that need no ranks to find, and settles `task.config`. Returns notices."""
    if task.config.output is None:
        raise ConfigError("output is not set. Add output=FOLDER.")
    notices = check_settings(task, ranks)
    task.config, hardware_notices = hardware.resolve(task.config, task.parameter_count)
    notices += hardware_notices + task.prepare()
    if task.config.optimizer.warmup_steps > task.steps:
        notices.append(
            f"optimizer.warmup_steps is more than the run's {task.steps} steps, so optimizer.lr is never reached"
        )
    return list(dict.fromkeys(notices))


def _task_of(config: ConfigContainer | Task, rows: dict[str, Iterable[Any] | None]) -> Task:
    files = {key: stored_rows(given, key) for key, given in rows.items() if given is not None}
    if not isinstance(config, Task):
        return create_task(override(config, files | media_from_here(config)) if files else config)
    if files:
        raise ConfigError("A task reads the rows of its own config. Give train() the config, and not the task.")
    return config


@lossy_output()
def train(
    config: ConfigContainer | Task,
    callbacks: Sequence[Callback] = (),
    *,
    data: Iterable[Any] | None = None,
    validation: Iterable[Any] | None = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    rewards: Sequence[str | Callable[..., Any]] = (),
    metrics: Sequence[str | Callable[..., Any]] = (),
) -> Outcome:
    """Trains in this process, as one rank of its process group if it has one. Resumes if `output` has a checkpoint.

    `data` and `validation` are lists of rows or `datasets.Dataset`s, in place of `data.train` and `data.validation`.
    `loss`, `rewards` and `metrics` take the place of `train.loss`, `grpo.rewards` and `eval.metrics`.
    """
    silence_libraries()
    task = _task_of(config, {"data.train": data, "data.validation": validation})
    if (loss or rewards or metrics) and not task.writes_text:
        raise ConfigError(
            f"A loss, rewards and metrics are for models that write text, not for task={task.config.task}."
        )
    task.given_loss = loss or task.given_loss
    task.given_rewards = as_list(rewards) or task.given_rewards
    task.given_metrics = as_list(metrics) or task.given_metrics
    callbacks = [*callbacks, *load_callbacks(task.config.callbacks)]
    check_devices(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    for notice in preflight(task, current_ranks()):
        say(f"Note: {notice}")

    # megatron-core takes seconds to import, so mistakes come first.
    with startup.importing(), startup.deferring_megatron_compiles(task.config.model.compile is True):
        from bridge.training.setup import run_task

    assert task.config.output is not None
    folder = RunFolder(task.config.output)
    saved_before = folder.saved_steps()
    step, signal, best = run_task(task, folder, callbacks)
    patience = task.config.train.patience
    is_out_of_patience = best is not None and best.is_out_of_patience(patience)
    if step < task.steps and not is_out_of_patience:
        say(f"Stopped and saved at step {step} of {task.steps}. The same command resumes.")
        return Outcome(folder.path, step, task.steps, signal, best)

    if step < task.steps:
        say(f"Ended at step {step} of {task.steps}, as train.patience={patience} has run out. Raise it to continue.")
    if best is not None:
        say(f"{best.describe()}. `bridge export --best` takes that step." if best.step else f"{best.describe()}.")
    if step not in saved_before:
        say(f"Saved {folder.checkpoint(step)}")
        if task.config.train.preview and "out" not in task.accepts and os.environ.get("RANK", "0") == "0":
            _preview(task, folder)
    return Outcome(folder.path, step, task.steps, None, best)


def _preview(task: Task, folder: RunFolder) -> None:
    """Prints the replies to the `train.preview` prompts, before and after training."""
    from bridge.training.export import generate

    prompts = task.config.train.preview
    before = task.generate(None, [Request(prompt, max_new_tokens=PREVIEW_TOKENS) for prompt in prompts])
    after = generate(folder.path, prompts, max_new_tokens=PREVIEW_TOKENS)
    for prompt, old_reply, new_reply in zip(prompts, before, after, strict=True):
        say(f"\nPrompt: {prompt}\nBefore: {_on_one_line(old_reply)}\nAfter:  {_on_one_line(new_reply)}")


def _on_one_line(text: str) -> str:
    return " ".join(text.split())
