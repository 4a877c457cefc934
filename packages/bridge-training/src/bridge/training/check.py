"""Reports on a run's data and memory without loading weights or needing a GPU."""

import json
import math
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass

from rich.console import Console
from rich.text import Text

from bridge.data.report import SPELT_OUT, DataReport, ShownExample
from bridge.errors import ConfigError
from bridge.training.addons import require_addons
from bridge.training.best import require_validation
from bridge.training.checkpoint import MAX_PART_BYTES
from bridge.training.config import ConfigContainer
from bridge.training.console import counted, printable, say
from bridge.training.fitting import GIB, Changes, Planner, Remedy, describe_remedies, spelt
from bridge.training.layouts import check_layout, fewest_ranks
from bridge.training.overrides import override
from bridge.training.runtime import hardware
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.task import ModelSummary, Task, create_task

_BAR_WIDTH = 40
_LISTED_REFUSALS = 20
_MARKS = "⟦", "⟧"


@dataclass
class GpuPlan:
    """Whether a run fits on GPUs of a given size, and what would make it fit."""

    memory_bytes: int
    """Of each GPU."""
    fits: bool
    chosen: Changes
    """What `train` would choose for the settings that are unset, on GPUs with all that memory free."""
    offloaded_bytes: int
    """What each rank then keeps in host memory."""
    remedies: list[Remedy]


@dataclass
class Report:
    """What `check` found about a run's data, model and memory."""

    data: DataReport
    max_length: int
    ranks: int
    device: str
    precision: str
    memory: dict[str, int]
    """Estimated bytes on the fullest device, by use."""
    save_host_bytes: int = 0
    """The most host memory that saving a checkpoint adds on a rank."""
    model: ModelSummary | None = None
    gpu: GpuPlan | None = None

    def to_json(self) -> str:
        """What `bridge check --json` prints."""
        values = asdict(self) | {"memory_bytes": sum(self.memory.values())}
        del values["model"]
        if self.model is not None:
            values["packed"] = self.model.is_packed
            values["trainable_parameters"] = sum(self.model.trainable.values())
            values["trainable_by_part"] = self.model.trainable
        if self.gpu is not None:
            values["gpu"] = asdict(self.gpu) | {"remedies": list(map(str, self.gpu.remedies))}
        return json.dumps(values, indent=2)

    def require_fit(self) -> None:
        """Raises `ConfigError`, with remedies, if the run does not fit on the GPUs that it was planned for."""
        if self.gpu is not None and not self.gpu.fits:
            raise ConfigError(
                f"The run needs about {sum(self.memory.values()) / GIB:.1f} GiB on each GPU, which has "
                f"{self.gpu.memory_bytes / GIB:.1f}. {describe_remedies(self.gpu.remedies)}"
            )


def check_settings(task: Task, ranks: int) -> list[str]:
    """Refuses all that `train` would refuse before it reads weights. Returns notices for the user."""
    require_addons(task.config)
    check_layout(task, ranks)
    require_validation(task.config)
    return task.check_settings()


def check(
    config: ConfigContainer, ranks: int | None = None, samples: int = 2, gpu_memory: float | None = None
) -> Report:
    """Reads a run's data and estimates its memory, without loading weights. The report shows `samples` rows.

    It plans for `ranks` GPUs of `gpu_memory` GiB each, which this machine need not have. Without `gpu_memory`, it plans
    for this machine's own device.
    """
    silence_libraries()
    if gpu_memory is not None and not 0 < gpu_memory < math.inf:
        raise ConfigError(f"--gpu-memory takes the GiB of one GPU, such as 24, and not {gpu_memory}.")
    ranks = ranks or fewest_ranks(config.parallel)
    task = create_task(config)
    notices = check_settings(task, ranks)
    budget = hardware.gpu_memory() if gpu_memory is None else round(gpu_memory * GIB)
    with nullcontext() if gpu_memory is None else hardware.planning_for_gpu():
        gpu = None if budget is None else _plan_for_gpu(task, ranks, budget)
        data = task.describe_data(ranks // config.parallel.ranks_per_replica, samples)
        memory = task.estimate_memory(ranks, data.largest_pack)
        report = Report(data, config.data.max_length, ranks, hardware.device_type(), hardware.precision(config), memory)
    data.notices += notices
    report.save_host_bytes = min(4 * task.parameter_count, MAX_PART_BYTES)
    report.model = task.summary()
    report.gpu = gpu
    return report


def _plan_for_gpu(task: Task, ranks: int, budget: int) -> GpuPlan:
    """Chooses the memory settings that are unset, for GPUs of `budget` bytes. Leaves them in `task.config`."""
    planner = Planner(task, budget)
    plan = planner.plan(ranks)
    fits = plan.total <= budget
    remedies = [] if fits else planner.remedies(ranks)
    task.config = override(task.config, plan.chosen)
    offloaded = task.estimate_host_memory(ranks, plan.pack_tokens)
    return GpuPlan(budget, fits, plan.chosen, offloaded, remedies)


def _marked(text: str, marks: Sequence[str]) -> str:
    opening, closing = marks
    return f"{opening}{text}{closing}"


def _show_example(example: ShownExample) -> None:
    text = Text()
    for part, trained in example.parts:
        if trained:
            text.append(_marked(printable(part), _MARKS), "bold green")
        else:
            text.append(printable(part), "dim")
    legend = _marked("trained tokens", _MARKS)
    if example.has_spelt_out_tokens:
        legend += ", " + _marked("a special token, spelt out as text", SPELT_OUT)
    say(f"\n{example.origin} ({legend})")
    Console(file=sys.stdout, soft_wrap=True).print(text)


def _show_sources(report: Report) -> None:
    data = report.data
    for source in data.sources:
        say(f"{source.path}: {source.rows_read:,} rows read, {source.rows_refused:,} refused")
        for refusal in source.refusals[:_LISTED_REFUSALS]:
            say(f"  refused {refusal}")
        if source.rows_refused > _LISTED_REFUSALS:
            say(f"  and {source.rows_refused - _LISTED_REFUSALS:,} more")
        say(
            f"  {source.samples:,} samples, {source.tokens:,} tokens, "
            f"{source.label_tokens / source.tokens:.1%} with a label"
        )
        if source.modality_tokens:
            say(f"  tokens by modality: {', '.join(f'{n:,} {kind}' for kind, n in source.modality_tokens.items())}")
        say(
            f"  {source.overlong_rows:,} rows are over data.max_length={report.max_length}, "
            f"by {source.overlong_tokens:,} tokens"
        )


def _show_lengths(data: DataReport) -> None:
    say("\nTokens per sample")
    tallest = max(data.length_histogram.values())
    for limit, count in data.length_histogram.items():
        bar = "#" * math.ceil(count * _BAR_WIDTH / tallest)
        say(f"  up to {limit:>7,} {count:>11,} {bar}")
    epoch = "" if data.steps_per_epoch is None else f"{data.steps_per_epoch:,} steps per epoch, "
    say(f"\n{epoch}{data.packs_per_step:.1f} packs per step, {data.packing_efficiency:.1%} full")


def _show_memory(report: Report) -> None:
    ranks = counted(report.ranks, f"{report.device.upper()} rank")
    setting = f"{ranks}, {report.precision}"
    say(f"\nMemory per device: about {sum(report.memory.values()) / GIB:.1f} GiB ({setting})")
    for use, size in report.memory.items():
        say(f"  {use:<12} {size / GIB:7.2f} GiB")
    if report.gpu is not None and report.gpu.fits:
        choices = f", with {spelt(report.gpu.chosen)}" if report.gpu.chosen else ""
        say(f"It fits in {report.gpu.memory_bytes / GIB:.1f} GiB{choices}")
    if report.gpu is not None and report.gpu.offloaded_bytes:
        say(f"model.offload keeps {report.gpu.offloaded_bytes / GIB:.1f} GiB per rank in host memory")
    say(f"Saving adds at most {report.save_host_bytes / 2**20:.1f} MiB of host memory per rank")


def show(report: Report) -> None:
    """Prints a report as `bridge check` does."""
    _show_sources(report)
    for notice in report.data.notices:
        say(f"Note: {notice}")
    _show_lengths(report.data)
    if report.model is not None:
        say(report.model.describe_trainable())
    _show_memory(report)
    for example in report.data.examples:
        _show_example(example)
