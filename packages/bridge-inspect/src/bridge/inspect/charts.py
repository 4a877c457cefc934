"""The geometry and colours of the report's pictures. The template draws them."""

import math
from dataclasses import dataclass
from itertools import batched

MAX_POINTS, MAX_COLUMNS = 600, 50
WIDTH, HEIGHT = 400, 120
_RAMP = ((13, 35, 76), (33, 102, 150), (82, 173, 152), (214, 222, 110), (255, 250, 214))
_ZERO, _NOT_FINITE = "#9aa0a6", "#e5322d"


def _largest(values: list[float]) -> float:
    return max(values) if all(map(math.isfinite, values)) else math.nan


@dataclass
class Curve:
    title: str
    points: str
    low: float
    high: float
    first_step: int
    last_step: int


def curve(title: str, values: dict[int, float]) -> Curve:
    """Thinned to the largest value of each stretch, so that a spike stays visible."""
    steps = sorted(values)
    kept = [max(stretch, key=values.__getitem__) for stretch in batched(steps, math.ceil(len(steps) / MAX_POINTS))]
    low, high = min(values.values()), max(values.values())
    across, up = WIDTH / max(steps[-1] - steps[0], 1), HEIGHT / (high - low or 1)
    points = " ".join(f"{(step - steps[0]) * across:.1f},{HEIGHT - (values[step] - low) * up:.1f}" for step in kept)
    return Curve(title, points, low, high, steps[0], steps[-1])


@dataclass
class HeatMap:
    title: str
    rows: dict[str, list[tuple[str, str] | None]]
    """By layer, each column's colour and caption."""
    low: float
    high: float
    first_step: int
    last_step: int


def _colour(value: float, low: float, high: float) -> str:
    if not math.isfinite(value) or not value:
        return _NOT_FINITE if value else _ZERO
    place = (len(_RAMP) - 1) * (math.log(abs(value)) - math.log(low)) / (math.log(high) - math.log(low) or 1)
    below = min(int(place), len(_RAMP) - 2)
    return "#" + "".join(
        f"{round(a + (b - a) * (place - below)):02x}" for a, b in zip(*_RAMP[below : below + 2], strict=True)
    )


def heat_map(title: str, layers: dict[str, dict[int, float]]) -> HeatMap:
    """On a logarithmic scale. A column that covers several steps shows their largest value."""
    steps = sorted(set().union(*layers.values()))
    columns = list(batched(steps, math.ceil(len(steps) / MAX_COLUMNS)))
    sizes = [
        abs(value) for values in layers.values() for value in values.values() if value and math.isfinite(value)
    ] or [1.0]
    low, high = min(sizes), max(sizes)

    def cell(values: dict[int, float], column: tuple[int, ...]) -> tuple[str, str] | None:
        if not (present := [values[step] for step in column if step in values]):
            return None
        span = f"step {column[0]}" if len(column) == 1 else f"steps {column[0]} to {column[-1]}"
        return _colour(_largest(present), low, high), f"{span}: {_largest(present):.3g}"

    rows = {layer: [cell(values, column) for column in columns] for layer, values in layers.items()}
    return HeatMap(title, rows, low, high, steps[0], steps[-1])


def gradient() -> str:
    return ", ".join(f"rgb{colour}" for colour in _RAMP)
