"""What a script gave its trainer, as a Bridge config."""

from typing import Any

import peft
import torch

from bridge.builders.configs import MixedPrecisionDtype, TrainerType
from bridge.builders.configs.model import DTYPES
from bridge.builders.data.settings import NO_LIMIT, masking_asked
from bridge.builders.engine import arguments, translation
from bridge.builders.engine.config import OumiConfig
from bridge.builders.engine.held import inner_model
from bridge.builders.engine.notes import Translation, refuse
from bridge.builders.engine.scripted import Script
from bridge.training.layouts import current_ranks


def _recomputes(model: Any) -> bool:
    names = ("is_activation_checkpointing", "is_gradient_checkpointing")  # transformers renamed it
    return next((getattr(model, name) for name in names if hasattr(model, name)), False)


def _refuse_what_cannot_run(script: Script) -> None:
    if script.args.trainer_type == TrainerType.TRL_DPO:
        if not script.predicts_next_tokens:
            refuse("TRL_DPO", "it needs a transformers model of text, its tokenizer and rows of text", "Pass those")
        if script.compute_metrics and script.validation is not None:
            refuse("compute_metrics", "DPO forms no logits", "It logs its rewards by itself")
        if script.compute_loss:
            refuse("compute_loss_func", "TRL_DPO has a loss of its own", "Use the trainer HF or TRL_SFT")
    if getattr(inner_model(script.model), "is_quantized", False):
        refuse("peft.q_lora", "Bridge does not train on quantised weights (QLoRA)", "Set q_lora: false")
    for name, parameter in script.model.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            reason = "it has a gradient hook, which the copy that is trained would lack"
            refuse(name, reason, "Hook its module instead, or use build_optimizer in a loop of your own")


def _model(made: Translation, script: Script) -> None:
    inner = inner_model(script.model)
    made.keys["model.source"] = getattr(inner, "name_or_path", None) or type(inner).__name__
    made.keys["model.recompute"] = made.keys["model.recompute"] or _recomputes(inner)
    mixed_precision = script.args.mixed_precision_dtype
    if mixed_precision == MixedPrecisionDtype.NONE:
        dtype = max(inner.parameters(), key=torch.numel).dtype  # adapters and norms may be wider
        arguments.translate_precision(made, "the model's dtype", str(dtype).removeprefix("torch."))
    else:
        arguments.translate_precision(made, "training.mixed_precision_dtype", DTYPES[mixed_precision])
    if script.args.use_peft and not isinstance(script.model, peft.PeftModel):
        made.note("training.use_peft", "the model has no adapter, so it is trained whole; build_peft_model adds one")


def _data(made: Translation, script: Script) -> None:
    args = script.args
    made.keys["data"] = {
        "max_length": script.max_length if script.predicts_next_tokens else NO_LIMIT,
        "overlong": "truncate",
        "loss_on": masking_asked(args) or "all",
    }
    if script.is_stream:
        made.keys["data.shuffle"] = False  # a trainer cannot shuffle a stream
    if args.trainer_type == TrainerType.TRL_DPO and script.given_collator:
        made.unused_key("DPO tokenises and batches its pairs itself", "data_collator")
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
    is_dpo = script.args.trainer_type == TrainerType.TRL_DPO
    made.keys["task"] = "oumi-custom" if script.is_collated else "oumi-dpo" if is_dpo else "oumi"
    made.keys["oumi.from_script"] = True
    _model(made, script)
    _data(made, script)
    _validation(made, script)
    if script.whole_config:
        translation.translate_sharding(made, script.whole_config)
    return translation.finished(made, script.args, {}, current_ranks())
