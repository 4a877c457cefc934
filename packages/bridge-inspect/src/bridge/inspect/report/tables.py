"""The page's tables: scores, speed and settings."""

import json
import math
from dataclasses import dataclass
from datetime import timedelta
from statistics import median
from typing import Any

from bridge.inspect.report.run import LoggedRun
from bridge.training.best import VALIDATION_PREFIX

PHASE_SUFFIX = "_seconds"
_LONGEST_TIME = 10**9  # seconds; `timedelta` has a limit


def format_number(value: float) -> str:
    """Four significant digits, with thousands written out."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


@dataclass
class ValidationRow:
    """The scores of one validation of one run."""

    run: LoggedRun
    step: int
    label: str
    scores: dict[str, float]


@dataclass
class Scores:
    """The table of scores: its columns' `names`, and its rows."""

    names: list[str]
    validations: list[ValidationRow]


def label_of(run: LoggedRun, step: int) -> str:
    """How the page speaks of one of a run's validations."""
    label = f"step {step:,}" if step else "before training"
    if run.best and step == run.best.step:
        return f"{label}, best {run.best.metric.removeprefix(VALIDATION_PREFIX)}"
    return label


def _telling_validations(run: LoggedRun) -> list[ValidationRow]:
    """The first, the best and the last."""
    by_step: dict[int, dict[str, float]] = {}
    for metric, values in run.metrics.items():
        if metric.startswith(VALIDATION_PREFIX):
            for step, value in values.items():
                by_step.setdefault(step, {})[metric.removeprefix(VALIDATION_PREFIX)] = value
    telling = {min(by_step, default=None), run.best_step, max(by_step, default=None)}
    return [ValidationRow(run, step, label_of(run, step), by_step[step]) for step in sorted(by_step) if step in telling]


def scores(runs: list[LoggedRun]) -> Scores:
    """The table of each run's first, best and last validation."""
    validations = [validation for run in runs for validation in _telling_validations(run)]
    names = dict.fromkeys(name for validation in validations for name in validation.scores)
    return Scores(list(names), validations)


@dataclass
class Speed:
    """One run's row in the table of speeds."""

    run: LoggedRun
    tokens: float
    time: timedelta
    seconds_per_step: float
    tokens_per_second: float
    phases: dict[str, float]
    """The share of a step's time that each takes."""


def _speed(run: LoggedRun) -> Speed | None:
    seconds = {step: value for step, value in run.metrics.get("seconds", {}).items() if 0 < value < math.inf}
    if not seconds:
        return None
    # The first step compiles, so it says little about the others.
    steady_steps = sorted(seconds)[1:] or list(seconds)

    def steady_total(metric: str) -> float:
        values = run.metrics.get(metric, {})
        return sum(values.get(step, 0) for step in steady_steps)

    steady_seconds = steady_total("seconds")
    phases = [name for name in run.metrics if name.endswith(PHASE_SUFFIX) and not name.startswith(VALIDATION_PREFIX)]
    return Speed(
        run,
        tokens=sum(run.metrics.get("tokens", {}).values()),
        time=timedelta(seconds=round(min(sum(seconds.values()), _LONGEST_TIME))),
        seconds_per_step=median(seconds[step] for step in steady_steps),
        tokens_per_second=steady_total("tokens") / steady_seconds,
        phases={name.removesuffix(PHASE_SUFFIX): steady_total(name) / steady_seconds for name in phases},
    )


def speeds(runs: list[LoggedRun]) -> list[Speed]:
    """A row for each run that has timed a step."""
    return [speed for speed in map(_speed, runs) if speed]


def _shown(value: Any) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _settings(runs: list[LoggedRun]) -> dict[str, list[str]]:
    """Each run's value of each key. Every run has an `output` of its own, which is how the page names it."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output")
    return {key: [_shown(run.settings.get(key)) for run in runs] for key in keys}


def differing_settings(runs: list[LoggedRun]) -> dict[str, list[str]]:
    """The keys in which the runs differ, with each run's value."""
    return {key: values for key, values in _settings(runs).items() if len(set(values)) > 1}


def shared_settings(runs: list[LoggedRun]) -> dict[str, str]:
    """The keys in which all runs agree, with that value."""
    return {key: values[0] for key, values in _settings(runs).items() if len(set(values)) == 1}
