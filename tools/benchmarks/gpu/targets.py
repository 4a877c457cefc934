"""What Bridge aims at on one H100, and the tables that set results against it."""

from dataclasses import dataclass
from typing import Any, Literal

from benchmarks.measuring import Timing

type Sides = dict[str, dict[str, Any]]
"""A case's results by trainer. A name may end in its micro-batch, as in `TRL with Liger (4 rows a pass)`."""

BRIDGE = "Bridge"
FP8 = "Bridge, FP8"
AS_IT_IS = "Bridge, as it is"
LIGER = "TRL with Liger"
TRANSFORMERS = "transformers"


def with_micro_batch(trainer: str, rows: int) -> str:
    return f"{trainer} ({rows} row{'s' * (rows > 1)} a pass)"


@dataclass(frozen=True)
class Target:
    case: str
    least: float
    unit: Literal["tokens/s", "TFLOP/s", "% of peak", "times"]
    side: str = BRIDGE
    against: str = ""
    """For `times`: the fastest of the trainers whose names begin so."""
    in_no_more_memory: bool = False
    published: str = ""


TARGETS = [
    Target("qwen3-8b-lora", 18_000, "tokens/s", published="10,200; 12,473 for Llama 3"),
    Target("qwen3-8b-lora", 25_000, "tokens/s", FP8, published="11,600"),
    Target("qwen3-1.7b", 58, "% of peak", published="57% for 1.5B"),
    Target("qwen2.5-7b", 14_000, "tokens/s", published="13,900"),
    Target("qwen3-8b-lora", 1.5, "times", BRIDGE, LIGER, in_no_more_memory=True),
    Target("qwen3-8b-lora", 1.5, "times", FP8, LIGER, in_no_more_memory=True),
    Target("qwen3-1.7b", 1.5, "times", BRIDGE, LIGER, in_no_more_memory=True),
    Target("qwen2.5-7b", 1.5, "times", BRIDGE, LIGER, in_no_more_memory=True),
    Target("qwen3-8b-lora", 0.9, "times", AS_IT_IS, BRIDGE),
    Target("qwen3-1.7b", 0.9, "times", AS_IT_IS, BRIDGE),
    Target("bagel", 450, "TFLOP/s", published="234 on 32 cards"),
    Target("wan", 450, "TFLOP/s", published="326 for 14B on 128 cards"),
    Target("omni", 2.5, "times", BRIDGE, TRANSFORMERS),
    Target("qwen3-30b-a3b", 2.5, "times", BRIDGE, TRANSFORMERS),
]


def timings_of(sides: Sides) -> dict[str, Timing]:
    """Of the trainers that did not fail."""
    return {name: Timing(**result) for name, result in sides.items() if "error" not in result}


def fastest(timings: dict[str, Timing], trainer: str) -> Timing | None:
    """A peer counts at its best micro-batch. Bridge chooses its own."""
    own = [timing for name, timing in timings.items() if name == trainer or _is_variant(name, trainer)]
    return max(own, key=lambda timing: timing.tokens_per_second, default=None)


def _is_variant(name: str, trainer: str) -> bool:
    return trainer != BRIDGE and name.startswith(trainer)


def judge(target: Target, sides: Sides, peak_flops: float | None) -> tuple[float, bool] | None:
    """The measured value and whether it meets the target, unless something is missing."""
    timings = timings_of(sides)
    own = timings.get(target.side)
    if own is None:
        return None
    if target.unit == "times":
        other = fastest(timings, target.against)
        if other is None or other.tokens != own.tokens:
            return None
        ratio = own.tokens_per_second / other.tokens_per_second
        is_too_large = target.in_no_more_memory and own.peak_bytes > other.peak_bytes
        return ratio, ratio >= target.least and not is_too_large
    values = {"tokens/s": own.tokens_per_second, "TFLOP/s": own.rate(own.flops) / 1e12}
    if peak_flops:
        values["% of peak"] = 100 * own.rate(own.flops) / peak_flops
    value = values.get(target.unit)
    return None if value is None else (value, value >= target.least)


def _markdown(titles: list[str], rows: list[list[str]]) -> str:
    padded = [row + [""] * (len(titles) - len(row)) for row in rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [titles, ["---"] * len(titles), *padded])


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def target_table(results: dict[str, Any]) -> str:
    rows = []
    for target in TARGETS:
        aim = f"{_figure(target.least)} {target.unit} {target.against}".strip()
        aim += ", in no more memory" if target.in_no_more_memory else ""
        judged = judge(target, results["cases"].get(target.case, {}), results["machine"]["peak_flops"])
        outcome = ["not measured", ""]
        if judged is not None:
            value, is_met = judged
            verdict = "met" if is_met else "missed"
            outcome = [_figure(value), "toy shapes" if results["small"] else verdict]
        rows.append([target.case, target.side, aim, *outcome, target.published])
    return _markdown(["Case", "Trainer", "Target", "Measured", "Verdict", "Best published"], rows)


def _speed_cells(timing: Timing, bridge: Timing | None, peak_flops: float | None) -> list[str]:
    compared = ["", "", ""]
    if bridge is not None and bridge.tokens != timing.tokens:
        compared[0] = "on other tokens"
    elif bridge is not None:  # the same rows need the same products, whoever trains on them
        flops = timing.rate(bridge.flops)
        ratio = bridge.tokens_per_second / timing.tokens_per_second
        compared = [f"{ratio:.2f}x", f"{flops / 1e12:.3g}", f"{flops / peak_flops:.1%}" if peak_flops else ""]
    # A kernel that gives zeros or noise can be very fast. These two would show it.
    training = [f"{timing.losses[0]:.3f} to {timing.losses[-1]:.3f}"]
    training.append(f"{timing.grad_norms[0]:.3g} to {timing.grad_norms[-1]:.3g}")
    steps = f"{len(timing.steady_steps)} of {len(timing.seconds)}"
    return [f"{timing.tokens_per_second:,.0f}", *compared, f"{timing.peak_bytes / 2**30:.1f}", *training, steps]


def speed_table(results: dict[str, Any]) -> str:
    rows = []
    for case, sides in results["cases"].items():
        timings = timings_of(sides)
        for side, result in sides.items():
            if side in timings:
                cells = _speed_cells(timings[side], timings.get(BRIDGE), results["machine"]["peak_flops"])
            else:
                cells = [f"failed: {result['error']}"]
            rows.append([case, side, *cells])
    titles = ["Case", "Trainer", "Tokens/s", "Bridge is", "TFLOP/s", "MFU", "Peak GiB", "Loss", "Gradient norm"]
    return _markdown([*titles, "Steps timed"], rows)


def kernel_tables(results: dict[str, Any]) -> str:
    """For Bridge's runs. The peers' are in results.json."""
    tables = []
    for case, sides in results["cases"].items():
        for side, timing in timings_of(sides).items():
            if side.startswith(BRIDGE):
                rows = [[f"{share:.1%}", f"`{name}`"] for name, share in timing.kernels.items()]
                tables.append(_markdown(["Of a step", f"Top kernels of {case}, {side}"], rows))
    return "\n".join(tables)


def report(results: dict[str, Any]) -> str:
    machine = results["machine"]
    heading = f"{machine['device']}, torch {machine['torch']}{', toy shapes' * results['small']}\n"
    return "\n".join([heading, target_table(results), speed_table(results), kernel_tables(results)])
