"""An Oumi config as a Bridge config. Each field is honoured, translated with a notice, or refused."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bridge.builders.collators import check_options
from bridge.builders.configs import (
    DatasetSplitParams,
    LoraWeightInitialization,
    MixedPrecisionDtype,
    PeftParams,
    TrainerType,
    TrainingConfig,
    TrainingParams,
)
from bridge.builders.configs.model import DTYPES
from bridge.builders.configs.whole import is_oumi_key
from bridge.builders.data.settings import collator_options, data_settings
from bridge.builders.data.streaming import stream_obstacle
from bridge.builders.engine.arguments import OWN_LOADING, translate_arguments, translate_precision
from bridge.builders.engine.config import LATEST_RULES, OumiConfig, as_datasets
from bridge.builders.engine.notes import Translation, refuse
from bridge.builders.engine.objectives import choose_task
from bridge.builders.engine.sharding import settle_sharding, translate_sharding
from bridge.builders.errors import require_vision_extra
from bridge.builders.families import is_image_text_llm
from bridge.builders.models import is_custom_model
from bridge.builders.rewards import build_reward_functions
from bridge.builders.templates import build_chat_template
from bridge.builders.vision import processor_names, processor_options, uses_images
from bridge.settings import user_path
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.overrides import accepted_keys, config_class, override, read_yaml


def _model(made: Translation, config: TrainingConfig) -> None:
    model = config.model
    mixed = config.training.mixed_precision_dtype
    made.keys["model"] = {
        "source": model.model_name,
        "revision": model.model_revision,
        "init": "source" if model.load_pretrained_weights else "random",
        "trust_remote_code": model.trust_remote_code,
    }
    made.keep(model, "tokenizer_name tokenizer_pad_token tokenizer_kwargs chat_template freeze_layers")
    made.keys["oumi.model_kwargs"] = dict(model.model_kwargs)
    quantisation = made.keys["oumi.model_kwargs"].pop("quantization_config", None)
    if quantisation is not None:
        if not (isinstance(quantisation, dict) and quantisation.get("quant_method") == "mxfp4"):
            refuse("model.model_kwargs.quantization_config", "Bridge quantises in one way", "Use peft.q_lora")
        made.unused_key("MXFP4 weights are always dequantised as they load", "model.model_kwargs.quantization_config")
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


def _quantisation(made: Translation, peft: PeftParams) -> None:
    options = "bnb_4bit_quant_storage bnb_4bit_compute_dtype use_bnb_nested_quant"
    if not peft.q_lora:
        made.unused(
            "peft.q_lora is false", "peft", peft, f"q_lora_bits bnb_4bit_quant_type llm_int8_skip_modules {options}"
        )
        return
    if peft.q_lora_bits != 4:
        refuse("peft.q_lora_bits", "Bridge holds a base in 4 bits or in 16", "Set it to 4, or set q_lora: false")
    made.unused("every frozen linear layer but the head is quantised", "peft", peft, "llm_int8_skip_modules")
    made.keys["model.quantize"] = "nf4"
    if peft.bnb_4bit_quant_type != "nf4":
        made.note("peft.bnb_4bit_quant_type", f"{peft.bnb_4bit_quant_type} becomes nf4, the 4-bit type of QLoRA")
    made.unused("Bridge stores NF4 in one way, and computes in the run's precision", "peft", peft, options)


def _adapters(made: Translation, config: TrainingConfig) -> None:
    peft = config.peft
    if not (config.training.use_peft or config.model.adapter_model):
        made.unused("training.use_peft is false", "peft", peft)
        return
    if peft.lora_task_type != "CAUSAL_LM":
        refuse("peft.lora_task_type", "a config file trains a causal model", "Use CAUSAL_LM, or a script")
    _quantisation(made, peft)
    made.keys["lora.dropout"] = peft.lora_dropout
    made.keep(peft, "peft_save_mode")
    reason = "LoRA freezes the whole base, and frozen layers take adapters too"
    made.unused(reason, "model", config.model, "freeze_layers")

    options = "lora_exclude_modules lora_target_parameters lora_modules_to_save lora_bias lora_init_weights"
    if config.model.adapter_model:
        made.keys["lora.adapter"] = config.model.adapter_model
        made.unused("the adapter has its own", "peft", peft, f"lora_r lora_alpha lora_target_modules {options}")
        return
    start = peft.lora_init_weights
    if start in (LoraWeightInitialization.EVA, LoraWeightInitialization.LOFTQ):
        refuse("peft.lora_init_weights", f"{start.name} needs a pass over data or quantised weights", "Use PISSA")
    made.keys["lora"] = {"rank": peft.lora_r, "alpha": peft.lora_alpha, "targets": peft.lora_target_modules or None}
    made.keep(peft, options)


def _split(made: Translation, config: TrainingConfig, name: str) -> DatasetSplitParams:
    split: DatasetSplitParams = copy.deepcopy(getattr(config.data, name))
    arguments = config.training.trainer_kwargs
    section = f"data.{name}"
    split.pack |= bool(arguments.get("packing"))
    if split.pack and (made.keys["task"] == "oumi-vlm" or config.training.trainer_type.objective != "sft"):
        refuse(f"{section}.pack", "blocks are for fine-tuning on text", "Turn it off: Bridge pads as little either way")
    if split.pack:
        made.note(f"{section}.pack", "the samples of a block stay whole, keep their masks and do not see each other")
    if split.stream and name != "train":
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
    collator = data.train.collator_name
    if collator:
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
    model = config.model
    trainer = config.training.trainer_type
    is_local = user_path(model.model_name).is_dir()  # translating reaches no network
    if is_custom_model(model.model_name):
        if trainer.objective != "sft":
            refuse("training.trainer_type", f"{trainer.name} needs a transformers model", "Use HF for a custom one")
        choose_task(made, config.training, "oumi-custom")
    elif uses_images(config, config.data.train) or (is_local and is_image_text_llm(model)):
        if model.text_only:
            refuse("model.text_only", "the data has images", "Turn it off, or use a collator and data sets for text")
        require_vision_extra("A vision-language config")
        choose_task(made, config.training, "oumi-vlm")
        made.keys["model.processor_options"] = processor_options(config, config.data.train)
    else:
        choose_task(made, config.training, "oumi")
        made.unused("the model takes no images", "model", model, "processor_kwargs")
        if model.text_only:
            made.note("model.text_only", "only the language model is trained, as always on rows of text")


def _given(changes: Mapping[str, Any], key: str) -> bool:
    section, _, name = key.partition(".")
    return key in changes or name in (changes.get(section) or {})


def _batch_size(made: Translation, args: TrainingParams, config: OumiConfig, ranks: int) -> int:
    replicas = max(ranks // config.parallel.ranks_per_replica, 1)
    rows = args.per_device_train_batch_size * args.gradient_accumulation_steps * replicas
    if config.objective != "grpo":
        return rows
    # TRL counts replies, and Bridge counts prompts.
    group_size = config.grpo.group_size
    if rows % group_size:
        made.note("training.grpo.num_generations", f"{rows} replies a step are rounded up to groups of {group_size}")
    return math.ceil(rows / group_size)


def _earlier_config(config: OumiConfig) -> OumiConfig | None:
    """Of a run that has begun, and so goes on as it began."""
    folder = None if config.output is None else RunFolder(config.output)
    if folder is None or not (folder.saved_steps() and folder.config.is_file()):
        return None
    earlier = read_yaml(folder.config)
    return earlier if isinstance(earlier, OumiConfig) else None


def _rules(config: OumiConfig) -> int:
    """The version of the translation to use."""
    earlier = _earlier_config(config)
    return earlier.oumi.rules if earlier else LATEST_RULES


def _stream_keys(made: Translation, config: OumiConfig) -> dict[str, Any]:
    """For `data.train.stream`. Each data set's own `shuffle` then becomes the stream's."""
    split = config.data.train
    if split is None or not split.stream:
        return {}
    earlier = _earlier_config(config)
    obstacle = stream_obstacle(split)
    if config.task == "oumi-custom":
        obstacle = "a custom model's collator takes its rows by number"
    elif config.train.steps is None:
        obstacle = "a stream has no epochs, and training.max_steps is not set"
    elif earlier is not None and not earlier.data.stream:
        obstacle = "the run began so"
    if obstacle:
        made.note("data.train.stream", f"rows are read and tokenised before the first step, since {obstacle}")
        return {}
    buffers = [params.shuffle_buffer_size for params in split.datasets if params.shuffle]
    shuffling = {"data.shuffle": True, "data.shuffle_buffer": min(max(buffers), 1 << 20)} if buffers else {}
    return {"data.stream": True} | shuffling


def finished(made: Translation, args: TrainingParams, changes: Mapping[str, Any], ranks: int) -> OumiConfig:
    """Makes the config from a translation. `changes` are Bridge's own keys, and have the last word."""
    changes = {**args.trainer_kwargs.get("bridge", {}), **changes}
    if made.keys["task"] == "oumi-custom":
        made.keys["oumi.rows_per_pass"] = args.per_device_train_batch_size
    config = config_class(made.keys["task"])()
    for keys in (made.keys, made.last_keys, changes):
        config = override(config, keys)
    assert isinstance(config, OumiConfig)

    asked_to_shard = config.parallel.shard if _given(changes, "parallel.shard") else None
    is_split = config.parallel.tensor * config.parallel.pipeline > 1
    derived: dict[str, Any] = {"parallel.shard": settle_sharding(made, is_split, asked_to_shard)}
    if not (_given(changes, "train.batch_size") or "train.batch_size" in made.keys):
        derived["train.batch_size"] = _batch_size(made, args, config, ranks)
    if not _given(changes, "data.stream"):
        derived |= {key: value for key, value in _stream_keys(made, config).items() if not _given(changes, key)}
    config = override(config, derived | {"oumi.rules": _rules(config)})
    if config.task != "oumi-custom":
        unit = "prompts" if config.objective == "grpo" else "rows"
        made.note(
            "training.per_device_train_batch_size",
            f"a step has {config.train.batch_size:,} {unit} over all ranks; train.micro_batch_tokens sizes a pass",
        )
    config.oumi.notices = made.notices
    return config


def _require_teacher_and_rewards(config: OumiConfig, args: TrainingParams) -> None:
    """A script may give them to its trainer instead."""
    if config.objective == "grpo" and not (build_reward_functions(args) or config.grpo.rewards):
        refuse("training.reward_functions", "it is empty", "Name a registered function, or a built-in one")
    if config.objective == "distill" and not config.distill.teacher:
        section = "gkd" if args.trainer_type == TrainerType.TRL_GKD else "gold"
        refuse(f"training.{section}.teacher_model_name_or_path", "it is not set", "Give a Hub name or a folder")


def translate(config: TrainingConfig, changes: Mapping[str, Any] | None = None, ranks: int = 1) -> OumiConfig:
    """The Bridge config for an Oumi config, in a job of that many `ranks`. `changes` are Bridge's own keys."""
    config.finalize_and_validate()
    made = Translation()
    translate_arguments(made, config.training, validates=bool(config.data.validation.datasets))
    for section in (_task, _model, _adapters, _data, translate_sharding):
        section(made, config)
    result = finished(made, config.training, changes or {}, ranks)
    _require_teacher_and_rewards(result, config.training)
    return result


def load_file(path: Path, changes: Mapping[str, Any], ranks: int) -> OumiConfig:
    """Reads and translates an Oumi file. An override is Oumi's where Oumi has that key, and else Bridge's."""
    bridge_keys = {*accepted_keys(OumiConfig), "model.freeze", "model.processor_options"}
    theirs = {}
    ours = {}
    for key, value in changes.items():
        if key in ("data.train", "data.validation") and not isinstance(value, dict):
            theirs[f"{key}.datasets"] = [] if value is None else as_datasets(value)
        elif key == "model.source":
            theirs["model.model_name"] = value
        elif (
            (key == "model.compile" and str(value).lower() != "true")
            or key.startswith("data.template_options.")
            or (key in bridge_keys and not is_oumi_key(key))
        ):
            ours[key] = value
        else:
            theirs[key] = value
    return translate(TrainingConfig.from_yaml_and_arg_list(path, theirs), ours, ranks)
