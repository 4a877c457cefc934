"""Reports on a run's data and memory without loading weights or needing a GPU."""

import json
import sys
from dataclasses import asdict, dataclass

from rich.console import Console
from rich.text import Text

from bridge.data.report import SPELT_OUT, DataReport, Example
from bridge.training.addons import require_addon
from bridge.training.best import require_validation
from bridge.training.checkpoint import MAX_PART_BYTES
from bridge.training.config import ConfigContainer
from bridge.training.console import printable, say
from bridge.training.layouts import check_layout, fewest_ranks
from bridge.training.runtime import hardware
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.task import ModelSummary, Task, create_task

_BAR_WIDTH = 40
_LISTED_REFUSALS = 20
_MARKS = "⟦", "⟧"


@dataclass
class Report:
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

    def to_json(self) -> str:
        values = asdict(self) | {"memory_bytes": sum(self.memory.values())}
        del values["model"]
        if self.model is not None:
            values["packed"] = self.model.is_packed
            values["trainable_parameters"] = sum(self.model.trainable.values())
            values["trainable_by_part"] = self.model.trainable
        return json.dumps(values, indent=2)


def check_settings(task: Task, ranks: int) -> list[str]:
    """Everything that `train` refuses without reading weights. Returns notices."""
    if task.config.tensor_inspect.enabled:
        require_addon("tensor_inspect", "bridge-inspect")
    check_layout(task, ranks)
    require_validation(task.config)
    return task.check_settings()


def check(config: ConfigContainer, ranks: int | None = None, samples: int = 2) -> Report:
    """`ranks` is the size of the job to plan for; this machine need not have that many devices."""
    silence_libraries()
    ranks = ranks or fewest_ranks(config.parallel)
    task = create_task(config)
    notices = check_settings(task, ranks)
    data = task.describe_data(ranks // config.parallel.ranks_per_replica, samples)
    data.notices += notices
    memory = task.estimate_memory(ranks, data.largest_pack)
    report = Report(data, config.data.max_length, ranks, hardware.device_type(), hardware.precision(config), memory)
    report.save_host_bytes = min(4 * task.parameter_count, MAX_PART_BYTES)
    report.model = task.summary()
    return report


def _show_example(example: Example) -> None:
    text = Text()
    for part, trained in example.parts:
        text.append(printable(part).join(_MARKS) if trained else printable(part), "bold green" if trained else "dim")
    legend = "trained tokens".join(_MARKS)
    if example.has_spelt_out_tokens:
        legend += ", " + "a special token, spelt out as text".join(SPELT_OUT)
    say(f"\n{example.origin} ({legend})")
    Console(file=sys.stdout, soft_wrap=True).print(text)


def show(report: Report) -> None:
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
    for notice in data.notices:
        say(f"Note: {notice}")

    say("\nTokens per sample")
    tallest = max(data.length_histogram.values())
    for limit, count in data.length_histogram.items():
        say(f"  up to {limit:>7,} {count:>11,} {'#' * -(-count * _BAR_WIDTH // tallest)}")
    say(
        f"\n{data.steps_per_epoch:,} steps per epoch, {data.packs_per_step:.1f} packs per step, "
        f"{data.packing_efficiency:.1%} full"
    )

    if report.model is not None:
        say(report.model.describe_trainable())

    setting = f"{report.ranks} {report.device.upper()} rank{'s' * (report.ranks > 1)}, {report.precision}"
    say(f"\nMemory per device: about {sum(report.memory.values()) / 2**30:.1f} GiB ({setting})")
    for use, size in report.memory.items():
        say(f"  {use:<12} {size / 2**30:7.2f} GiB")
    say(f"Saving adds at most {report.save_host_bytes / 2**20:.1f} MiB of host memory per rank")
    for example in data.examples:
        _show_example(example)
