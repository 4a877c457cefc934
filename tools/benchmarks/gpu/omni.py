"""Nemotron Omni at its released widths, with four layers in each part, against transformers in a plain loop."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import omni
from benchmarks.gpu.targets import BRIDGE, TRANSFORMERS, with_micro_batch
from benchmarks.measuring import Timing

_WIDE = omni.shape_of(omni.decoder_of("MEM*", divisor=1), vision=(1280, 4, 16), audio=(1024, 4, 8))


def _job(small: bool) -> omni.Job:
    return omni.Job({}, 3, 8, scale=0.5) if small else omni.Job(_WIDE, 10, 32, scale=3, precision="bf16", compile=True)


def write(folder: Path, small: bool) -> None:
    omni.write(_job(small), folder)


def _run_peer(rows: int, is_compiled: bool, folder: Path, small: bool) -> Timing:
    return omni.run_transformers(_job(small), folder, rows, fastest=is_compiled and not small)


SIDES: dict[str, Callable[[Path, bool], Timing]] = {
    BRIDGE: lambda folder, small: omni.run_bridge(_job(small), folder),
    **{with_micro_batch(TRANSFORMERS, rows): partial(_run_peer, rows, False) for rows in (1, 4, 16)},
    with_micro_batch(f"{TRANSFORMERS}, compiled", 4): partial(_run_peer, 4, True),
}
