"""A chart's axes: where a value lies, in percent of the axis, and which round values get a label."""

import math
from dataclasses import dataclass
from typing import Self

_MOST_TICKS = 6
_LOGARITHMIC_FROM = 100
"""A chart is logarithmic if its values span this ratio."""


@dataclass(frozen=True)
class Axis:
    """The range of values that one side of a chart covers."""

    low: float
    high: float
    is_logarithmic: bool = False
    least_gap: float = 0.0
    """Between two ticks. Steps are whole numbers."""

    @classmethod
    def of_steps(cls, last: int) -> Self:
        return cls(0, max(last, 1), least_gap=1)

    @classmethod
    def of_values(cls, low: float, high: float, may_be_logarithmic: bool) -> Self:
        if may_be_logarithmic and low > 0 and high > low * _LOGARITHMIC_FROM:
            return cls(low, high, is_logarithmic=True)
        is_flat = math.isclose(low, high, rel_tol=1e-3, abs_tol=1e-30)
        margin = (abs(high) / 10 or 1) if is_flat else (high - low) / 20
        return cls(low - margin, high + margin)

    def percent(self, value: float) -> float:
        """Where a value lies, from 0 at `low` to 100 at `high`."""
        scale = math.log if self.is_logarithmic else float
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(100 * share, 2)

    def ticks(self) -> list[float]:
        """The round values that get a label."""
        if self.is_logarithmic:
            exponents = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            stride = math.ceil(len(exponents) / _MOST_TICKS)
            return [10.0**exponent for exponent in exponents[::stride]]
        wanted_gap = max((self.high - self.low) / _MOST_TICKS, self.least_gap)
        power_of_ten = 10.0 ** math.floor(math.log10(wanted_gap))
        gap = next(factor * power_of_ten for factor in (1, 2, 5, 10) if factor * power_of_ten >= wanted_gap)
        return [number * gap for number in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
