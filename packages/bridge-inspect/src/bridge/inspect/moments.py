"""Statistics from a few numbers that add up over micro-batches and ranks, so that no tensor has to travel."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

# Values are widened to fp64 a chunk at a time: in fp32, vanishing and exploding ones cannot be squared.
_CHUNK = {"cpu": 1 << 19, "cuda": 1 << 24}


class Moments(NamedTuple):
    """The running totals from which every statistic follows. The first six merge by sum, the rest by maximum."""

    size: float
    total: float
    squares: float
    magnitudes: float
    zeros: float
    non_finite: float
    highest: float
    negated_lowest: float
    negated_least_magnitude: float


SUMMED = 6
NEUTRAL = Moments(*[0.0] * SUMMED, *[-math.inf] * 3)


def _amax(m: Moments) -> float:
    return math.nan if math.isnan(m.highest) else max(m.highest, m.negated_lowest)


def _std(m: Moments) -> float:
    variance = (m.squares - m.total**2 / m.size) / max(m.size - 1, 1)
    return 0.0 if variance < 0 else math.sqrt(variance)


def _dynamic_range(m: Moments) -> float:
    """Zeros are left out, since one would make it infinite."""
    return math.log2(_amax(m)) - math.log2(-m.negated_least_magnitude) if _amax(m) else 0.0


_EXTREMES = ("highest", "negated_lowest")
STATISTICS: dict[str, tuple[tuple[str, ...], Callable[[Moments], float]]] = {
    "min": (_EXTREMES, lambda m: -m.negated_lowest),
    "max": (_EXTREMES, lambda m: m.highest),
    "mean": (("total",), lambda m: m.total / m.size),
    "std": (("total", "squares"), _std),
    "l1_norm": (("magnitudes",), lambda m: m.magnitudes),
    "l2_norm": (("squares",), lambda m: math.sqrt(m.squares)),
    "cur_amax": (_EXTREMES, _amax),
    "dynamic_range": ((*_EXTREMES, "negated_least_magnitude"), _dynamic_range),
    "zeros%": (("zeros",), lambda m: 100 * m.zeros / m.size),
    "non_finite%": (("non_finite",), lambda m: 100 * m.non_finite / m.size),
}
"""By name: the moments that each needs, and how it follows from them."""


def _measure_chunk(x: Tensor, needed: Collection[str]) -> dict[str, Tensor]:
    found = {}
    if "total" in needed:
        found["total"] = x.sum()
    if "squares" in needed:
        found["squares"] = x.dot(x)
    if "magnitudes" in needed:
        found["magnitudes"] = x.abs().sum()
    if "zeros" in needed:
        found["zeros"] = len(x) - x.count_nonzero()
    if "non_finite" in needed:
        found["non_finite"] = (x - x).count_nonzero()  # 0 for a finite value, else NaN
    if "highest" in needed:
        found["highest"] = x.max()
        found["negated_lowest"] = -x.min()
    if "negated_least_magnitude" in needed:
        found["negated_least_magnitude"] = -x.abs().masked_fill_(x == 0, math.inf).min()
    return found


def accumulate(row: Tensor, tensor: Tensor, statistics: Collection[str]) -> None:
    """Merges a tensor into a row of fp64 `Moments` on its device, without waiting for the result."""
    needed = {moment for name in statistics if name in STATISTICS for moment in STATISTICS[name][0]}
    if not tensor.numel():
        return
    row[0] += tensor.numel()
    for chunk in tensor.detach().reshape(-1).split(_CHUNK[tensor.device.type]):
        for name, value in _measure_chunk(chunk.double(), needed).items():
            place = Moments._fields.index(name)
            row[place] = row[place] + value if place < SUMMED else torch.maximum(row[place], value)
