"""One statistic of every layer at every logged step, as colours on a logarithmic scale."""

import math
from dataclasses import dataclass
from itertools import batched

from bridge.inspect.report.run import Values

MAX_COLUMNS = 50
RAMP = ((13, 35, 76), (33, 102, 150), (82, 173, 152), (214, 222, 110), (255, 250, 214))
_ZERO = "#9aa0a6"
_NOT_FINITE = "#e5322d"


@dataclass
class Cell:
    """One layer over one column's steps. The caption is shown on pointing at it."""

    colour: str
    caption: str


@dataclass
class HeatMap:
    """A grid of layers by steps. `low` and `high` are the values at the two ends of the colour scale."""

    title: str
    rows: dict[str, list[Cell | None]]
    """By layer."""
    low: float
    high: float
    first_step: int
    last_step: int


def _colour(value: float, low: float, high: float) -> str:
    if not math.isfinite(value):
        return _NOT_FINITE
    if value == 0:
        return _ZERO
    span = math.log(high) - math.log(low) or 1
    place = (len(RAMP) - 1) * (math.log(abs(value)) - math.log(low)) / span
    below = min(int(place), len(RAMP) - 2)
    blend = place - below
    channels = [round(start + (end - start) * blend) for start, end in zip(RAMP[below], RAMP[below + 1], strict=True)]
    return f"#{bytes(channels).hex()}"


def _cell(values: Values, steps: tuple[int, ...], low: float, high: float) -> Cell | None:
    """A column that covers several steps shows their largest value."""
    present = [values[step] for step in steps if step in values]
    if not present:
        return None
    largest = max(present) if all(map(math.isfinite, present)) else math.nan
    span = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
    return Cell(_colour(largest, low, high), f"{span}: {largest:.3g}")


def heat_map(title: str, layers: dict[str, Values]) -> HeatMap:
    """Draws each layer's values by step, in at most `MAX_COLUMNS` columns."""
    steps = sorted(set().union(*layers.values()))
    columns = list(batched(steps, math.ceil(len(steps) / MAX_COLUMNS)))
    sizes = [abs(value) for values in layers.values() for value in values.values() if value and math.isfinite(value)]
    low = min(sizes, default=1.0)
    high = max(sizes, default=1.0)
    rows = {layer: [_cell(values, column, low, high) for column in columns] for layer, values in layers.items()}
    return HeatMap(title, rows, low, high, steps[0], steps[-1])
