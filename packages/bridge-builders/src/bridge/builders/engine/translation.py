"""An Oumi config as a Bridge config. Each field is honoured, translated with a notice, or refused."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bridge.builders.collators import check_options
from bridge.builders.configs import (
    DatasetSplitParams,
    LoraWeightInitialization,
    MixedPrecisionDtype,
    TrainerType,
    TrainingConfig,
    TrainingParams,
)
from bridge.builders.configs.model import DTYPES
from bridge.builders.configs.whole import is_oumi_key
from bridge.builders.data.settings import collator_options, data_settings
from bridge.builders.engine.arguments import OWN_LOADING, translate_arguments, translate_precision
from bridge.builders.engine.config import OumiConfig, as_datasets
from bridge.builders.engine.notes import Translation, changed_fields, refuse
from bridge.builders.errors import require_vision_extra
from bridge.builders.families import is_image_text_llm
from bridge.builders.models import is_custom_model
from bridge.builders.templates import build_chat_template
from bridge.builders.vision import processor_names, processor_options, uses_images
from bridge.settings import user_path
from bridge.training.overrides import config_class, config_keys, override

_NOT_SHARDED = (
    "Megatron's distributed optimizer takes its place. That divides the optimizer's state among the ranks, but "
    "weights are not sharded: for a model too large for one device, set parallel.tensor or parallel.pipeline"
)
_DEEPSPEED_TWINS = {
    "deepspeed_config_path": "the training section",
    "gradient_clipping": "training.max_grad_norm",
    "gradient_accumulation_steps": "training.gradient_accumulation_steps",
    "train_batch_size": "training.per_device_train_batch_size",
    "train_micro_batch_size_per_gpu": "training.per_device_train_batch_size",
}


def translate_sharding(made: Translation, config: TrainingConfig) -> None:
    fsdp, deepspeed = config.fsdp, config.deepspeed.model_extra or {}
    if fsdp.enable_fsdp:
        made.note("fsdp.enable_fsdp", _NOT_SHARDED)
    for name in (name for name in changed_fields(fsdp) if name != "enable_fsdp"):
        made.unused_key("FSDP is not used", f"fsdp.{name}")
    if config.deepspeed.enable_deepspeed:
        made.note("deepspeed.enable_deepspeed", _NOT_SHARDED)
    for name, value in deepspeed.items():
        if config.deepspeed.enable_deepspeed and name in _DEEPSPEED_TWINS and value not in (None, "auto"):
            refuse(
                f"deepspeed.{name}", "it may change the run, and DeepSpeed is not used", f"Use {_DEEPSPEED_TWINS[name]}"
            )
        made.unused_key("DeepSpeed is not used", f"deepspeed.{name}")


def _model(made: Translation, config: TrainingConfig) -> None:
    model, mixed = config.model, config.training.mixed_precision_dtype
    made.keys["model"] = {
        "source": model.model_name,
        "revision": model.model_revision,
        "init": "source" if model.load_pretrained_weights else "random",
        "trust_remote_code": model.trust_remote_code,
    }
    made.keep(model, "tokenizer_name tokenizer_pad_token tokenizer_kwargs chat_template model_kwargs freeze_layers")
    if model.chat_template and model.chat_template.lower() != "auto":
        build_chat_template(model.chat_template)
    if mixed == MixedPrecisionDtype.NONE:
        translate_precision(made, "model.torch_dtype_str", DTYPES[model.torch_dtype_str])
    else:
        translate_precision(made, "training.mixed_precision_dtype", DTYPES[mixed.value])
    if model.attn_implementation in ("eager", "sdpa"):
        made.keep(model, "attn_implementation")
    elif model.attn_implementation:
        made.note("model.attn_implementation", f"{model.attn_implementation} becomes torch's own fused attention")
    if model.enable_liger_kernel:
        made.note("model.enable_liger_kernel", "Bridge's own fused kernels, and its fused loss, take Liger's place")
    made.unused(OWN_LOADING, "model", model, "device_map")
    made.unused("training never reads it", "model", model, "shard_for_eval tool_call_parser")
    made.unused("an adapter_model is always trained", "model", model, "adapter_trainable")
    made.unused(OWN_LOADING, "training", config.training, "label_ignore_index")


def _adapters(made: Translation, config: TrainingConfig) -> None:
    peft, start = config.peft, config.peft.lora_init_weights
    if not (config.training.use_peft or config.model.adapter_model):
        made.unused("training.use_peft is false", "peft", peft)
        return
    if peft.q_lora:
        alternative = "Set q_lora: false for LoRA on bf16 weights, and parallel.tensor if they fit no one device"
        refuse("peft.q_lora", f"Bridge does not train on {peft.q_lora_bits}-bit weights (QLoRA)", alternative)
    if peft.lora_task_type != "CAUSAL_LM":
        refuse("peft.lora_task_type", "a config file trains a causal model", "Use CAUSAL_LM, or a script")
    made.keys["lora.dropout"] = peft.lora_dropout
    made.keep(peft, "peft_save_mode")
    made.unused(
        "LoRA freezes the whole base, and frozen layers take adapters too", "model", config.model, "freeze_layers"
    )
    quantising = "q_lora_bits bnb_4bit_quant_type bnb_4bit_quant_storage bnb_4bit_compute_dtype"
    quantising += " use_bnb_nested_quant llm_int8_skip_modules"
    made.unused("peft.q_lora is false", "peft", peft, quantising)
    options = "lora_exclude_modules lora_target_parameters lora_modules_to_save lora_bias lora_init_weights"
    if config.model.adapter_model:
        made.keys["lora.adapter"] = config.model.adapter_model
        made.unused("the adapter has its own", "peft", peft, f"lora_r lora_alpha lora_target_modules {options}")
        return
    if start in (LoraWeightInitialization.EVA, LoraWeightInitialization.LOFTQ):
        refuse("peft.lora_init_weights", f"{start.name} needs a pass over data or quantised weights", "Use PISSA")
    made.keys["lora"] = {"rank": peft.lora_r, "alpha": peft.lora_alpha, "targets": peft.lora_target_modules or None}
    made.keep(peft, options)


def _split(made: Translation, config: TrainingConfig, name: str) -> DatasetSplitParams:
    split: DatasetSplitParams = copy.deepcopy(getattr(config.data, name))
    arguments, section = config.training.trainer_kwargs, f"data.{name}"
    split.pack |= bool(arguments.get("packing"))
    if split.pack and made.keys["task"] in ("oumi-dpo", "oumi-vlm"):
        refuse(
            f"{section}.pack", "blocks hold neither pairs nor images", "Turn it off: Bridge pads as little either way"
        )
    if split.pack:
        made.note(f"{section}.pack", "the samples of a block stay whole, keep their masks and do not see each other")
    if split.stream:
        made.note(f"{section}.stream", "rows are read and tokenised before the first step; sample_count limits them")
    made.unused(OWN_LOADING, section, split, "use_torchdata")
    made.unused("it is deprecated for dataset_kwargs.dataset_text_field", section, split, "target_col")
    for params in split.datasets:
        made.unused(OWN_LOADING, f"{section}.datasets", params, "transform_num_workers")
        if "dataset_text_field" in arguments:
            params.dataset_kwargs.setdefault("dataset_text_field", arguments["dataset_text_field"])
    if made.keys["task"] != "oumi-custom" and set(processor_names(config, split)) - {config.model.model_name}:
        made.unused_key("the model's own processor is used", "processor_name")
    return split


def _data(made: Translation, config: TrainingConfig) -> None:
    data = config.data
    made.keys["data"] = data_settings(config) | {"train": _split(made, config, "train")}
    if data.validation.datasets and config.training.eval_strategy != "no":
        made.keys["data"]["validation"] = _split(made, config, "validation")
    if data.train.stream:
        made.keys["data.shuffle"] = False  # a trainer cannot shuffle a stream
    if collator := data.train.collator_name:
        check_options(collator, collator_options(data.train))
    else:
        made.unused("there is no collator_name", "data.train", data.train, "collator_kwargs")
    if collator_options(data.validation) not in ({}, collator_options(data.train)):
        made.unused(
            "all splits use the collator of data.train",
            "data.validation",
            data.validation,
            "collator_kwargs train_target",
        )
    made.unused("training never reads it", "data.test", data.test)


def _task(made: Translation, config: TrainingConfig) -> None:
    model, is_dpo = config.model, config.training.trainer_type == TrainerType.TRL_DPO
    made.keys["task"] = "oumi-dpo" if is_dpo else "oumi"
    is_local = user_path(model.model_name).is_dir()  # translating reaches no network
    if is_custom_model(model.model_name):
        made.keys["task"] = "oumi-custom"
    elif uses_images(config, config.data.train) or (is_local and is_image_text_llm(model)):
        if model.text_only:
            refuse("model.text_only", "the data has images", "Turn it off, or use a collator and data sets for text")
        require_vision_extra("A vision-language config")
        made.keys |= {"task": "oumi-vlm", "model.processor_options": processor_options(config, config.data.train)}
    else:
        made.unused("the model takes no images", "model", model, "processor_kwargs")
        if model.text_only:
            made.note("model.text_only", "only the language model is trained, as always on rows of text")
    if is_dpo and made.keys["task"] != "oumi-dpo":
        refuse(
            "training.trainer_type", "DPO is for transformers models of text alone", "Use TRL_SFT on the chosen replies"
        )


def finished(made: Translation, args: TrainingParams, changes: Mapping[str, Any], ranks: int) -> OumiConfig:
    """`changes` are Bridge's own keys, and have the last word."""
    changes = {**args.trainer_kwargs.get("bridge", {}), **changes}
    if made.keys["task"] == "oumi-custom":
        made.keys["oumi.rows_per_pass"] = args.per_device_train_batch_size
    config = override(override(config_class(made.keys["task"])(), made.keys), changes)
    assert isinstance(config, OumiConfig)
    replicas = max(ranks // config.parallel.ranks_per_replica, 1)
    rows = args.per_device_train_batch_size * args.gradient_accumulation_steps * replicas
    if "train.batch_size" not in changes and "batch_size" not in (changes.get("train") or {}):
        config = override(config, {"train.batch_size": rows})
    if config.task != "oumi-custom":
        made.note(
            "training.per_device_train_batch_size",
            f"a step has {config.train.batch_size:,} rows over all ranks; train.micro_batch_tokens sizes a pass",
        )
    config.oumi.notices = made.notices
    return config


def translate(config: TrainingConfig, changes: Mapping[str, Any] | None = None, ranks: int = 1) -> OumiConfig:
    config.finalize_and_validate()
    made = Translation()
    translate_arguments(made, config.training, validates=bool(config.data.validation.datasets))
    for section in (_task, _model, _adapters, _data, translate_sharding):
        section(made, config)
    return finished(made, config.training, changes or {}, ranks)


def load_file(path: Path, changes: Mapping[str, Any], ranks: int) -> OumiConfig:
    """For `bridge.training.recipes.load_config`. An override is Oumi's where Oumi has that key, and else Bridge's."""
    bridge_keys = {*config_keys(OumiConfig), "model.freeze", "model.processor_options"}
    theirs, ours = {}, {}
    for key, value in changes.items():
        if key in ("data.train", "data.validation") and not isinstance(value, dict):
            theirs[f"{key}.datasets"] = [] if value is None else as_datasets(value)
        elif key == "model.source":
            theirs["model.model_name"] = value
        elif (key == "model.compile" and str(value).lower() != "true") or key.startswith("data.template_options."):
            ours[key] = value
        else:
            (ours if key in bridge_keys and not is_oumi_key(key) else theirs)[key] = value
    return translate(TrainingConfig.from_yaml_and_arg_list(path, theirs), ours, ranks)
