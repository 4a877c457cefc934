"""What this machine is good at, and the defaults that follow."""

import ctypes
import os
import platform
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch

from bridge.training.config import ConfigContainer, Precision
from bridge.training.overrides import override

MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
# Below this, compiling on a CPU takes longer than it is likely to save.
_COMPILE_FROM_PARAMETERS = 50_000_000
# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name found in the card's wins.
_PEAK_TFLOPS = {
    "GB200": 2500, "B200": 2250, "H200 NVL": 835, "H200": 989, "H100 NVL": 835, "H100 PCIe": 756, "H100": 989,
    "A100": 312, "L40S": 362, "RTX 4090": 165,
}  # fmt: skip
# The numbers of two of glibc's options for mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


_is_planning = ContextVar("is_planning", default=False)


@contextmanager
def planning_for_gpu() -> Iterator[None]:
    """This module then answers for a GPU with bf16, whatever the machine has. Nothing may run on it."""
    token = _is_planning.set(True)
    try:
        yield
    finally:
        _is_planning.reset(token)


def device_type() -> str:
    """Where a run would train: "cuda" or "cpu"."""
    return "cuda" if _is_planning.get() or torch.cuda.is_available() else "cpu"


def gpu_memory() -> int | None:
    """The bytes of memory that this rank's GPU has, or None without one."""
    return torch.cuda.get_device_properties().total_memory if torch.cuda.is_available() else None


def free_gpu_memory() -> int | None:
    """The bytes that a run can still use on this rank's GPU, counting torch's unused reserve."""
    if not torch.cuda.is_available():
        return None
    unreserved, _ = torch.cuda.mem_get_info()
    return unreserved + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def is_fast_at_bf16() -> bool:
    """Whether the processor has bf16 instructions. Without them, bf16 can be a hundred times slower."""
    if _is_planning.get():
        return True
    told = os.environ.get("BRIDGE_FAST_BF16")
    if told:
        return told != "0"
    if torch.cuda.is_available():
        return torch.cuda.get_device_capability() >= (8, 0)
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(_cpu_description().split())


def _cpu_description() -> str:
    try:
        return Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return ""


def precision(config: ConfigContainer) -> Precision:
    """`model.precision`, or its default on this machine."""
    return config.model.precision or ("bf16" if is_fast_at_bf16() else "fp32")


def dtype_of(name: Precision) -> torch.dtype:
    return {"fp32": torch.float32, "bf16": torch.bfloat16}[name]


def sampling_dtype() -> torch.dtype:
    """The type in which an exported model generates: bf16 on a GPU that has it, and otherwise fp32."""
    return torch.bfloat16 if torch.cuda.is_available() and is_fast_at_bf16() else torch.float32


def micro_batch_tokens(config: ConfigContainer) -> int:
    """`train.micro_batch_tokens`, or its default on this machine."""
    return config.train.micro_batch_tokens or MICRO_BATCH_TOKENS[device_type()]


def peak_flops(config: ConfigContainer) -> float | None:
    """One device's peak FLOP/s, where that is known."""
    tflops: float | None = config.logging.peak_tflops
    if tflops is None and torch.cuda.is_available() and precision(config) == "bf16":
        name = torch.cuda.get_device_name()
        tflops = next((peak for card, peak in _PEAK_TFLOPS.items() if card in name), None)
    return tflops * 1e12 if tflops else None


def _missing_build_tool() -> str | None:
    if _is_planning.get():
        return None
    if shutil.which(os.environ.get("CXX", "g++")) is None:
        return "C++ compiler"
    return None if Path(sysconfig.get_path("include"), "Python.h").exists() else "Python headers"


def resolve(config: ConfigContainer, parameter_count: int) -> tuple[ConfigContainer, list[str]]:
    """`config` with the choices that were left to the hardware made, and what to tell the user about them.

    Those that depend on a GPU's free memory wait for `fitting.fit_to_devices`.
    """
    notices = []
    on_gpu = device_type() == "cuda"
    compiles = config.model.compile
    if compiles == "auto":
        compiles = on_gpu or parameter_count >= _COMPILE_FROM_PARAMETERS
    missing = _missing_build_tool() if compiles else None
    if missing:
        compiles = False
        notices.append(f"no {missing} found, so this run is eager rather than compiled")
    if precision(config) == "bf16" and not is_fast_at_bf16():
        notices.append("this processor has no bf16 instructions; model.precision=fp32 will be much faster")
    chosen: dict[str, object] = {
        "model.precision": precision(config),
        "model.compile": compiles,
        "parallel.overlap": on_gpu if config.parallel.overlap == "auto" else config.parallel.overlap,
    }
    if config.model.wanted_recompute == "auto" and (config.model.offload is True or not on_gpu):
        chosen["model.recompute"] = config.model.offload is True
    if not on_gpu:
        chosen["train.micro_batch_tokens"] = micro_batch_tokens(config)
    return override(config, chosen), notices


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks, rather than unmap each tensor and fault the next one in page by page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_MMAP_MAX, 0)
