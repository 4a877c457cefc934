"""The sections of a run's settings that say what a language model learns from, and how its replies are scored."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from bridge.settings import Location, Section

MAX_GROUP_OF_REPLIES = 1024
MAX_NEW_TOKENS = 1 << 20

type ObjectiveName = Literal["sft", "dpo", "kto", "grpo", "distill"]


def split_names(value: Any) -> Any:
    """Splits names at commas. A `pattern:` may hold commas, so it runs to the end of the text."""
    if not isinstance(value, str):
        return value or []
    names, mark, pattern = value.partition("pattern:")
    listed = [name.strip() for name in names.split(",") if name.strip()]
    return [*listed, mark + pattern] if mark else listed


Names = Annotated[list[str], BeforeValidator(split_names)]


def _as_share(value: Any) -> Any:
    return {"true": 1.0, "false": 0.0}.get(str(value).lower(), value)


class DpoConfig(Section):
    """Direct preference optimisation (DPO) and its variants, on pairs of chosen and rejected replies."""

    beta: PositiveFloat = 0.1
    """Higher values keep the model closer to the reference model. For `simpo` it scales the reward, and for `orpo` it
    weights the odds-ratio term."""
    reference: Literal["base", "adapter"] | None = None
    """The reference model when training continues from `lora.adapter`: the `base` model alone (the default), or the
    base with that `adapter` as it was at the start, as in TRL."""
    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    """`sigmoid` is the original DPO loss. The others are IPO, SimPO and ORPO; the last two need no reference model."""
    margin: NonNegativeFloat = 0.5
    """For `simpo`: the target margin between the rewards of the chosen and the rejected reply."""


class KtoConfig(Section):
    """Kahneman-Tversky optimisation (KTO), on single replies that are each labelled as wanted or not."""

    beta: PositiveFloat = 0.1
    """Higher values keep the model closer to the one that it started as."""
    desirable_weight: PositiveFloat = 1.0
    """The loss weight of replies labelled true. Raise it if there are few of them."""
    undesirable_weight: PositiveFloat = 1.0
    """The loss weight of replies labelled false."""


class GrpoConfig(Section):
    """Group relative policy optimisation (GRPO): reinforcement learning from reward functions."""

    rewards: Names = Field(default_factory=list)
    """The reward functions, as a list or joined by commas: `number`, `json`, `exact`, `tool_call`, `pattern:REGEX`, or
    your own as `module:function`."""
    reward_weights: list[float] | None = None
    """A weight for each of `grpo.rewards`, in the same order. Default: 1 each."""
    group_size: int = Field(default=8, ge=2, le=MAX_GROUP_OF_REPLIES)
    """How many replies are sampled for each prompt, up to 1,024. `train.batch_size` counts prompts."""
    max_new_tokens: int = Field(default=256, ge=1, le=MAX_NEW_TOKENS)
    """The longest reply to sample, in tokens."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature. The loss uses the same one."""
    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """What the summed token losses are divided by: all reply tokens of the step (`dapo`), each reply's own length
    (`grpo`), or `grpo.max_new_tokens` (`dr_grpo`)."""
    scale_rewards: bool | None = None
    """Divide each group's advantages by the standard deviation of its rewards. Default: true, except for `dr_grpo`."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL penalty, which keeps the model close to the one that it started as."""
    skip_cut_off: bool = False
    """Do not train on replies that were cut off at `grpo.max_new_tokens`."""

    @property
    def scales_rewards(self) -> bool:
        return self.loss != "dr_grpo" if self.scale_rewards is None else self.scale_rewards


class DistillConfig(Section):
    """Knowledge distillation: the model (the student) learns a teacher's distribution over each next token."""

    teacher: Location | None = None
    """The teacher model: a Hub name or a folder. It must have the same tokenizer as the student."""
    teacher_revision: str | None = None
    """The branch, tag or commit of a teacher on the Hub."""
    on_policy: Annotated[float, BeforeValidator(_as_share), Field(ge=0, le=1)] = 0.0
    """`true` trains on replies that the student writes, and `false` on those in the data. A number is the fraction of
    steps that use the student's."""
    loss: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    """`forward_kl` makes the student cover all that the teacher might say, and `reverse_kl` only what it says most.
    `jsd` (Jensen-Shannon) lies between them."""
    teacher_share: float = Field(default=0.5, gt=0, lt=1)
    """For `jsd`: the teacher's weight in the mixture of the two models, with which each is compared."""
    temperature: PositiveFloat = 1.0
    """The softmax temperature of both models in the loss."""
    sampling_temperature: PositiveFloat | None = None
    """The temperature at which the student writes its replies. Default: `distill.temperature`."""
    max_new_tokens: int = Field(default=256, ge=1, le=MAX_NEW_TOKENS)
    """The longest reply that the student writes, in tokens."""


class EvalConfig(Section):
    """Scores of the replies that the model writes at each validation."""

    metrics: Names = Field(default_factory=list)
    """At each validation, generate replies greedily and score them with these: `exact`, `number`, `json`, `tool_call`,
    `wer`, `pattern:REGEX`, or your own as `module:function`."""
    max_new_tokens: PositiveInt | None = Field(default=None, le=MAX_NEW_TOKENS)
    """The longest such reply, in tokens. Default: the training limit if training generates replies, else 256."""
    samples: NonNegativeInt = 8
    """How many of each validation's replies are written to `samples.jsonl` in the run folder."""
