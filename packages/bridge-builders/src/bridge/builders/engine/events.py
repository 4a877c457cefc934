"""Runs transformers callbacks, and a metrics function, from Bridge's loop."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import EarlyStoppingCallback, EvalPrediction, TrainerCallback, TrainerControl, TrainerState

from bridge.builders.callbacks import MetricsLoggerCallback
from bridge.builders.configs import TrainingParams
from bridge.builders.engine.live_model import LiveModel
from bridge.builders.errors import OumiConfigError
from bridge.builders.processing import IGNORE_INDEX
from bridge.training.best import VALIDATION_PREFIX
from bridge.training.callbacks import Callback

if TYPE_CHECKING:
    from bridge.training.state import GlobalState

_EVERY_STEP = ("on_step_begin", "on_pre_optimizer_step", "on_optimizer_step", "on_step_end")


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    scalars = int | float | np.number | Tensor
    return {name: float(v) for name, v in values.items() if isinstance(v, scalars) and getattr(v, "ndim", 0) == 0}


def joined(parts: list[Tensor]) -> Any:
    """Batches of different lengths, padded as transformers pads them."""
    from transformers.trainer_pt_utils import nested_concat

    while len(parts) > 1:  # in halves, so that each value is copied few times
        pairs = zip(parts[::2], parts[1::2], strict=False)
        parts = [nested_concat(a, b, IGNORE_INDEX) for a, b in pairs] + parts[len(parts) // 2 * 2 :]
    return parts[0].numpy()


def metrics_of(function: Callable[[EvalPrediction], Any], predictions: EvalPrediction) -> dict[str, Any]:
    found = function(predictions)
    if not isinstance(found, Mapping):
        raise OumiConfigError(f"A metrics function returns numbers by name, not a {type(found).__name__}.")
    return {**found, **_numbers(found)}


class Metrics(Callback):
    """After each validation, gives a function the logits and labels of all its rows. Each rank computes them all."""

    def __init__(
        self,
        function: Callable[[EvalPrediction], Mapping[str, Any]],
        predict: Callable[[GlobalState], Iterable[tuple[Tensor, Tensor]]],
        reduce_logits: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        self._function = function
        self._predict = predict
        self._reduce = reduce_logits or (lambda logits, _: logits)

    @torch.no_grad()
    def on_validation(self, state: GlobalState) -> None:
        if state.step == 0:  # transformers does not call it before training, and it may count its calls
            return
        pairs = [(self._reduce(logits.float(), labels).cpu(), labels.cpu()) for logits, labels in self._predict(state)]
        all_logits = joined([logits for logits, _ in pairs])
        all_labels = joined([labels for _, labels in pairs])
        found = metrics_of(self._function, EvalPrediction(all_logits, all_labels))
        state.metrics |= {VALIDATION_PREFIX + name.removeprefix("eval_"): v for name, v in _numbers(found).items()}


def _as_validation_metrics(values: Mapping[str, Any]) -> dict[str, float]:
    """The `eval_` numbers among them under Bridge's names, so that a callback's own score can be the best metric."""
    scores = {name: value for name, value in _numbers(values).items() if name.startswith("eval_")}
    return {VALIDATION_PREFIX + name.removeprefix("eval_"): value for name, value in scores.items()}


def _may_read_the_model(callback: Any, event: str) -> bool:
    """Whether it has code for the event. Bridge's own callbacks never look at the model."""
    handler = getattr(callback, event, None)
    is_default = getattr(handler, "__func__", handler) in (None, getattr(TrainerCallback, event))
    return not is_default and not type(callback).__module__.startswith("bridge.")


class TrainerEvents(Callback):
    """What those callbacks add to a log reaches `metrics.jsonl`, TensorBoard and W&B, which come after them."""

    def __init__(
        self, callbacks: Sequence[Any], args: TrainingParams, live_model: LiveModel | None = None, **objects: Any
    ) -> None:
        stops_early = any(isinstance(callback, EarlyStoppingCallback) for callback in callbacks)
        if stops_early and (args.metric_for_best_model is None or args.eval_strategy == "no"):
            raise OumiConfigError(
                "EarlyStoppingCallback needs validations to compare. Set eval_strategy, and give "
                "metric_for_best_model or load_best_model_at_end in trainer_kwargs."
            )
        self._live_model = live_model
        self._callbacks = sorted(callbacks, key=lambda callback: isinstance(callback, MetricsLoggerCallback))
        self._args = args
        self._objects = dict.fromkeys(("optimizer", "lr_scheduler", "train_dataloader")) | objects
        self.state = TrainerState(logging_steps=args.logging_steps)
        self._control = TrainerControl()
        self.losses: list[float] = []
        self._logged = 0
        self._announced_save = 0
        self._epochs_begun = 0

    def fire(self, event: str, **details: Any) -> None:
        for callback in self._callbacks:
            handler = getattr(callback, event, None)
            if handler:
                try:
                    control = handler(self._args, self.state, self._control, **self._objects, **details)
                except AttributeError as error:
                    if error.obj is not self._args:
                        raise
                    raise OumiConfigError(
                        f"{type(callback).__name__} reads args.{error.name}, and args are TrainingParams, which have "
                        "no such field. Leave that callback out, or set the attribute on them."
                    ) from error
                self._control = control or self._control

    def _update_model(self, state: GlobalState, coming_events: Iterable[str], step: int | None = None) -> None:
        """Every rank calls this at the same places, whichever events it is about to fire."""
        if self._live_model is not None:
            readers = (_may_read_the_model(callback, event) for event in coming_events for callback in self._callbacks)
            self._live_model.update(state, step or state.step, is_needed=any(readers))

    def _follow(self, state: GlobalState) -> None:
        """As in transformers, `on_evaluate` still sees the best of the validations before its own."""
        if state.best is not None and state.best.step is not None:
            self.state.best_metric = state.best.value
            self.state.best_global_step = state.best.step
            self.state.best_model_checkpoint = str(state.folder.checkpoint(state.best.step))
        self.state.global_step = state.step
        self.state.epoch = state.step * state.cfg.train.batch_size / state.task.rows_per_epoch

    def on_train_start(self, state: GlobalState) -> None:
        self._follow(state)
        self._announced_save = state.step
        self.state.max_steps = state.total_steps
        self.state.is_world_process_zero = state.runtime.is_main
        self.state.is_local_process_zero = state.runtime.is_main
        self._update_model(state, ["on_train_begin", *_EVERY_STEP])
        self.fire("on_train_begin")

    def _fire_between_steps(self, state: GlobalState, events: list[str]) -> None:
        """After `on_save`, if the last step was saved."""
        if state.step > self._announced_save and state.folder.checkpoint(state.step).exists():
            self._announced_save = state.step
            events = ["on_save", *events]
        self._follow(state)
        self._update_model(state, events)
        for event in events:
            self.fire(event)

    def on_step_start(self, state: GlobalState) -> None:
        events = ["on_step_begin"]
        if self.state.epoch >= self._epochs_begun:
            self._epochs_begun = int(self.state.epoch) + 1
            events.insert(0, "on_epoch_begin")
        self._fire_between_steps(state, events)

    def before_update(self, state: GlobalState) -> None:
        self.fire("on_pre_optimizer_step")

    def _log(self, state: GlobalState, logs: dict[str, float]) -> None:
        logged = self.log(logs)
        added = {name: value for name, value in _numbers(logged).items() if name not in (*logs, "epoch")}
        state.metrics |= added

    def log(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the entry, with what the callbacks have added to it."""
        entry = {**logs, "epoch": self.state.epoch}
        self.fire("on_log", logs=entry)
        self.state.log_history.append(entry | {"step": self.state.global_step})
        return entry

    def _is_due_for_a_log(self, state: GlobalState, ends_epoch: bool) -> bool:
        args = self._args
        if self._control.should_log or (args.logging_first_step and state.step == 1):
            return True
        if args.logging_strategy == "steps":
            return state.is_last_step or (args.logging_steps > 0 and state.step % args.logging_steps == 0)
        return args.logging_strategy == "epoch" and ends_epoch

    def on_step_end(self, state: GlobalState) -> None:
        metrics = dict(state.metrics)
        self._follow(state)
        self.state.num_input_tokens_seen += int(metrics["tokens"])
        self.losses.append(metrics["loss"])
        validated = {
            f"eval_{name.removeprefix(VALIDATION_PREFIX)}": value
            for name, value in metrics.items()
            if name.startswith(VALIDATION_PREFIX)
        }
        ends_epoch = self.state.epoch >= self._epochs_begun or state.is_last_step
        is_logged = self._is_due_for_a_log(state, ends_epoch)
        occasional = {"on_log": is_logged or validated, "on_evaluate": validated, "on_epoch_end": ends_epoch}
        self._update_model(state, [*_EVERY_STEP, *(event for event, is_due in occasional.items() if is_due)])

        self.fire("on_optimizer_step")
        self.fire("on_step_end", seconds=metrics["seconds"])
        if self._control.should_save or self._control.should_evaluate:
            raise OumiConfigError("A callback asked to save or to evaluate. Set training.save_steps or eval_steps.")
        if is_logged or self._control.should_log:
            logs = {"loss": statistics.fmean(self.losses[self._logged :]), "learning_rate": metrics["lr"]}
            self._log(
                state, logs | {name: metrics[name] for name in ("grad_norm", *state.task.reported) if name in metrics}
            )
            self._logged = len(self.losses)
            self._control.should_log = False
        if validated:
            self._log(state, validated)
            self.fire("on_evaluate", metrics=validated)
            state.metrics |= _as_validation_metrics(state.metrics | validated)
        if ends_epoch:
            self.fire("on_epoch_end")
        state.stopping = state.runtime.any(state.stopping or self._control.should_training_stop)

    def on_train_end(self, state: GlobalState) -> None:
        config: Any = state.cfg
        self._fire_between_steps(state, [])
        self._update_model(state, ["on_train_end"], config.final_step(state.step, state.best))
        self.fire("on_train_end")
