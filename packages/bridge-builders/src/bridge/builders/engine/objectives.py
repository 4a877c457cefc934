"""Which of Bridge's objectives each of Oumi's trainers is, and with which settings."""

from typing import Any

from bridge.builders.configs import GkdParams, GoldParams, TrainerType, TrainingParams
from bridge.builders.engine.notes import Translation, changed_fields, refuse

OWN_GENERATION = "replies come from the weights in training, with no vLLM"
NO_CLIPPING = "each step learns once from its own replies, so nothing is clipped"

RENAMED_ARGUMENTS = {
    "dpo": {"beta": "dpo.beta", "max_prompt_length": "oumi.max_prompt_length", "simpo_gamma": "dpo.margin"},
    "kto": {name: f"kto.{name}" for name in ("beta", "desirable_weight", "undesirable_weight")},
    "grpo": {
        "beta": "grpo.beta",
        "reward_weights": "grpo.reward_weights",
        "mask_truncated_completions": "grpo.skip_cut_off",
    },
}
"""By objective, the `trainer_kwargs` that are Bridge's keys under another name."""

_LOSS_TYPES: dict[str, dict[str, str | None]] = {
    "sft": {"nll": None},
    "dpo": {name: name for name in ("sigmoid", "ipo", "simpo", "orpo")},
    "kto": {"kto": None},
    "grpo": {name: name for name in ("dapo", "grpo", "dr_grpo")},
    "distill": {},
}
_TRL_GROUP_SIZE = 8
_TRL_MAX_NEW_TOKENS = 512
_IDLE_TEACHER_OPTIONS = ("dtype", "torch_dtype", "attn_implementation", "device_map", "trust_remote_code")


def translate_loss_type(made: Translation, objective: str, value: Any) -> None:
    known = _LOSS_TYPES[objective]
    name = value[0] if isinstance(value, list) and len(value) == 1 else value
    if not isinstance(name, str) or name not in known:
        refuse(
            "training.trainer_kwargs.loss_type", f"Bridge has no loss {value}", f"Use {' or '.join(known) or 'none'}"
        )
    if known[name]:
        made.keys[f"{objective}.loss"] = known[name]


def translate_reward_scaling(made: Translation, value: Any) -> None:
    scales = {"group": True, "true": True, "none": False, "false": False}.get(str(value).lower())
    if scales is None:
        refuse("training.trainer_kwargs.scale_rewards", f"it is {value!r}", "Use group or none")
    made.keys["grpo.scale_rewards"] = scales


def _grpo(made: Translation, args: TrainingParams) -> None:
    grpo = args.grpo
    if grpo.rollout_function:
        refuse("training.grpo.rollout_function", "Bridge writes each reply itself, in one turn", "Unset it")
    if grpo.repetition_penalty not in (None, 1):
        refuse("training.grpo.repetition_penalty", "replies are drawn from the model as it is", "Set it to 1")
    if grpo.model_init_kwargs:
        refuse("training.grpo.model_init_kwargs", "the model section describes the model", "Use model.model_kwargs")
    made.keys |= {
        "grpo.group_size": grpo.num_generations or _TRL_GROUP_SIZE,
        "grpo.max_new_tokens": grpo.max_completion_length or _TRL_MAX_NEW_TOKENS,
        "grpo.temperature": grpo.temperature,
        "grpo.scale_rewards": True,  # TRL does so under every loss
        "oumi.max_prompt_length": grpo.max_prompt_length,
        "oumi.reward_functions": args.reward_functions or [],
        "oumi.reward_function_kwargs": args.reward_function_kwargs,
    }
    made.unused(OWN_GENERATION, "training.grpo", grpo, "use_vllm vllm_mode vllm_gpu_memory_utilization")
    made.unused(NO_CLIPPING, "training.grpo", grpo, "epsilon")
    made.unused("rewards get every column", "training.grpo", grpo, "remove_unused_columns")
    made.unused("some replies always go to samples.jsonl", "training.grpo", grpo, "log_completions")


def _distill(made: Translation, section: str, params: GkdParams | GoldParams) -> None:
    if params.seq_kd:
        remedy = "Write them with `bridge generate --rows`, and train on those rows"
        refuse(f"{section}.seq_kd", "the teacher writes no replies during a run", remedy)
    made.keys["distill.teacher"] = params.teacher_model_name_or_path
    for name, value in params.teacher_model_init_kwargs.items():
        setting = f"{section}.teacher_model_init_kwargs.{name}"
        if name == "revision":
            made.keys["distill.teacher_revision"] = value
        elif name not in _IDLE_TEACHER_OPTIONS:
            refuse(setting, "the teacher is loaded as it is stored", "Remove it")
        elif value != "auto":
            made.unused_key("the teacher is loaded in the same way as the student", setting)

    # TRL's `beta` runs from the forward KL, through Jensen-Shannon divergences, to the reverse KL.
    made.keys["distill.loss"] = {0: "forward_kl", 1: "reverse_kl"}.get(params.beta, "jsd")  # type: ignore[call-overload]
    if 0 < params.beta < 1:
        made.keys["distill.teacher_share"] = params.beta
    made.keys["distill.on_policy"] = params.lmbda
    made.keys["model.dropout"] = not params.disable_dropout


def _gkd(made: Translation, gkd: GkdParams) -> None:
    _distill(made, "training.gkd", gkd)
    made.keys["distill.max_new_tokens"] = gkd.max_new_tokens
    made.keys["distill.sampling_temperature"] = gkd.temperature  # its loss has none


def _gold(made: Translation, gold: GoldParams) -> None:
    if gold.use_uld_loss:
        reason = "Bridge compares the two models token by token"
        refuse("training.gold.use_uld_loss", reason, "Choose a teacher with the student's tokenizer")
    _distill(made, "training.gold", gold)
    made.keys["distill.max_new_tokens"] = gold.max_completion_length
    made.keys["distill.temperature"] = gold.temperature
    if gold.lmbda and (gold.top_p < 1 or gold.top_k):
        made.note("training.gold.top_p, training.gold.top_k", "the student's replies are drawn from all tokens")
    for name in changed_fields(gold):
        if "vllm" in name or name == "use_transformers_paged":
            made.unused_key(OWN_GENERATION, f"training.gold.{name}")
        elif "uld" in name or name == "teacher_tokenizer_name_or_path":
            made.unused_key("use_uld_loss is false", f"training.gold.{name}")


def translate_objective(made: Translation, args: TrainingParams) -> None:
    trainer = args.trainer_type
    unread = {"reward_functions", "reward_function_kwargs", "grpo", "gkd", "gold", "verl_config_overrides"}
    made.keys["model.dropout"] = trainer.objective not in ("dpo", "kto")  # TRL turns it off for those
    if trainer.objective == "grpo":
        _grpo(made, args)
        unread -= {"reward_functions", "reward_function_kwargs", "grpo"}
    if trainer == TrainerType.VERL_GRPO:
        unread.remove("verl_config_overrides")
    elif trainer == TrainerType.TRL_GKD:
        _gkd(made, args.gkd)
        unread.remove("gkd")
    elif trainer == TrainerType.TRL_GOLD:
        _gold(made, args.gold)
        unread.remove("gold")
    made.unused(f"the trainer is {trainer.name}", "training", args, " ".join(unread))


def choose_task(made: Translation, args: TrainingParams, task: str) -> None:
    """`task` says which kind of model it is. DPO on text has had a task of its own since the first release."""
    objective = args.trainer_type.objective
    is_text_dpo = (task, objective) == ("oumi", "dpo")
    made.keys["task"] = "oumi-dpo" if is_text_dpo else task
    if objective != "sft" and not is_text_dpo:
        made.keys["objective"] = objective
