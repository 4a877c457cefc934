"""Wan 1.3B on one clip of 832 x 480 x 81, which is 32,760 tokens, against diffusers in a plain loop."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.diffusion import Case, run_bridge, run_diffusers, write_case
from benchmarks.measuring import Timing

# Without recomputation the activations alone would take about 85 GiB.
_FULL = Case(12, 128, 8960, 4096, 30, ((832, 480, 81),), rows=1, steps=8, precision="bf16", recompute=True)
_SMALL = Case(2, 16, 64, 32, 1, ((48, 32, 5),), rows=1, steps=4, compile=False, recompute=True)


def write(folder: Path, small: bool) -> None:
    write_case(_SMALL if small else _FULL, folder)


SIDES: dict[str, Callable[[Path, bool], Timing]] = {
    "Bridge": lambda folder, small: run_bridge(_SMALL if small else _FULL, folder),
    "diffusers": lambda folder, small: run_diffusers(_SMALL if small else _FULL, folder),
    "diffusers, compiled": lambda folder, small: run_diffusers(_SMALL if small else _FULL, folder, fastest=not small),
}
