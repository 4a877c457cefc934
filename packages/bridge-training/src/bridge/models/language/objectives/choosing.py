"""The objective that a config names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bridge.errors import ConfigError
from bridge.models.language.objectives.base import Objective
from bridge.models.language.objectives.cross_entropy import CrossEntropy
from bridge.models.language.objectives.distill import Distill
from bridge.models.language.objectives.dpo import Dpo
from bridge.models.language.objectives.grpo import Grpo
from bridge.models.language.objectives.kto import Kto

if TYPE_CHECKING:
    from bridge.models.language.task import LanguageTask

OBJECTIVES: dict[str, type[Objective]] = {"sft": CrossEntropy, "dpo": Dpo, "kto": Kto, "grpo": Grpo, "distill": Distill}


def require_used_settings(task: LanguageTask) -> None:
    """Refuses settings of another objective than the run's. `dpo` keys pass, since the released recipes accept them."""
    config = task.config
    chosen = task.objective_name
    for section in ("kto", "grpo", "distill"):
        changed = getattr(config, section).model_dump(exclude_defaults=True)
        if changed and section != chosen:
            raise ConfigError(
                f"{section}.{min(changed)} is set, but this run's objective is {chosen}. Add objective={section}."
            )
    if task.given_rewards and chosen != "grpo":
        raise ConfigError(f"Rewards are given, but this run's objective is {chosen}. Start from the grpo recipe.")
    if (config.train.loss or task.given_loss) and chosen != "sft":
        raise ConfigError(f"train.loss takes the place of cross entropy, which objective={chosen} does not use.")
    if task.scorers and task.given_metrics and not (config.validates or task.answers_prompts):
        raise ConfigError("The metrics score validation rows, and this run has none.")
