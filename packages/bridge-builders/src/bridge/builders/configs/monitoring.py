"""The `training.profiler` and `training.telemetry` sections."""

from dataclasses import dataclass, field

from bridge.builders.configs.base import Params


@dataclass
class ProfilerScheduleParams(Params):
    enable_schedule: bool = False
    wait: int = 0
    warmup: int = 1
    active: int = 3
    repeat: int = 1
    skip_first: int = 1

    def _check(self) -> None:
        self._within(0, names="wait warmup repeat skip_first")
        self._within(1, 10_000, names="active")


@dataclass
class ProfilerParams(Params):
    save_dir: str | None = None
    enable_cpu_profiling: bool = False
    enable_cuda_profiling: bool = False
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False
    with_flops: bool = False
    with_modules: bool = False
    row_limit: int = 50
    schedule: ProfilerScheduleParams = field(default_factory=ProfilerScheduleParams)


@dataclass
class TelemetryParams(Params):
    telemetry_dir: str | None = "telemetry"
    collect_telemetry_for_all_ranks: bool = False
    track_gpu_temperature: bool = False
