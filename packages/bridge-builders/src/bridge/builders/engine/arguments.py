"""Translates the `training` section, which is all that a trainer is given."""

import os

from bridge.builders.configs import SchedulerType, TrainerType, TrainingParams
from bridge.builders.engine.notes import Translation, refuse
from bridge.builders.engine.objectives import (
    NO_CLIPPING,
    OWN_GENERATION,
    RENAMED_ARGUMENTS,
    translate_loss_type,
    translate_objective,
    translate_reward_scaling,
)
from bridge.builders.engine.verl import translate_verl
from bridge.builders.errors import UnsupportedError
from bridge.builders.optimizers import ADAMW_NAMES, BITSANDBYTES_NAMES, optimizer_name
from bridge.errors import did_you_mean
from bridge.settings import user_path
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.runtime import hardware

OWN_LOADING = "Bridge reads, batches and places everything itself"
_SCHEDULES = {
    SchedulerType.LINEAR: ("linear", ()),
    SchedulerType.CONSTANT: ("constant", ()),
    SchedulerType.COSINE: ("cosine", ("num_cycles",)),
    SchedulerType.COSINE_WITH_RESTARTS: ("cosine_restarts", ("num_cycles",)),
    SchedulerType.COSINE_WITH_MIN_LR: ("cosine", ("num_cycles", "min_lr", "min_lr_rate")),
}
SFT_ARGUMENTS = ("assistant_only_loss", "completion_only_loss", "packing", "dataset_text_field")
_BEST_ARGUMENTS = {"metric_for_best_model": str, "greater_is_better": bool, "load_best_model_at_end": bool}
_READ_ELSEWHERE = ("bridge", "max_length", "max_seq_length", *_BEST_ARGUMENTS)
_LOADING_ARGUMENTS = ("remove_unused_columns", "dataset_kwargs", "dataset_num_proc", "disable_tqdm", "padding_free")


def require_supported(trainer_type: TrainerType | str) -> TrainerType:
    name = str(getattr(trainer_type, "name", trainer_type)).upper()
    if name not in TrainerType.__members__:
        known = ", ".join(TrainerType.__members__)
        raise UnsupportedError(f"training.trainer_type: Bridge has no {name} trainer. It has: {known}.")
    return TrainerType[name]


def translate_precision(made: Translation, setting: str, dtype: str) -> None:
    """Unset, `model.precision` is bf16 wherever that is fast."""
    made.keys["model.precision"] = "fp32" if dtype in ("float32", "float64") else None
    if dtype == "float64":
        made.note(setting, "training is in fp32, Bridge's widest precision")
    elif dtype != "float32" and not hardware.is_fast_at_bf16():
        made.note(setting, "training is in fp32, since this processor has no bf16 instructions")
    elif dtype in ("float16", "auto"):
        made.note(setting, "training is in bf16 with fp32 master weights, which needs no loss scaling")


def _optimizer(made: Translation, args: TrainingParams) -> None:
    name = optimizer_name(args)
    if name in BITSANDBYTES_NAMES:
        made.note("training.optimizer", f"{name} becomes fp32 AdamW, whose state is divided among the ranks")
    elif name == "adam" and args.weight_decay:
        refuse("training.optimizer", "Bridge's weight decay is decoupled, and adam's is not", "Use adamw_torch")
    elif name not in ("adam", *ADAMW_NAMES):
        alternative = "Use adamw_torch, or build_optimizer in a loop of your own"
        refuse("training.optimizer", f"Bridge's loop runs AdamW, not {name}", alternative)
    made.unused("the optimizer is AdamW", "training", args, "sgd_momentum")
    made.keys["optimizer"] = {
        "lr": args.learning_rate,
        "weight_decay": args.weight_decay,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "clip": args.max_grad_norm or None,
    }


def _schedule(made: Translation, args: TrainingParams) -> None:
    kind = args.lr_scheduler_type.lower().replace("constant_with_warmup", "constant")
    options = args.lr_scheduler_kwargs
    if kind not in _SCHEDULES:
        refuse("training.lr_scheduler_type", f"there is no schedule {kind}", f"Choose from: {', '.join(_SCHEDULES)}")
    schedule, known = _SCHEDULES[SchedulerType(kind)]
    for name, value in options.items():
        if name not in known:
            made.unused_key(f"the schedule is {kind}", f"training.lr_scheduler_kwargs.{name}")
        elif type(value) not in (int, float):
            refuse(f"training.lr_scheduler_kwargs.{name}", f"it is {value!r}", "Give a number")
    used = {name: options[name] for name in known if name in options}
    if "min_lr" in known and ("min_lr" in used) == ("min_lr_rate" in used):
        refuse("training.lr_scheduler_kwargs", f"{kind} needs one floor", "Give min_lr or min_lr_rate")
    made.keys["optimizer"] |= {
        "schedule": schedule,
        "cycles": used.get("num_cycles"),
        "min_lr": used.get("min_lr", used.get("min_lr_rate", 0) * args.learning_rate),
        "warmup_steps": args.warmup_steps or 0,
        "warmup_share": args.warmup_ratio or 0,
        "warmup_from_zero": True,
    }


def _saving(made: Translation, args: TrainingParams) -> None:
    made.keys |= {
        "output": args.output_dir or None,
        "checkpoint": {"every": args.save_steps or None, "keep": args.trainer_kwargs.get("save_total_limit")},
    }
    made.keep(args, "save_final_model save_epoch")
    if args.save_steps:
        made.unused("training.save_steps is not 0", "training", args, "save_epoch")
    if args.resume_from_checkpoint:
        require_latest_checkpoint(args.output_dir, args.resume_from_checkpoint)


def require_latest_checkpoint(output: str, wanted: str) -> None:
    folder = RunFolder(output)
    latest = [path.resolve() for step in folder.saved_steps()[-1:] for path in (folder.path, folder.checkpoint(step))]
    if user_path(wanted).resolve() not in latest:
        refuse(
            "training.resume_from_checkpoint",
            f"a run continues from the latest checkpoint that Bridge wrote in output_dir, and {wanted} is not that",
            "To start from other weights, give them as model.model_name",
        )


def _reporting(made: Translation, args: TrainingParams, validates: bool) -> None:
    if args.enable_mlflow:
        refuse("training.enable_mlflow", "Bridge does not log to MLflow", "Use enable_tensorboard or enable_wandb")
    made.keys["logging"] = {"tensorboard": args.enable_tensorboard, "wandb_name": args.run_name}
    made.keys["logging"]["wandb_project"] = os.environ.get("WANDB_PROJECT", "oumi") if args.enable_wandb else None
    made.keep(args, "logging_steps logging_strategy logging_first_step include_performance_metrics log_model_summary")
    made.unused("BRIDGE_VERBOSE=1 is what shows more", "training", args, "log_level dep_log_level")
    made.unused("`bridge check` shows rows", "training", args, "log_examples")
    made.unused("all logs are in output_dir", "training", args, "logging_dir telemetry")
    made.unused("MFU is counted in one way", "training", args, "include_alternative_mfu_metrics")
    made.keys["train.validate_every"] = (args.eval_steps or None) if args.eval_strategy == "steps" else None
    made.keys["oumi.eval_epoch"] = args.eval_strategy == "epoch"
    if validates and args.eval_strategy != "no":
        made.keep(args, "metrics_function")
        return
    if validates:
        made.unused_key("training.eval_strategy is no", "the validation data")
    reason = "nothing is validated without both validation data and an eval_strategy"
    made.unused(reason, "training", args, "eval_strategy eval_steps metrics_function")


def _profiling(made: Translation, args: TrainingParams) -> None:
    profiler = args.profiler
    if not (profiler.enable_cpu_profiling or profiler.enable_cuda_profiling):
        made.unused("profiling is not enabled", "training", args, "profiler")
        return
    schedule = profiler.schedule
    first = schedule.skip_first + schedule.wait + schedule.warmup + 1
    last = first + schedule.active - 1
    made.keys["logging"]["trace_steps"] = list(range(first, last + 1))
    made.note("training.profiler", f"steps {first} to {last} are traced into output_dir/traces, with Bridge's options")


def _best_model(made: Translation, args: TrainingParams, validates: bool) -> None:
    given = {name: value for name, value in args.trainer_kwargs.items() if name in _BEST_ARGUMENTS}
    for name, value in given.items():
        kind = _BEST_ARGUMENTS[name]
        if value is not None and not isinstance(value, kind):
            remedy = "Give true or false" if kind is bool else "Give a name, such as eval_loss"
            refuse(f"training.trainer_kwargs.{name}", f"it is {value!r}", remedy)
    if args.metric_for_best_model and validates and args.eval_strategy != "no":
        made.keys["checkpoint"]["best"] = args.metric_for_best_model.removeprefix("eval_")
        made.keys["checkpoint"]["lower_is_better"] = not args.greater_is_better
        made.keys["oumi.load_best_model_at_end"] = bool(args.load_best_model_at_end)
        return
    reason = "nothing is validated" if args.metric_for_best_model else "there is no metric_for_best_model"
    for name in filter(given.get, given):
        made.unused_key(reason, f"training.trainer_kwargs.{name}")


def _idle_arguments(args: TrainingParams) -> dict[str, str]:
    """With the reason why each has no effect."""
    idle = dict.fromkeys(_LOADING_ARGUMENTS, OWN_LOADING)
    if args.trainer_type.objective == "grpo":
        idle |= dict.fromkeys(("epsilon_high", "delta"), NO_CLIPPING)
        idle |= {name: OWN_GENERATION for name in args.trainer_kwargs if name.startswith("vllm_")}
    return idle


def _trainer_arguments(made: Translation, args: TrainingParams) -> None:
    objective = args.trainer_type.objective
    renamed = RENAMED_ARGUMENTS.get(objective, {})
    idle = _idle_arguments(args)
    own = {"sft": SFT_ARGUMENTS, "grpo": ("scale_rewards", "shuffle_dataset")}.get(objective, ())
    known = [*own, *renamed, *idle, *_READ_ELSEWHERE, "save_total_limit", "train_sampling_strategy", "loss_type"]
    for name, value in args.trainer_kwargs.items():
        setting = f"training.trainer_kwargs.{name}"
        if name not in known:
            refuse(setting, f"Bridge's {args.trainer_type.name} has no such argument", did_you_mean(name, known)[:-1])
        elif name in renamed:
            made.keys[renamed[name]] = value
        elif name in idle:
            made.unused_key(idle[name], setting)
        elif name == "loss_type":
            translate_loss_type(made, objective, value)
        elif name == "scale_rewards":
            translate_reward_scaling(made, value)
        elif name == "shuffle_dataset":
            made.keys["data.shuffle"] = value
        elif name == "train_sampling_strategy":
            if value not in ("random", "sequential"):
                refuse(setting, f"Bridge has no order {value}, and pads nothing", "Use random or sequential")
            made.keys["data.shuffle"] = value == "random"
        elif name == "bridge" and not isinstance(value, dict):
            refuse(setting, "it is no mapping", "Write Bridge's keys and their values, as in {parallel.tensor: 2}")


def translate_arguments(made: Translation, args: TrainingParams, validates: bool) -> None:
    args.finalize_and_validate()
    length = {"steps": args.max_steps} if args.max_steps > 0 else {"epochs": args.num_train_epochs}
    made.keys |= {
        "train": {"seed": args.seed, **length},
        "model.recompute": args.enable_gradient_checkpointing or "auto",
        "model.compile": args.compile or "auto",
        "data.workers": None if args.dataloader_num_workers in (0, "auto") else args.dataloader_num_workers,
    }
    made.keep(args, "data_seed empty_device_cache_steps")
    made.keys["oumi.use_deterministic"] = args.use_deterministic or args.full_determinism
    loading = "dataloader_prefetch_factor dataloader_main_process_only dataloader_persistent_workers"
    batching = "per_device_eval_batch_size ddp_find_unused_parameters gradient_checkpointing_kwargs"
    made.unused(OWN_LOADING, "training", args, f"{loading} {batching}")
    made.unused("Bridge watches its ranks itself", "training", args, "nccl_default_timeout_minutes")
    _optimizer(made, args)
    _schedule(made, args)
    _saving(made, args)
    _reporting(made, args, validates)
    _profiling(made, args)
    _best_model(made, args, validates)
    translate_objective(made, args)
    _trainer_arguments(made, args)
    if args.trainer_type == TrainerType.VERL_GRPO:
        translate_verl(made, args)
