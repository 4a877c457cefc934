"""Picks out the layers that deserve a look."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import median
from typing import Any

type Series = dict[tuple[str, str, str], dict[int, Any]]
"""By layer, role and statistic, the value at each step. Layers are in the model's order."""

EXPLODING_GROWTH = 30
VANISHING_SHRINKAGE = 1000
DEAD_PERCENT = 99.0
SIZES = ("std", "l2_norm", "cur_amax", "l1_norm")
# In the order in which the report shows them.
ROLE_NAMES = {
    "output": "output",
    "wgrad": "weight gradient",
    "weight": "weight",
    "gradient": "output gradient",
    "activation": "input",
    "dgrad": "input gradient",
}
_GRADIENTS = ("wgrad", "gradient", "dgrad")
_VERDICTS = ("exploding", "dead", "vanishing")


@dataclass(frozen=True)
class Suspect:
    """A layer that looks exploding, dead or vanishing, and the numbers that say so."""

    layer: str
    verdict: str
    reason: str


@dataclass(frozen=True)
class Spread:
    """The first step with a non-finite statistic. One such value spoils every layer that follows it."""

    step: int
    first_layer: str
    """The logged layer that the pass reached first."""
    role: str
    layers: frozenset[str]


def _is_non_finite(statistic: str, value: Any) -> bool:
    if isinstance(value, list):
        return False
    return not math.isfinite(value) or (statistic == "non_finite%" and value > 0)


def _non_finite_by_step(series: Series) -> dict[int, list[tuple[str, str]]]:
    """The layers and roles that were hit at each step."""
    hits = defaultdict(list)
    for (layer, role, statistic), values in series.items():
        for step, value in values.items():
            if _is_non_finite(statistic, value):
                hits[step].append((layer, role))
    return hits


def find_spread(series: Series) -> Spread | None:
    """Where non-finite statistics first appear, or None if all are finite."""
    by_step = _non_finite_by_step(series)
    if not by_step:
        return None
    step = min(by_step)
    hits = by_step[step]
    forward_hits = [(layer, role) for layer, role in hits if role not in _GRADIENTS]
    # The backward pass meets the layers in reverse.
    layer, role = forward_hits[0] if forward_hits else hits[-1]
    return Spread(step, layer, ROLE_NAMES.get(role, role), frozenset(layer for layer, _ in hits))


def _kind(layer: str) -> str:
    return ".".join(part for part in layer.split(".") if not part.isdigit())


def _judge_size(role: str, statistic: str, values: dict[int, float], typical: float) -> tuple[str, str] | None:
    what = f"the {statistic} of its {ROLE_NAMES.get(role, role)}"
    first_step = min(values)
    first = values[first_step]
    last = values[max(values)]
    peak_step = max(values, key=values.__getitem__)
    if first and values[peak_step] > EXPLODING_GROWTH * first:
        return "exploding", f"{what} grew {values[peak_step] / first:,.0f}-fold by step {peak_step}"
    if role in _GRADIENTS and 0 < last < typical / VANISHING_SHRINKAGE:
        return "vanishing", f"{what} ends at {last:.1e}, against {typical:.1e} in layers like it"
    if role in _GRADIENTS and last < first / VANISHING_SHRINKAGE:
        return "vanishing", f"{what} fell from {first:.1e} to {last:.1e} after step {first_step}"
    return None


def _judge(role: str, statistic: str, values: dict[int, Any], typical: float) -> tuple[str, str] | None:
    """A verdict and its reason. `typical` is the latest value in layers of the same kind."""
    if statistic in SIZES:
        return _judge_size(role, statistic, values, typical)
    last_step = max(values)
    last = values[last_step]
    if statistic == "expert_load" and 0 in last:
        return "dead", f"{last.count(0)} of its {len(last)} experts got no token at step {last_step}"
    if statistic == "zeros%" and last >= (DEAD_PERCENT if role == "output" else 100):
        return "dead", f"its {ROLE_NAMES.get(role, role)} is {last:.4g}% zeros at step {last_step}"
    return None


def _sound_steps(series: Series) -> Series:
    """Without the steps that had a non-finite value, since that would make a suspect of every layer."""
    spoiled = _non_finite_by_step(series)
    sound = {key: {step: values[step] for step in values if step not in spoiled} for key, values in series.items()}
    return {key: values for key, values in sound.items() if values}


def find_suspects(series: Series) -> list[Suspect]:
    """The suspect layers, each at most once for a verdict: exploding first, then in the model's order."""
    series = _sound_steps(series)
    latest = defaultdict(list)
    for (layer, role, statistic), values in series.items():
        if statistic in SIZES:
            latest[_kind(layer), role, statistic].append(values[max(values)])
    typical = {key: median(sizes) for key, sizes in latest.items()}

    found: dict[tuple[str, str], Suspect] = {}
    # One bad output spoils the gradients of every layer, so what the forward pass shows is listed first.
    for layer, role, statistic in sorted(series, key=lambda key: key[1] in _GRADIENTS):
        values = series[layer, role, statistic]
        judgement = _judge(role, statistic, values, typical.get((_kind(layer), role, statistic), 0))
        if judgement:
            verdict, reason = judgement
            found.setdefault((layer, verdict), Suspect(layer, verdict, reason))
    return sorted(found.values(), key=lambda suspect: _VERDICTS.index(suspect.verdict))
