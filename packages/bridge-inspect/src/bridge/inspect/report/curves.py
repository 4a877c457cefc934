"""A chart for every logged metric, with a line for each run's training and one for its validations."""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from bridge.inspect.report.axes import Axis
from bridge.inspect.report.run import LoggedRun, Values
from bridge.inspect.report.tables import PHASE_SUFFIX
from bridge.training.best import VALIDATION_PREFIX

MAX_POINTS = 120
_LARGEST_DRAWN = 1e300  # so that sums and differences of values stay finite
_SPEED = "tokens_per_second"
_TITLES = {
    "loss": "Loss",
    "reward": "Reward",
    "reward_std": "Spread of rewards in a group",
    "reply_length": "Reply length in tokens",
    "cut_off": "Share of replies cut off",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    _SPEED: "Tokens per second",
}
_FIRST = ("reward", "loss")
_LAST = ("grad_norm", "lr", _SPEED)
_COUNTS = ("tokens", "label_tokens", "seconds")


@dataclass
class Point:
    """One step, or a stretch of steps in a long run. The band from `low` to `high` keeps a spike visible."""

    first_step: int
    last_step: int
    mean: float
    low: float
    high: float

    @property
    def step(self) -> float:
        return (self.first_step + self.last_step) / 2


@dataclass
class Line:
    """One metric of one run, in training or in validation."""

    run: LoggedRun
    is_validation: bool
    points: dict[int, Point]
    """By the number of the stretch, which is the same for every line of a chart."""
    best: tuple[int, float] | None
    non_finite_steps: list[int]


@dataclass
class Probe:
    """A strip of the chart. Pointing at it shows the values there."""

    left: float
    right: float
    readings: list[tuple[Line, Point]]


@dataclass
class Chart:
    """One metric's lines, for all runs."""

    metric: str
    title: str
    x: Axis
    y: Axis
    lines: list[Line]
    probes: list[Probe]


def _drawable_metrics(run: LoggedRun) -> dict[str, Values]:
    metrics = {
        name: values for name, values in run.metrics.items() if name not in _COUNTS and not name.endswith(PHASE_SUFFIX)
    }
    tokens = run.metrics.get("tokens", {})
    seconds = run.metrics.get("seconds", {})
    metrics[_SPEED] = {step: tokens[step] / seconds[step] for step in tokens if seconds.get(step)}
    return {name: values for name, values in metrics.items() if values}


def _line(run: LoggedRun, metric: str, values: Values, stretch: int) -> Line:
    finite = {step: values[step] for step in sorted(values) if abs(values[step]) < _LARGEST_DRAWN}
    stretches: dict[int, list[int]] = {}
    for step in finite:
        stretches.setdefault(math.ceil(step / stretch), []).append(step)
    points = {}
    for number, steps in stretches.items():
        inside = [finite[step] for step in steps]
        points[number] = Point(steps[0], steps[-1], fmean(inside), min(inside), max(inside))

    best = None
    if run.best and run.best.metric == metric and run.best.step in finite:
        best = (run.best.step, finite[run.best.step])
    return Line(run, metric.startswith(VALIDATION_PREFIX), points, best, sorted(values.keys() - finite.keys()))


def _probes(lines: list[Line], x: Axis) -> list[Probe]:
    """Each reaches halfway to its neighbours, so that the nearest values are shown wherever one points."""
    numbers = sorted({number for line in lines for number in line.points})
    readings = [[(line, line.points[number]) for line in lines if number in line.points] for number in numbers]
    centres = [x.percent(fmean(point.step for _, point in reading)) for reading in readings]
    edges = [0, *(round(fmean(pair), 2) for pair in pairwise(centres)), 100]
    return [Probe(edges[place], edges[place + 1], reading) for place, reading in enumerate(readings)]


def _chart(name: str, lines: list[Line], x: Axis) -> Chart:
    points = [point for line in lines for point in line.points.values()]
    low = min((point.low for point in points), default=0)
    high = max((point.high for point in points), default=0)
    y = Axis.of_values(low, high, may_be_logarithmic=name in ("loss", "grad_norm"))
    return Chart(name, _TITLES.get(name, name), x, y, lines, _probes(lines, x))


def charts(runs: list[LoggedRun]) -> list[Chart]:
    """A chart for each metric: reward and loss first, and gradient norm, learning rate and speed last."""
    last_step = max(run.last_step for run in runs)
    stretch = max(math.ceil(last_step / MAX_POINTS), 1)
    lines: dict[str, list[Line]] = {}
    for run in runs:
        for metric, values in _drawable_metrics(run).items():
            lines.setdefault(metric.removeprefix(VALIDATION_PREFIX), []).append(_line(run, metric, values, stretch))
    others = [name for name in lines if name not in _FIRST + _LAST]
    x = Axis.of_steps(last_step)
    return [_chart(name, lines[name], x) for name in (*_FIRST, *others, *_LAST) if name in lines]
