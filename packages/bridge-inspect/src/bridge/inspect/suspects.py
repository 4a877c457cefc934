"""Picks out the layers that deserve a look."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

type Series = dict[tuple[str, str, str], dict[int, Any]]
"""By layer, role and statistic, the value at each step."""

GROWTH, SHRINKAGE, DEAD_PERCENT = 30, 1000, 99.0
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


@dataclass(frozen=True)
class Suspect:
    layer: str
    verdict: str
    reason: str


def _kind(layer: str) -> str:
    return ".".join(part for part in layer.split(".") if not part.isdigit())


def _judge(role: str, statistic: str, values: dict[int, Any], typical: float) -> Iterator[tuple[str, str]]:
    what, (last_step, last) = f"its {ROLE_NAMES.get(role, role)}", max(values.items())
    if isinstance(last, list):
        if idle := sum(share == 0 for share in last):
            yield "dead", f"{idle} of its {len(last)} experts got no token at step {last_step}"
        return
    if bad := [
        step for step, value in values.items() if not math.isfinite(value) or (statistic == "non_finite%" and value)
    ]:
        yield "exploding", f"{what} is not finite at step {bad[0]}"
    elif statistic == "zeros%" and last >= (DEAD_PERCENT if role == "output" else 100):
        yield "dead", f"{what} is {last:.4g}% zeros at step {last_step}"
    elif statistic in SIZES:
        first_step, first = min(values.items())
        peak_step = max(values, key=values.__getitem__)
        if first and values[peak_step] > GROWTH * first:
            growth = values[peak_step] / first
            yield "exploding", f"the {statistic} of {what} grew {growth:,.0f}-fold by step {peak_step}"
        elif "gradient" in what and 0 < last < typical / SHRINKAGE:
            yield (
                "vanishing",
                f"the {statistic} of {what} ends at {last:.1e}, against {typical:.1e} in layers like it",
            )
        elif "gradient" in what and last < first / SHRINKAGE:
            yield (
                "vanishing",
                f"the {statistic} of {what} fell from {first:.1e} to {last:.1e} after step {first_step}",
            )


def find_suspects(series: Series) -> list[Suspect]:
    """At most one entry per layer and verdict: exploding first, then in the model's order."""
    latest = defaultdict(list)
    for (layer, role, statistic), values in series.items():
        if statistic in SIZES:
            latest[_kind(layer), role, statistic].append(values[max(values)])
    typical = {key: median(sizes) for key, sizes in latest.items()}
    found: dict[tuple[str, str], Suspect] = {}
    # One bad output spoils the gradients of every layer, so what the forward pass shows is listed first.
    for (layer, role, statistic), values in sorted(series.items(), key=lambda item: "grad" in item[0][1]):
        for verdict, reason in _judge(role, statistic, values, typical.get((_kind(layer), role, statistic), 0)):
            found.setdefault((layer, verdict), Suspect(layer, verdict, reason))
    return sorted(found.values(), key=lambda suspect: ("exploding", "dead", "vanishing").index(suspect.verdict))
