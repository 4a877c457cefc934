"""What a run's folder says about it. Only files are read, so neither the model nor its package has to be here."""

import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bridge.errors import CheckpointError
from bridge.inspect import failure, history
from bridge.inspect.failure import NonFiniteOrigin
from bridge.training.best import Best
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.overrides import read_mapping

type Values = dict[int, float]
"""One metric, by step."""

# Apart on light and dark backgrounds, and for most kinds of colour blindness.
_COLOURS = ("#2f7fc1", "#e08a00", "#00a07a", "#cc6fb0", "#d5502a", "#56b4e9", "#8f7ee0", "#9a9a2e")
_GOLDEN_ANGLE = 137.5


@dataclass
class LoggedRun:
    """A run's settings, metrics and outcome, as read from its folder."""

    number: int
    """Its place on the page, from 0."""
    name: str
    folder: RunFolder
    settings: dict[str, Any]
    """By dotted key."""
    metrics: dict[str, Values]
    last_step: int
    best: Best | None
    """The step that `bridge export --best` takes."""
    failure: NonFiniteOrigin | None
    """Set if a non-finite value ended the run."""

    @property
    def colour(self) -> str:
        if self.number < len(_COLOURS):
            return _COLOURS[self.number]
        return f"hsl({self.number * _GOLDEN_ANGLE % 360:.0f} 55% 50%)"

    @property
    def best_step(self) -> int | None:
        return self.best.step if self.best else None


def _dotted(values: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _read_settings(folder: RunFolder) -> dict[str, Any]:
    values = read_mapping(folder.config)
    if not isinstance(values, dict):
        raise CheckpointError(f"{folder.config} is damaged: it should hold sections such as model and data.")
    return dict(_dotted(values))


def _logged_steps(folder: RunFolder) -> Iterator[dict[str, Any]]:
    """The validation before training is step 0."""
    baseline = folder.path / "baseline.json"
    if baseline.is_file():
        try:
            yield {**json.loads(baseline.read_bytes()), "step": 0}
        except (OSError, ValueError, TypeError, RecursionError):
            raise CheckpointError(f"{baseline} is damaged. Remove it.") from None
    for _, entry in history.read_lines(folder.metrics):
        yield entry


def _read_metrics(folder: RunFolder) -> dict[str, Values]:
    metrics: dict[str, Values] = {}
    for entry in _logged_steps(folder):
        for name, value in entry.items():
            # A callback may log text too, which has no curve.
            if name != "step" and isinstance(value, int | float):
                is_too_large = abs(value) > sys.float_info.max
                metrics.setdefault(name, {})[entry["step"]] = math.inf if is_too_large else float(value)
    return metrics


def _read_best(folder: RunFolder) -> Best | None:
    steps = folder.saved_steps()
    if not steps:
        return None
    # Opening it as a `Checkpoint` would import torch, and take longer than the whole page.
    path = folder.checkpoint(steps[-1]) / "state.json"
    try:
        described = json.loads(path.read_bytes())
        return Best(**described["best"]) if "best" in described else None
    except FileNotFoundError:  # a run that goes on has just replaced this checkpoint
        return None
    except (OSError, ValueError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged ({error}).") from None


def _read_failure(folder: RunFolder, last_step: int) -> NonFiniteOrigin | None:
    path = folder.inspection / failure.FILE
    if not path.is_file():
        return None
    found = NonFiniteOrigin.read(path)
    has_been_resumed = found.step != last_step + 1
    return None if has_been_resumed else found


def _read_run(number: int, name: str, folder: RunFolder) -> LoggedRun:
    if not (folder.config.is_file() and folder.metrics.is_file()):
        raise CheckpointError(f"{folder.path} has not taken a step yet.")
    metrics = _read_metrics(folder)
    last_step = max((max(values) for values in metrics.values()), default=0)
    settings = _read_settings(folder)
    return LoggedRun(
        number, name, folder, settings, metrics, last_step, _read_best(folder), _read_failure(folder, last_step)
    )


def read_runs(paths: Sequence[str | Path]) -> list[LoggedRun]:
    """Reads run folders. Each run is named by the part of its path that tells it from the others."""
    if not paths:
        raise CheckpointError("Give at least one run folder.")
    folders = {folder.path.resolve(): folder for folder in map(RunFolder.existing, paths)}
    common = os.path.commonpath([path.parent for path in folders])
    return [
        _read_run(number, str(path.relative_to(common)), folder)
        for number, (path, folder) in enumerate(folders.items())
    ]
