"""A trainer with Oumi's methods, on Bridge's loop."""

import dataclasses
import json
import math
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import EarlyStoppingCallback, ProcessorMixin, TrainerState
from transformers.trainer_utils import PredictionOutput, TrainOutput

from bridge.builders.configs import PeftSaveMode, TrainerType, TrainingConfig, TrainingParams
from bridge.builders.engine import arguments, evaluating, held
from bridge.builders.engine.events import Metrics, TrainerEvents
from bridge.builders.engine.extras import save_as
from bridge.builders.engine.live_model import LiveModel
from bridge.builders.engine.notes import refuse
from bridge.builders.engine.script_translation import translate_script
from bridge.builders.engine.scripted import Script, ScriptedCollatedTask, as_sequence, task_for
from bridge.builders.errors import OumiConfigError
from bridge.builders.models import save_custom_model
from bridge.builders.registry import build_metrics_function
from bridge.builders.rewards import find_reward, in_trl_convention
from bridge.settings import user_path
from bridge.training.best import VALIDATION_PREFIX
from bridge.training.callbacks import Callback
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.console import say
from bridge.training.layouts import current_ranks
from bridge.training.train import train


def _is_main_process() -> bool:
    if torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def _off_the_gpu(model: Any) -> Iterator[None]:
    """Training has a model of its own, and needs the room."""
    home, *other_devices = {parameter.device for parameter in model.parameters()}
    is_moved = home.type == "cuda" and not other_devices
    if is_moved:
        model.to("cpu")
    try:
        yield
    finally:
        if is_moved:
            model.to(home)


def _refuse_unknown_arguments(others: Mapping[str, Any]) -> None:
    for name, value in others.items():
        if value is not None and value != (None, None):
            alternative = "Set the optimizer and its schedule in args; the reference is the starting model"
            refuse(name, "Bridge's trainer takes no such argument", alternative)


def _as_rewards(given: Any) -> list[Callable[..., Any]]:
    """One or a list, of functions or of registered names."""
    rewards = []
    for reward in given if isinstance(given, list | tuple) else filter(None, [given]):
        if isinstance(reward, torch.nn.Module) or not (callable(reward) or isinstance(reward, str)):
            refuse("reward_funcs", f"a {type(reward).__name__} is no reward function", "Call a model inside a function")
        rewards.append(in_trl_convention(find_reward(reward) if isinstance(reward, str) else reward))
    return rewards


class Trainer:
    """Takes what transformers' and TRL's trainers take. `args` are `TrainingParams`."""

    def __init__(
        self,
        model: Any = None,
        args: TrainingParams | None = None,
        *,
        trainer_type: TrainerType,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        data_collator: Callable[..., Any] | None = None,
        processing_class: Any = None,
        tokenizer: Any = None,
        processor: Any = None,
        callbacks: Sequence[Any] | None = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[..., Any] | None = None,
        preprocess_logits_for_metrics: Callable[..., Any] | None = None,
        reward_funcs: Any = None,
        teacher_model: Any = None,
        peft_config: Any = None,
        training_config: TrainingConfig | None = None,
        **others: Any,
    ) -> None:
        if not isinstance(args, TrainingParams):
            raise OumiConfigError(f"A trainer needs args=TrainingParams(...), not {type(args).__name__}.")
        _refuse_unknown_arguments(others)
        args.finalize_and_validate()
        if peft_config is not None and not isinstance(held.unwrapped(model), peft.PeftModel):
            model = peft.get_peft_model(model, peft_config)
        self.model = model
        self.args = args
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.data_collator = data_collator

        given = tokenizer if processing_class is None else processing_class
        self.processor = given if isinstance(given, ProcessorMixin) else processor
        if given is None or given is self.processor:
            given = getattr(self.processor or data_collator, "tokenizer", None)
        self.processing_class = given

        self.callbacks: list[Any] = []
        for callback in callbacks or ():
            self.add_callback(callback)
        self.compute_loss_func = compute_loss_func
        self.compute_metrics = compute_metrics or build_metrics_function(args)
        self.reward_funcs = _as_rewards(reward_funcs)
        self.teacher_model = teacher_model
        self.state = TrainerState()
        self._trainer_type = trainer_type
        self._reduce_logits = preprocess_logits_for_metrics
        self._whole_config = training_config
        self._final_step: int | None = None
        self._began_with_an_adapter: bool | None = None

    def add_callback(self, callback: Any) -> None:
        self.callbacks.append(callback() if isinstance(callback, type) else callback)

    def _patience(self) -> int | None:
        """`EarlyStoppingCallback` forgets its count when a run resumes, so Bridge counts beside it."""
        stoppers = [callback for callback in self.callbacks if type(callback) is EarlyStoppingCallback]
        return min((max(stopper.early_stopping_patience, 1) for stopper in stoppers), default=None)

    def _script_of(self, rows: Any) -> Script:
        if self.model is None:
            raise OumiConfigError("The trainer has no model.")
        return Script(
            model=held.unwrapped(self.model),
            args=dataclasses.replace(self.args, trainer_type=self._trainer_type, metrics_function=None),
            train=rows,
            validation=None,
            tokenizer=self.processing_class,
            given_collator=self.data_collator,
            compute_loss=self.compute_loss_func,
            compute_metrics=self.compute_metrics,
            reduce_logits=self._reduce_logits,
            whole_config=self._whole_config,
            patience=self._patience(),
            rewards=self.reward_funcs,
        )

    def _script(self) -> Script:
        if self.model is None or self.train_dataset is None:
            raise OumiConfigError("Training needs a model and a train_dataset.")
        args = self.args
        rows_per_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * current_ranks()
        is_count_known = args.max_steps > 0 and not args.trainer_kwargs.get("packing")
        is_count_known &= self._trainer_type != TrainerType.VERL_GRPO  # which has batch sizes of its own
        most_rows = args.max_steps * rows_per_step if is_count_known else None
        script = self._script_of(as_sequence(self.train_dataset, "train_dataset", most_rows))
        script.is_stream = script.train is not self.train_dataset
        if isinstance(self.teacher_model, str | os.PathLike):
            script.teacher_name = os.fspath(self.teacher_model)
        elif self.teacher_model is not None:
            script.teacher = held.unwrapped(self.teacher_model)
            script.teacher_name = getattr(script.teacher, "name_or_path", None) or type(script.teacher).__name__
        if self._began_with_an_adapter is None:  # a second call finds the adapter that the first one trained
            self._began_with_an_adapter = held.has_trained_adapter(script.model)
        script.has_starting_adapter = self._began_with_an_adapter
        script.has_eval_dataset = self.eval_dataset is not None
        if script.has_eval_dataset and args.eval_strategy != "no":
            script.validation = as_sequence(self.eval_dataset, "eval_dataset", None)
        return script

    def _events(self, live_model: LiveModel | None = None) -> TrainerEvents:
        theirs = [callback for callback in self.callbacks if not isinstance(callback, Callback)]
        return TrainerEvents(theirs, self.args, live_model, model=self.model, processing_class=self.processing_class)

    def train(self, resume_from_checkpoint: str | bool | None = None) -> TrainOutput:
        """Trains, or resumes if `output_dir` holds a checkpoint. Afterwards the model has the trained weights."""
        if resume_from_checkpoint and resume_from_checkpoint is not True:
            arguments.require_latest_checkpoint(self.args.output_dir, os.fspath(resume_from_checkpoint))
        script = self._script()
        task = task_for(translate_script(script), script)
        live_model = LiveModel(script.model, task.take)
        events = self._events(live_model)
        self.state = events.state
        callbacks = [events, *(callback for callback in self.callbacks if isinstance(callback, Callback))]
        if self.compute_metrics:
            callbacks.insert(0, Metrics(self.compute_metrics, task.predictions, self._reduce_logits))

        with _off_the_gpu(script.model):
            with live_model.rewinding_on_error():
                outcome = train(task, callbacks)
            from bridge.training.checkpoint.reader import Checkpoint  # after any mistake, as it imports Megatron

            self._final_step = task.config.final_step(outcome.step, outcome.best)
            task.take(Checkpoint(RunFolder(outcome.output).checkpoint(self._final_step), ema=True))
            del task
        self.state.global_step = outcome.step
        if outcome.signal:  # or the script would go on to save a half-trained model as its result
            raise SystemExit(128 + outcome.signal)
        loss = statistics.fmean(events.losses) if events.losses else math.nan
        return TrainOutput(outcome.step, loss, {"train_loss": loss, "epoch": self.state.epoch})

    def _run_over(self, dataset: Any, name: str, prefix: str, keep_logits: bool) -> PredictionOutput:
        if self._trainer_type.objective != "sft":
            reason = f"{self._trainer_type.name} scores rows only inside a run"
            refuse(name, reason, "Give the trainer an eval_dataset and an eval_strategy, and call evaluate() without")
        script = self._script_of(as_sequence(dataset, name, None))
        script.name_of_rows = name
        # Packing would change the order of the rows.
        script.args.trainer_kwargs = script.args.trainer_kwargs | {"packing": False}
        task = ScriptedCollatedTask(translate_script(script), script)
        for notice in task.data_notices():
            say(f"Note: {notice}")
        return evaluating.evaluate(task, script, prefix, keep_logits)

    def _final_validation(self, prefix: str) -> dict[str, Any]:
        """What the run measured on the weights that the model now has."""
        logged: dict[str, Any] = {}
        if self._final_step is not None:
            lines = map(json.loads, RunFolder(self.args.output_dir).metrics.read_text().splitlines())
            logged = next((line for line in lines if line["step"] == self._final_step), {})
        names = [name for name in logged if name.startswith(VALIDATION_PREFIX)]
        if not names:
            reason = f"{self._trainer_type.name} scores rows only inside a run, and none has validated this model"
            refuse("evaluate", reason, "Set an eval_strategy, and call train() first")
        return {f"{prefix}_{name.removeprefix(VALIDATION_PREFIX)}": logged[name] for name in names}

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, Any]:
        """The loss and `compute_metrics` of the model as it is now, on these rows or on the trainer's own.

        Takes a mapping of named data sets too. Only logits are predictions, so `ignore_keys` changes nothing.
        """
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise OumiConfigError("evaluate needs an eval_dataset, given to it or to the trainer.")
        metrics: dict[str, Any] = {}
        if isinstance(dataset, Mapping):
            for name, rows in dataset.items():
                metrics |= self.evaluate(rows, metric_key_prefix=f"{metric_key_prefix}_{name}")
            return metrics
        if self._trainer_type.objective != "sft" and dataset is self.eval_dataset:
            metrics = self._final_validation(metric_key_prefix)
        else:
            metrics = self._run_over(dataset, "eval_dataset", metric_key_prefix, keep_logits=False).metrics or {}
        events = self._events()
        events.state = self.state
        metrics = events.log(metrics)
        events.fire("on_evaluate", metrics=metrics)
        return metrics

    def predict(
        self, test_dataset: Any, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """The logits and labels of each row, in order and padded with -100, and what `evaluate` would give."""
        output = self._run_over(test_dataset, "test_dataset", metric_key_prefix, keep_logits=True)
        events = self._events()
        events.state = self.state
        events.fire("on_predict", metrics=output.metrics)
        return output

    def save_state(self) -> None:
        """Writes `trainer_state.json`, with the logs. What resuming needs is already in the checkpoints."""
        if not _is_main_process():
            return
        folder = user_path(self.args.output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        path = str(folder / "trainer_state.json")
        state = dataclasses.replace(self.state)
        first_step = min((entry["step"] for entry in state.log_history), default=state.global_step + 1)
        with suppress(OSError, ValueError, TypeError, KeyError):  # a resumed run keeps the logs saved before it
            earlier = TrainerState.load_from_json(path)
            earlier_logs = [entry for entry in earlier.log_history if entry["step"] < first_step]
            state.log_history = earlier_logs + state.log_history
            state.epoch = state.epoch or earlier.epoch
        state.save_to_json(path)

    def save_model(self, config: TrainingConfig | str | Path | None = None, final: bool = True) -> None:
        """Into `config`'s `output_dir`, or the folder given, as `peft_save_mode` says. `final` changes nothing."""
        whole = config if isinstance(config, TrainingConfig) else self._whole_config
        folder = config.training.output_dir if isinstance(config, TrainingConfig) else config or self.args.output_dir
        model = held.unwrapped(self.model)
        mode = whole.peft.peft_save_mode if whole else PeftSaveMode.ADAPTER_ONLY
        is_adapter = isinstance(model, peft.PeftModel) and mode != PeftSaveMode.MERGED
        if is_adapter and any(user_path(folder).glob("model*.safetensors")):
            raise OumiConfigError(f"{folder} holds a whole model, which the adapter would replace. Choose another.")

        def write(part: str, place: Path) -> None:
            if hasattr(model, "save_pretrained"):
                held.save_part(model, part, place)
            else:
                save_custom_model(model, place)
            for companion in (self.processing_class, self.processor):
                if companion is not None:
                    companion.save_pretrained(place)

        if _is_main_process():
            save_as(mode if isinstance(model, peft.PeftModel) else None, user_path(folder), write)


def build_trainer(trainer_type: TrainerType, processor: Any | None) -> Callable[..., Trainer]:
    """A function that passes its arguments to `Trainer`."""
    create = partial(Trainer, trainer_type=arguments.require_supported(trainer_type))

    def factory(*args: Any, **kwargs: Any) -> Trainer:
        if processor is not None:
            given = [kwargs.get("processor")]
            if isinstance(kwargs.get("processing_class"), ProcessorMixin):
                given.append(kwargs["processing_class"])
            if any(other is not None and other is not processor for other in given):
                raise OumiConfigError("build_trainer was given one processor and the trainer another. Give one.")
            kwargs["processor"] = processor
        return create(*args, **kwargs)

    return factory
