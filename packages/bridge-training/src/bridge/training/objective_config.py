"""The sections of a run's settings that say what a language model learns from, and how its replies are scored."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from bridge.settings import Location, Section

MAX_GROUP_OF_REPLIES = 1024
MAX_NEW_TOKENS = 1 << 20

type ObjectiveName = Literal["sft", "dpo", "kto", "grpo", "distill"]


def split_names(value: Any) -> Any:
    """A pattern may hold commas, so it runs to the end of the text."""
    if not isinstance(value, str):
        return value or []
    names, mark, pattern = value.partition("pattern:")
    listed = [name.strip() for name in names.split(",") if name.strip()]
    return [*listed, mark + pattern] if mark else listed


Names = Annotated[list[str], BeforeValidator(split_names)]


def _as_share(value: Any) -> Any:
    return {"true": 1.0, "false": 0.0}.get(str(value).lower(), value)


class DpoConfig(Section):
    beta: PositiveFloat = 0.1
    """How strongly the model is held to its reference; for `simpo` the scale of its reward, for `orpo` its weight."""
    reference: Literal["base", "adapter"] | None = None
    """With `lora.adapter`: the source alone, which is the default, or with that adapter as it starts, as in TRL."""
    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    """`sigmoid` is DPO's own. `simpo` and `orpo` need no reference model."""
    margin: NonNegativeFloat = 0.5
    """For `simpo`: the lead that the chosen reply's reward should have."""


class KtoConfig(Section):
    beta: PositiveFloat = 0.1
    """How strongly the model is held to the one that it starts as."""
    desirable_weight: PositiveFloat = 1.0
    """Of the replies labelled true. Raise it where they are few."""
    undesirable_weight: PositiveFloat = 1.0
    """Of those labelled false."""


class GrpoConfig(Section):
    rewards: Names = Field(default_factory=list)
    """`number`, `json`, `exact`, `tool_call`, `pattern:REGEX` or `module:function`, as a list or joined by commas."""
    reward_weights: list[float] | None = None
    """One for each reward; unset, all 1."""
    group_size: int = Field(default=8, ge=2, le=MAX_GROUP_OF_REPLIES)
    """Replies to each prompt, up to 1,024. `train.batch_size` counts prompts."""
    max_new_tokens: int = Field(default=256, ge=1, le=MAX_NEW_TOKENS)
    """A reply is cut off here."""
    temperature: PositiveFloat = 1.0
    """For sampling, and for the loss."""
    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """Divide by all the step's tokens, by each reply's own length, or by `max_new_tokens`."""
    scale_rewards: bool | None = None
    """Divide a group's advantages by the spread of its rewards; unset, true except for `dr_grpo`."""
    beta: NonNegativeFloat = 0.0
    """The weight of a KL term that holds the model to the one that it starts as."""
    skip_cut_off: bool = False
    """Leave replies that were cut off out of the loss."""

    @property
    def scales_rewards(self) -> bool:
        return self.loss != "dr_grpo" if self.scale_rewards is None else self.scale_rewards


class DistillConfig(Section):
    teacher: Location | None = None
    """A Hub name or a folder, with the student's tokenizer."""
    teacher_revision: str | None = None
    """A Hub branch, tag or commit."""
    on_policy: Annotated[float, BeforeValidator(_as_share), Field(ge=0, le=1)] = 0.0
    """`true` learns on the student's own replies, `false` on the rows'; a number is the share of steps on its own."""
    loss: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    """The forward KL covers all that the teacher might say, and the reverse one keeps to what it says most."""
    teacher_share: float = Field(default=0.5, gt=0, lt=1)
    """For `jsd`: the teacher's part in the mixture that both models are compared with."""
    temperature: PositiveFloat = 1.0
    """Of both distributions."""
    sampling_temperature: PositiveFloat | None = None
    """For the student's own replies; unset, `temperature`."""
    max_new_tokens: int = Field(default=256, ge=1, le=MAX_NEW_TOKENS)
    """The student's reply is cut off here."""


class EvalConfig(Section):
    metrics: Names = Field(default_factory=list)
    """Scores of greedy replies: `exact`, `number`, `json`, `tool_call`, `wer`, `pattern:REGEX` or `module:function`."""
    max_new_tokens: PositiveInt | None = Field(default=None, le=MAX_NEW_TOKENS)
    """A reply is cut off here; unset, 256, or as in training where that generates."""
    samples: NonNegativeInt = 8
    """How many of each validation's replies go to `samples.jsonl`."""
