"""What a script gave its trainer, as a Bridge config."""

from typing import Any

import peft
import torch

from bridge.builders.configs import MixedPrecisionDtype
from bridge.builders.configs.model import DTYPES
from bridge.builders.data.settings import NO_LIMIT, masking_asked
from bridge.builders.engine import arguments, translation
from bridge.builders.engine.config import OumiConfig
from bridge.builders.engine.held import inner_model
from bridge.builders.engine.notes import Translation, refuse
from bridge.builders.engine.objectives import choose_task
from bridge.builders.engine.scripted import Script
from bridge.builders.engine.sharding import translate_sharding
from bridge.training.layouts import current_ranks


def _recomputes(model: Any) -> bool:
    names = ("is_activation_checkpointing", "is_gradient_checkpointing")  # transformers renamed it
    return next((getattr(model, name) for name in names if hasattr(model, name)), False)


def _refuse_what_cannot_run(script: Script) -> None:
    trainer = script.args.trainer_type
    if trainer.objective != "sft":
        if not script.predicts_next_tokens:
            reason = "from a script, it needs a transformers model of text, its tokenizer and rows of text"
            refuse(trainer.name, reason, "Pass those, or train a vision-language model from a config file")
        if script.compute_metrics and script.validation is not None:
            refuse("compute_metrics", f"{trainer.name} forms no logits", "It logs its own measures")
        if script.compute_loss:
            refuse("compute_loss_func", f"{trainer.name} has a loss of its own", "Use the trainer HF or TRL_SFT")
    if script.rewards and trainer.objective != "grpo":
        refuse("reward_funcs", f"{trainer.name} takes no rewards", "Use TRL_GRPO")
    if getattr(inner_model(script.model), "is_quantized", False) and not isinstance(script.model, peft.PeftModel):
        refuse("peft.q_lora", "quantised weights cannot be trained", "Add adapters with build_peft_model")
    for name, parameter in script.model.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            reason = "it has a gradient hook, which the copy that is trained would lack"
            refuse(name, reason, "Hook its module instead, or use build_optimizer in a loop of your own")


def _model(made: Translation, script: Script) -> None:
    inner = inner_model(script.model)
    made.keys["model.source"] = getattr(inner, "name_or_path", None) or type(inner).__name__
    # Never `auto`: a script's model may have hooks that must not run twice.
    made.keys["model.recompute"] = script.args.enable_gradient_checkpointing or _recomputes(inner)
    mixed_precision = script.args.mixed_precision_dtype
    if mixed_precision == MixedPrecisionDtype.NONE:
        dtype = max(inner.parameters(), key=torch.numel).dtype  # adapters and norms may be wider
        arguments.translate_precision(made, "the model's dtype", str(dtype).removeprefix("torch."))
    else:
        arguments.translate_precision(made, "training.mixed_precision_dtype", DTYPES[mixed_precision])
    if script.args.use_peft and not isinstance(script.model, peft.PeftModel):
        made.note("training.use_peft", "the model has no adapter, so it is trained whole; build_peft_model adds one")


def _teacher(made: Translation, script: Script) -> None:
    teacher = script.teacher_name
    if teacher is None:
        return
    if script.args.trainer_type.objective != "distill":
        refuse("teacher_model", f"{script.args.trainer_type.name} takes no teacher", "Use TRL_GKD")
    made.keys["distill.teacher"] = teacher


def _data(made: Translation, script: Script) -> None:
    args = script.args
    made.keys["data"] = {
        "max_length": script.max_length if script.predicts_next_tokens else NO_LIMIT,
        "overlong": "truncate",
        "loss_on": masking_asked(args) or "all",
    }
    if script.is_stream:
        made.keys["data.shuffle"] = False  # a trainer cannot shuffle a stream
    if args.trainer_type.objective != "sft" and script.given_collator:
        made.unused_key(f"{args.trainer_type.name} tokenises and batches its rows itself", "data_collator")
    if not script.predicts_next_tokens:
        for name in sorted(args.trainer_kwargs.keys() & {*arguments.SFT_ARGUMENTS, "max_length", "max_seq_length"}):
            made.unused_key("the collator alone makes this model's batches", f"training.trainer_kwargs.{name}")


def _validation(made: Translation, script: Script) -> None:
    if script.validation is None:
        made.keys |= {"train.validate_every": None, "oumi.eval_epoch": False}
        if script.compute_metrics:
            made.note("the metrics function", "nothing is validated in training, so only `evaluate` calls it")
        return
    if script.args.metric_for_best_model:
        made.keys["train.patience"] = script.patience
    if script.compute_metrics and not script.is_collated:
        made.keys["model.backend"] = "transformers"
        made.note("the metrics function", "it needs logits, so the transformers model is trained as it is")


def translate_script(script: Script) -> OumiConfig:
    made = Translation()
    arguments.translate_arguments(made, script.args, validates=script.has_eval_dataset)
    _refuse_what_cannot_run(script)
    choose_task(made, script.args, "oumi-custom" if script.is_collated else "oumi")
    made.keys["oumi.from_script"] = True
    _model(made, script)
    _teacher(made, script)
    _data(made, script)
    _validation(made, script)
    if script.whole_config:
        translate_sharding(made, script.whole_config)
    if made.sharded_by and getattr(inner_model(script.model), "is_quantized", False):
        made.note(made.sharded_by, "a model that is already quantised is not sharded; from a config file, it is")
        made.sharded_by = None
    return translation.finished(made, script.args, {}, current_ranks())
