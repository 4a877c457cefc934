"""FSDP and DeepSpeed. Bridge always divides the optimizer's state, and `parallel.shard` divides the weights too."""

from bridge.builders.configs import DeepSpeedParams, FSDPParams, ShardingStrategy, TrainingConfig
from bridge.builders.engine.notes import Translation, changed_fields, refuse

_SHARDED = "weights, gradients and optimizer state are divided over all data-parallel ranks (parallel.shard)"
_NOT_SHARDED = "the optimizer's state is divided over the ranks, as always; parallel.shard=true divides the weights too"
_STAYS_ON_DEVICE = "weights and optimizer state stay on the GPUs; `bridge check --gpu-memory` says whether they fit"
_DEEPSPEED_TWINS = {
    "deepspeed_config_path": "the training section",
    "gradient_clipping": "training.max_grad_norm",
    "gradient_accumulation_steps": "training.gradient_accumulation_steps",
    "train_batch_size": "training.per_device_train_batch_size",
    "train_micro_batch_size_per_gpu": "training.per_device_train_batch_size",
}


def _fsdp(made: Translation, fsdp: FSDPParams) -> None:
    if not fsdp.enable_fsdp:
        made.unused("fsdp.enable_fsdp is false", "fsdp", fsdp)
        return
    if fsdp.sharding_strategy in (ShardingStrategy.FULL_SHARD, ShardingStrategy.HYBRID_SHARD):
        made.sharded_by = "fsdp.enable_fsdp"
    else:
        made.note(f"fsdp.sharding_strategy={fsdp.sharding_strategy.name}", _NOT_SHARDED)
    for name in changed_fields(fsdp):
        if name == "cpu_offload":
            made.unused_key(_STAYS_ON_DEVICE, "fsdp.cpu_offload")
        elif name not in ("enable_fsdp", "sharding_strategy"):
            made.unused_key("Bridge shards each layer, and chooses the rest itself", f"fsdp.{name}")


def _deepspeed(made: Translation, deepspeed: DeepSpeedParams) -> None:
    settings = dict(deepspeed.model_extra or {})
    if not deepspeed.enable_deepspeed:
        for name in settings:
            made.unused_key("deepspeed.enable_deepspeed is false", f"deepspeed.{name}")
        return
    stage = str(settings.pop("zero_stage", 0)).upper().removeprefix("ZERO_")
    if stage not in ("0", "1", "2", "3"):
        refuse("deepspeed.zero_stage", f"it is {stage!r}", "Choose from: ZERO_0, ZERO_1, ZERO_2, ZERO_3")
    if stage == "3":
        made.sharded_by = "deepspeed.zero_stage"
    else:
        made.note("deepspeed.enable_deepspeed", _NOT_SHARDED)
    for name, value in settings.items():
        setting = f"deepspeed.{name}"
        if name in _DEEPSPEED_TWINS and value not in (None, "auto"):
            refuse(setting, "it may change the run, and DeepSpeed is not used", f"Use {_DEEPSPEED_TWINS[name]}")
        made.unused_key(_STAYS_ON_DEVICE if name.startswith("offload_") else "DeepSpeed is not used", setting)


def translate_sharding(made: Translation, config: TrainingConfig) -> None:
    _fsdp(made, config.fsdp)
    _deepspeed(made, config.deepspeed)


def settle_sharding(made: Translation, is_split: bool, asked: bool | None) -> bool:
    """Whether the run is sharded. Bridge's own keys come first: `parallel.shard`, or a model that `is_split`."""
    if made.sharded_by is None:
        return bool(asked)
    if asked is False or (asked is None and is_split):
        made.unused_key("the parallel keys divide the model", made.sharded_by)
        return False
    made.note(made.sharded_by, _SHARDED)
    return True
