"""A trainer with Oumi's methods, on Bridge's loop."""

import dataclasses
import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import EarlyStoppingCallback, ProcessorMixin, TrainerState
from transformers.trainer_utils import TrainOutput

from bridge.builders.configs import MixedPrecisionDtype, PeftSaveMode, TrainerType, TrainingConfig, TrainingParams
from bridge.builders.configs.model import DTYPES
from bridge.builders.data.settings import NO_LIMIT, masking_asked
from bridge.builders.engine import arguments, held, translation
from bridge.builders.engine.collated_task import CollatedTask, Parts
from bridge.builders.engine.config import OumiConfig
from bridge.builders.engine.events import Metrics, TrainerEvents
from bridge.builders.engine.extras import save_as
from bridge.builders.engine.live_model import LiveModel
from bridge.builders.engine.notes import Translation, refuse
from bridge.builders.engine.scripted import Script, ScriptedDpoTask, ScriptedTask, as_sequence
from bridge.builders.errors import OumiConfigError
from bridge.builders.models import save_custom_model
from bridge.builders.registry import build_metrics_function
from bridge.settings import user_path
from bridge.training.callbacks import Callback
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.layouts import current_ranks
from bridge.training.train import train


def _is_main_process() -> bool:
    return (
        torch.distributed.get_rank() == 0 if torch.distributed.is_initialized() else os.environ.get("RANK", "0") == "0"
    )


def _recomputes(model: Any) -> bool:
    names = ("is_activation_checkpointing", "is_gradient_checkpointing")  # transformers renamed it
    return next((getattr(model, name) for name in names if hasattr(model, name)), False)


@contextmanager
def _off_the_gpu(model: Any) -> Iterator[None]:
    """Training has a model of its own, and needs the room."""
    devices = {parameter.device for parameter in model.parameters()}
    is_moved = len(devices) == 1 and (home := devices.pop()).type == "cuda"
    if is_moved:
        model.to("cpu")
    try:
        yield
    finally:
        if is_moved:
            model.to(home)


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
        compute_metrics: Callable[..., Any] | None = None,
        preprocess_logits_for_metrics: Callable[..., Any] | None = None,
        peft_config: Any = None,
        training_config: TrainingConfig | None = None,
        **others: Any,
    ) -> None:
        if not isinstance(args, TrainingParams):
            raise OumiConfigError(f"A trainer needs args=TrainingParams(...), not {type(args).__name__}.")
        if unknown := [name for name, value in others.items() if value is not None and value != (None, None)]:
            alternative = (
                "Set the optimizer and its schedule in args; DPO's reference is the starting model without adapters"
            )
            refuse(unknown[0], "Bridge's trainer takes no such argument", alternative)
        args.finalize_and_validate()
        if peft_config is not None and not isinstance(held.unwrapped(model), peft.PeftModel):
            model = peft.get_peft_model(model, peft_config)
        self.model, self.args, self._trainer_type = model, args, trainer_type
        self.train_dataset, self.eval_dataset, self.data_collator = train_dataset, eval_dataset, data_collator
        given = next((found for found in (processing_class, tokenizer) if found is not None), None)
        self.processor = given if isinstance(given, ProcessorMixin) else processor
        if given is None or given is self.processor:
            given = getattr(self.processor or data_collator, "tokenizer", None)
        self.processing_class = given
        self.callbacks = [callback() if isinstance(callback, type) else callback for callback in callbacks or ()]
        self.compute_metrics = compute_metrics or build_metrics_function(args)
        self._reduce_logits, self._whole_config = preprocess_logits_for_metrics, training_config
        self.state = TrainerState()

    def add_callback(self, callback: Any) -> None:
        self.callbacks.append(callback() if isinstance(callback, type) else callback)

    def _script(self) -> Script:
        if self.model is None or self.train_dataset is None:
            raise OumiConfigError("Training needs a model and a train_dataset.")
        args = dataclasses.replace(self.args, trainer_type=self._trainer_type, metrics_function=None)
        per_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * current_ranks()
        most = args.max_steps * per_step if args.max_steps > 0 and not args.trainer_kwargs.get("packing") else None
        rows = as_sequence(self.train_dataset, "train_dataset", most)
        validates = self.eval_dataset is not None and args.eval_strategy != "no"
        validation = as_sequence(self.eval_dataset, "eval_dataset", None) if validates else None
        return Script(held.unwrapped(self.model), args, rows, validation, self.processing_class, self.data_collator)

    def _config(self, script: Script) -> OumiConfig:
        made, args, inner = Translation(), script.args, held.inner_model(script.model)
        arguments.translate_arguments(made, args, validates=self.eval_dataset is not None)
        is_dpo = args.trainer_type == TrainerType.TRL_DPO
        if is_dpo and not script.predicts_next_tokens:
            refuse("TRL_DPO", "it needs a transformers model of text, its tokenizer and rows of text", "Pass those")
        if getattr(inner, "is_quantized", False):
            refuse("peft.q_lora", "Bridge does not train on quantised weights (QLoRA)", "Set q_lora: false")
        if is_dpo and self.compute_metrics and script.validation is not None:
            refuse("compute_metrics", "DPO forms no logits", "It logs its rewards by itself")
        for name, parameter in script.model.named_parameters():
            if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                reason = "it has a gradient hook, which the copy that is trained would lack"
                refuse(name, reason, "Hook its module instead, or use build_optimizer in a loop of your own")
        made.keys |= {
            "task": "oumi-custom" if not script.predicts_next_tokens else "oumi-dpo" if is_dpo else "oumi",
            "model.source": getattr(inner, "name_or_path", None) or type(inner).__name__,
            "model.recompute": made.keys["model.recompute"] or _recomputes(inner),
            "data": {
                "max_length": script.max_length if script.predicts_next_tokens else NO_LIMIT,
                "overlong": "truncate",
            },
            "data.loss_on": masking_asked(args) or "all",
            "oumi.from_script": True,
        }
        if script.validation is None:
            made.keys |= {"train.validate_every": None, "oumi.eval_epoch": False}
        elif args.metric_for_best_model:
            made.keys["train.patience"] = self._patience()
        if script.train is not self.train_dataset:
            made.keys["data.shuffle"] = False  # a trainer cannot shuffle a stream
        if args.mixed_precision_dtype == MixedPrecisionDtype.NONE:
            dtype = max(inner.parameters(), key=torch.numel).dtype  # adapters and norms may be wider
            arguments.translate_precision(made, "the model's dtype", str(dtype).removeprefix("torch."))
        else:
            arguments.translate_precision(made, "training.mixed_precision_dtype", DTYPES[args.mixed_precision_dtype])
        self._note_the_rest(made, script)
        return translation.finished(made, args, {}, current_ranks())

    def _patience(self) -> int | None:
        """`EarlyStoppingCallback` forgets its count when a run resumes, so Bridge counts beside it."""
        stoppers = [callback for callback in self.callbacks if type(callback) is EarlyStoppingCallback]
        return min((max(stopper.early_stopping_patience, 1) for stopper in stoppers), default=None)

    def _note_the_rest(self, made: Translation, script: Script) -> None:
        args = script.args
        if self.compute_metrics and script.validation is None:
            made.unused_key("nothing is validated", "the metrics function")
        elif self.compute_metrics and script.predicts_next_tokens:
            made.keys["model.backend"] = "transformers"
            made.note("the metrics function", "it needs logits, so the transformers model is trained as it is")
        if args.use_peft and not isinstance(script.model, peft.PeftModel):
            made.note(
                "training.use_peft", "the model has no adapter, so it is trained whole; build_peft_model adds one"
            )
        if args.trainer_type == TrainerType.TRL_DPO and self.data_collator:
            made.unused_key("DPO tokenises and batches its pairs itself", "data_collator")
        if not script.predicts_next_tokens:
            for name in sorted(args.trainer_kwargs.keys() & {*arguments.SFT_ARGUMENTS, "max_length", "max_seq_length"}):
                made.unused_key("the collator alone makes this model's batches", f"training.trainer_kwargs.{name}")
        if self._whole_config:
            translation.translate_sharding(made, self._whole_config)

    def train(self, resume_from_checkpoint: str | bool | None = None) -> TrainOutput:
        """Trains, or resumes if `output_dir` holds a checkpoint. Afterwards the model has the trained weights."""
        if resume_from_checkpoint and resume_from_checkpoint is not True:
            arguments.require_latest_checkpoint(self.args.output_dir, os.fspath(resume_from_checkpoint))
        script = self._script()
        task = self._task(self._config(script), script)
        theirs = [callback for callback in self.callbacks if not isinstance(callback, Callback)]
        live_model = LiveModel(script.model, task.take)
        events = TrainerEvents(theirs, self.args, live_model, model=self.model, processing_class=self.processing_class)
        self.state, ours = events.state, [callback for callback in self.callbacks if isinstance(callback, Callback)]
        metrics = [Metrics(self.compute_metrics, task.predictions, self._reduce_logits)] if self.compute_metrics else []
        with _off_the_gpu(script.model):
            with live_model.rewinding_on_error():
                outcome = train(task, [*metrics, events, *ours])
            from bridge.training.checkpoint.reader import Checkpoint  # after any mistake, as it imports Megatron

            step = task.config.final_step(outcome.step, outcome.best)
            checkpoint = Checkpoint(RunFolder(outcome.output).checkpoint(step), ema=True)
            task.take(checkpoint)
            del task
        self.state.global_step = outcome.step
        if outcome.signal:  # or the script would go on to save a half-trained model as its result
            raise SystemExit(128 + outcome.signal)
        loss = statistics.fmean(events.losses) if events.losses else math.nan
        return TrainOutput(outcome.step, loss, {"train_loss": loss, "epoch": self.state.epoch})

    def _task(self, config: OumiConfig, script: Script) -> CollatedTask | ScriptedTask:
        if config.task != "oumi-custom":
            return (ScriptedDpoTask if config.task == "oumi-dpo" else ScriptedTask)(config, script)
        task, sets = CollatedTask(config), (script.train, script.validation)
        rows = config.oumi.rows_per_pass
        task.model = script.model
        task.parts = Parts(*sets, script.collator, script.tokenizer, rows, script.ignore_index)
        return task

    def save_state(self) -> None:
        """Writes `trainer_state.json`, with the logs. What resuming needs is already in the checkpoints."""
        if _is_main_process():
            (folder := user_path(self.args.output_dir)).mkdir(parents=True, exist_ok=True)
            path, state = str(folder / "trainer_state.json"), dataclasses.replace(self.state)
            first = min((entry["step"] for entry in state.log_history), default=state.global_step + 1)
            with suppress(OSError, ValueError, TypeError, KeyError):  # a resumed run keeps the logs saved before it
                earlier = TrainerState.load_from_json(path)
                state.log_history = [
                    entry for entry in earlier.log_history if entry["step"] < first
                ] + state.log_history
                state.epoch = state.epoch or earlier.epoch
            state.save_to_json(path)

    def save_model(self, config: TrainingConfig | str | Path | None = None, final: bool = True) -> None:
        """Into `config`'s `output_dir`, or the folder given, as `peft_save_mode` says. `final` changes nothing."""
        whole = config if isinstance(config, TrainingConfig) else self._whole_config
        folder = config.training.output_dir if isinstance(config, TrainingConfig) else config or self.args.output_dir
        model, mode = held.unwrapped(self.model), whole.peft.peft_save_mode if whole else PeftSaveMode.ADAPTER_ONLY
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
            whole = (
                kwargs.get("processing_class") if isinstance(kwargs.get("processing_class"), ProcessorMixin) else None
            )
            if any(other is not None and other is not processor for other in (kwargs.get("processor"), whole)):
                raise OumiConfigError("build_trainer was given one processor and the trainer another. Give one.")
            kwargs["processor"] = processor
        return create(*args, **kwargs)

    return factory
