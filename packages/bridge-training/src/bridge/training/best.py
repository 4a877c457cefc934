"""A run's best validation so far. Each checkpoint holds this record, so a resumed run counts on from it."""

import math
from dataclasses import dataclass, replace
from typing import Self

from bridge.errors import ConfigError
from bridge.training.config import ConfigContainer

VALIDATION_PREFIX = "val_"
BASELINE_FILE = "baseline.json"
"""In a run folder: the validation at step 0."""
_ERROR_MEASURES = {"loss", "perplexity", "error", "wer", "cer", "mse", "mae", "rmse"}


@dataclass(frozen=True)
class Best:
    """The best value that one validation metric has had, and the step that gave it."""

    metric: str
    """Its name in `metrics.jsonl`."""
    lower_is_better: bool
    step: int | None = None
    """None until the metric has had a finite value."""
    value: float | None = None
    validations_since: int = 0

    def after(self, step: int, value: float) -> Self:
        """The record once another validation has given `value`. Of equal values, the earlier stays the best."""
        if self._is_gain(value):
            return replace(self, step=step, value=value, validations_since=0)
        return replace(self, validations_since=self.validations_since + 1)

    def _is_gain(self, value: float) -> bool:
        if not math.isfinite(value):
            return False
        if self.value is None:
            return True
        return value < self.value if self.lower_is_better else value > self.value

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.validations_since >= patience

    def describe(self) -> str:
        if self.step is None:
            return f"{self.metric} has had no finite value"
        return f"The best {self.metric} is {self.value:.4f}, at step {self.step}"


def measures_errors(metric: str) -> bool:
    """Whether a metric's name says that lower values are better."""
    return not _ERROR_MEASURES.isdisjoint(metric.lower().split("_"))


def starting_record(config: ConfigContainer, saved: Best | None = None) -> Best | None:
    """The record that a run starts with: its checkpoint's, unless the config names another metric, or None."""
    usual = "reward" if config.objective == "grpo" else "loss"
    name = config.checkpoint.best or (usual if config.train.patience else None)
    if name is None:
        return saved
    metric = VALIDATION_PREFIX + name.removeprefix(VALIDATION_PREFIX)
    lower_is_better = config.checkpoint.lower_is_better
    if lower_is_better is None:
        lower_is_better = measures_errors(metric)
    if saved and (saved.metric, saved.lower_is_better) == (metric, lower_is_better):
        return saved
    return Best(metric, lower_is_better)


def require_validation(config: ConfigContainer) -> None:
    """Refuses settings that need validations in a run that has none."""
    if config.validates:
        return
    if config.eval.metrics:
        raise ConfigError(
            "eval.metrics scores validation rows, and this run has none. "
            "It needs train.validate_every, and data.validation or data.validation_share."
        )
    if starting_record(config) is None:
        return
    key = "checkpoint.best" if config.checkpoint.best else "train.patience"
    raise ConfigError(
        f"{key} compares validations, and this run has none. "
        "It needs train.validate_every, and data.validation or data.validation_share."
    )
