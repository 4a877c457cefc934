"""Nemotron Omni at its released widths, with four layers in each part, against transformers in a plain loop."""

from collections.abc import Callable
from pathlib import Path

from benchmarks import omni
from benchmarks.measuring import Timing

_WIDE = omni.shape_of(omni.decoder_of("MEM*", divisor=1), vision=(1280, 4, 16), audio=(1024, 4, 8))


def _job(small: bool) -> omni.Job:
    return omni.Job({}, 4, 8, scale=0.5) if small else omni.Job(_WIDE, 10, 32, scale=3, precision="bf16", compile=True)


def write(folder: Path, small: bool) -> None:
    omni.write(_job(small), folder)


SIDES: dict[str, Callable[[Path, bool], Timing]] = {
    "Bridge": lambda folder, small: omni.run_bridge(_job(small), folder),
    "transformers, padded": lambda folder, small: omni.run_transformers(_job(small), folder, rows_per_pass=4),
    "transformers, row by row": lambda folder, small: omni.run_transformers(_job(small), folder, rows_per_pass=1),
    "transformers, compiled": lambda folder, small: omni.run_transformers(_job(small), folder, 4, fastest=not small),
}
