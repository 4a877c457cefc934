"""`VERL_GRPO`: verl's settings, on Bridge's GRPO.

verl samples replies for `train_batch_size` prompts, and then takes an optimizer step for each `ppo_mini_batch_size` of
them. Bridge samples anew for each optimizer step. So one of verl's steps becomes several, with the same prompts and
updates in all.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from bridge.builders.configs import TrainingParams
from bridge.builders.engine.notes import Translation, refuse
from bridge.builders.engine.objectives import NO_CLIPPING

_SECTION = "training.verl_config_overrides"
_ACTOR = "actor_rollout_ref.actor"
_SET_BY_VERL = (
    "per_device_train_batch_size gradient_accumulation_steps optimizer lr_scheduler_type lr_scheduler_kwargs "
    "warmup_ratio warmup_steps weight_decay max_grad_norm adam_beta1 adam_beta2 adam_epsilon"
)
_ONLY_VALUES = {
    "algorithm.adv_estimator": "grpo",
    "algorithm.use_kl_in_reward": False,
    f"{_ACTOR}.kl_loss_type": "low_var_kl",
    f"{_ACTOR}.entropy_coeff": 0,
    f"{_ACTOR}.ppo_epochs": 1,
    "actor_rollout_ref.rollout.top_p": 1,
    "actor_rollout_ref.rollout.top_k": -1,
    "actor_rollout_ref.rollout.multi_turn.enable": False,
    "data.truncation": "error",
    "trainer.critic_warmup": 0,
}
"""What Bridge always does."""
_LOSSES = {"token-mean": "dapo", "seq-mean-token-mean": "grpo", "seq-mean-token-sum-norm": "dr_grpo"}
_ABOUT_MACHINES = re.compile(
    r"^(trainer|reward\.num_workers|actor_rollout_ref\.(ref|rollout))\b|kl_ctrl|low_std_threshold|micro_batch|offload"
    r"|fsdp_config|dynamic_bsz|remove_padding|chunking|val_batch_size|_workers|attn_implementation|external_lib"
    r"|image_key"
)


def _dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


class _Overrides:
    """Remembers which have not been read yet."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.unread = dict(_dotted(values))

    def take(self, key: str, default: Any) -> Any:
        value = self.unread.pop(key, None)
        return default if value is None else value

    def count(self, key: str, default: int, least: int = 1) -> int:
        value = self.take(key, default)
        if type(value) is not int or value < least:
            refuse(f"{_SECTION}.{key}", f"it is {value!r}", f"Give a whole number from {least}")
        return value


def _batches(made: Translation, overrides: _Overrides) -> int:
    """Returns how many of Bridge's steps one of verl's is."""
    sampled = overrides.count("data.train_batch_size", 1024)
    per_update = overrides.count(f"{_ACTOR}.ppo_mini_batch_size", min(256, sampled))
    if sampled % per_update:
        reason = f"it does not divide data.train_batch_size, which is {sampled}"
        refuse(f"{_SECTION}.{_ACTOR}.ppo_mini_batch_size", reason, "Change one of them")
    made.keys["train.batch_size"] = per_update
    updates = sampled // per_update
    if updates > 1:
        made.note(
            f"{_SECTION}.data.train_batch_size",
            f"each of verl's steps becomes {updates}, of {per_update} prompts, and each samples its own replies",
        )
    for section, key in (("train", "steps"), ("checkpoint", "every")):
        if made.keys[section].get(key):
            made.keys[section][key] *= updates
    if made.keys["train.validate_every"]:
        made.keys["train.validate_every"] *= updates
    return updates


def _optimizer(made: Translation, args: TrainingParams, overrides: _Overrides, updates: int) -> None:
    made.unused("verl has settings of its own for that", "training", args, _SET_BY_VERL)
    lr = overrides.take(f"{_ACTOR}.optim.lr", args.learning_rate)
    floor = overrides.take(f"{_ACTOR}.optim.min_lr_ratio", 0)
    try:
        min_lr = float(floor) * float(lr)
    except (TypeError, ValueError):
        refuse(f"{_SECTION}.{_ACTOR}.optim", "lr or min_lr_ratio is no number", "Give numbers")
    made.keys["optimizer"] = {
        "lr": lr,
        "min_lr": min_lr,
        "schedule": overrides.take(f"{_ACTOR}.optim.lr_scheduler_type", "constant"),
        "warmup_steps": max(overrides.count(f"{_ACTOR}.optim.lr_warmup_steps", 0, least=-1), 0) * updates,
        "warmup_share": overrides.take(f"{_ACTOR}.optim.lr_warmup_steps_ratio", 0),
        "weight_decay": overrides.take(f"{_ACTOR}.optim.weight_decay", 0.01),
        "clip": overrides.take(f"{_ACTOR}.grad_clip", 1.0),
    }


def _objective(made: Translation, args: TrainingParams, overrides: _Overrides) -> None:
    aggregation = overrides.take(f"{_ACTOR}.loss_agg_mode", "token-mean")
    if str(aggregation) not in _LOSSES:
        refuse(f"{_SECTION}.{_ACTOR}.loss_agg_mode", f"it is {aggregation!r}", f"Choose from: {', '.join(_LOSSES)}")
    kl_weight = overrides.take(f"{_ACTOR}.kl_loss_coef", 0.001)
    made.keys |= {
        "grpo.loss": _LOSSES[aggregation],
        "grpo.beta": kl_weight if overrides.take(f"{_ACTOR}.use_kl_loss", False) else 0.0,
        "grpo.scale_rewards": overrides.take("algorithm.norm_adv_by_std_in_grpo", True),
        "grpo.group_size": overrides.count("actor_rollout_ref.rollout.n", args.grpo.num_generations or 1, least=2),
        "grpo.max_new_tokens": overrides.take("data.max_response_length", made.keys["grpo.max_new_tokens"]),
        "grpo.temperature": overrides.take("actor_rollout_ref.rollout.temperature", args.grpo.temperature),
    }


def _prompts(made: Translation, overrides: _Overrides) -> None:
    made.last_keys["data.max_length"] = overrides.count("data.max_prompt_length", 512)
    if overrides.take("data.filter_overlong_prompts", False):
        made.note(
            f"{_SECTION}.data.filter_overlong_prompts",
            "a prompt that is too long is a bad row; dataset_kwargs.max_bad_rows skips that many",
        )
    for key in [key for key in overrides.unread if key.startswith("data.apply_chat_template_kwargs.")]:
        made.last_keys[f"data.template_options.{key.rpartition('.')[2]}"] = overrides.unread.pop(key)


def translate_verl(made: Translation, args: TrainingParams) -> None:
    """Comes after the rest of the `training` section, and overrules it."""
    overrides = _Overrides(args.verl_config_overrides)
    updates = _batches(made, overrides)
    _optimizer(made, args, overrides, updates)
    _objective(made, args, overrides)
    _prompts(made, overrides)
    for key, value in overrides.unread.items():
        setting = f"{_SECTION}.{key}"
        if key in _ONLY_VALUES:
            if value != _ONLY_VALUES[key]:
                refuse(setting, f"it is {value!r}", f"Bridge's GRPO has only {_ONLY_VALUES[key]}")
        elif key.startswith("trainer.total_") or key in ("trainer.save_freq", "trainer.test_freq"):
            refuse(setting, "the training section counts the steps", "Set max_steps, save_steps or eval_steps there")
        elif "clip_ratio" in key:
            made.unused_key(NO_CLIPPING, setting)
        elif _ABOUT_MACHINES.search(key):
            made.unused_key("Bridge places, batches and logs the run itself", setting)
        else:
            refuse(setting, "it may change what is learnt, and Bridge has no such setting", "Remove it")
