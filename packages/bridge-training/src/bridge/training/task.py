"""What the loop needs to know about a kind of model and its data.

Packages offer tasks under the entry point group `bridge.tasks`. A config names one by `task`, never
by import path, so opening someone's run folder cannot run their code.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from bridge.data.config import DataConfig
from bridge.errors import ConfigError, did_you_mean
from bridge.settings import Section
from bridge.training import plugins
from bridge.training.batch import LOSS, Batch, LossFunction, summed_loss_function
from bridge.training.config import ConfigContainer, ParallelConfig, Precision
from bridge.training.overrides import config_class
from bridge.training.sampling import NoOptions, Request, RowResult, Sampling

if TYPE_CHECKING:
    from torch import Tensor, nn

    from bridge.data.report import DataReport
    from bridge.data.scan import Findings
    from bridge.data.stream.feed import Feed
    from bridge.nn.pieces import Layout
    from bridge.training.callbacks import Callback
    from bridge.training.checkpoint.reader import Checkpoint
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState

__all__ = ["GROUP", "LOSS", "Batch", "LossFunction", "ModelSummary", "Task", "create_task", "summed_loss_function"]

GROUP = "bridge.tasks"


@dataclass(frozen=True)
class ModelSummary:
    trainable: dict[str, int]
    """Parameters by part."""
    is_packed: bool
    can_compile: bool = True

    def describe_trainable(self) -> str:
        parts = ", ".join(f"{part} {count:,}" for part, count in self.trainable.items())
        return f"Trainable parameters: {sum(self.trainable.values()):,} ({parts})"


class Task(ABC):
    """Creating one is cheap. Only the methods that take a `Runtime` or a state need a process group."""

    accepts: ClassVar[frozenset[str]] = frozenset()
    """Which of a request's `images`, `audio`, `videos` and `out` `generate` can use."""
    writes_text: ClassVar[bool] = False
    """Whether the task takes `objective`, `eval.metrics` and `train.loss`, and can `answer` rows."""
    can_stream: ClassVar[bool] = False
    """Whether the task has a `feed` under `data.stream`."""
    keeps_source_dtypes: ClassVar[bool] = False
    """`export` then gets no `precision` unless the user chose one."""
    sampling_options: ClassVar[type[Section]] = NoOptions
    """The further `key=value` arguments of `bridge generate`."""

    def __init__(self, config: ConfigContainer) -> None:
        self.config = config
        self.given_loss: Callable[[Tensor, Tensor], Tensor] | None = None
        """A function in place of `train.loss`."""
        self.given_rewards: Sequence[str | Callable[..., Any]] = ()
        """Functions or names in place of `grpo.rewards`."""
        self.given_metrics: Sequence[str | Callable[..., Any]] = ()
        """The same for `eval.metrics`."""
        self.only_answers = False
        """The task is made for `answer`, and nothing is trained."""
        self.answers_prompts = False
        """Its rows are then read as prompts, and not for their loss."""
        self.export_is_temporary = False
        """The export is read here and then deleted, so it may link to frozen parts rather than copy them."""

    @property
    def steps(self) -> int:
        train = self.config.train
        return train.steps or max(math.ceil(round((train.epochs or 1) * self.rows_per_epoch / train.batch_size, 6)), 1)

    @property
    def is_streamed(self) -> bool:
        """`answer` needs every row once, so it indexes them."""
        return self.config.data.stream and not self.only_answers

    @property
    def feed(self) -> Feed[Any] | None:
        """Gives a streamed run its steps. It must be the same object every time."""
        return None

    @property
    def reported(self) -> tuple[str, ...]:
        """The names of further `[sum, count]` pairs, from loss functions or `GlobalState.report`."""
        return ()

    @property
    @abstractmethod
    def rows_per_epoch(self) -> int:
        """A stream has one epoch, which is the whole run."""

    @property
    @abstractmethod
    def parameter_count(self) -> int: ...

    def summary(self) -> ModelSummary | None:
        """For the start of a run's log, and for `bridge check`."""
        return None

    def check_settings(self) -> list[str]:
        """Finds the mistakes that need no weights, for `bridge check` and before `prepare`. Returns notices."""
        return []

    @abstractmethod
    def prepare(self) -> list[str]:
        """Opens the model's files and reads the data. Returns what the user should know about them."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Plain values, by config key, that may not change between a checkpoint and its resumption."""

    def earlier_data_identity(self) -> str | None:
        """`identity()["data.train"]` as releases before 0.2 gave it, if that differs. It may read all of the data."""
        return None

    def data_files(self) -> list[Path]:
        """The files that the rows come from, where the task knows them."""
        return []

    def resume_with(self, saved: Collection[str]) -> None:  # noqa: B027
        """Runs before `build_model`, with the names of the weights in the checkpoint that the run goes on from."""

    def current_name(self, stored: str) -> str:
        """Today's name for a tensor of a checkpoint, which an earlier release may have called otherwise."""
        return stored

    @abstractmethod
    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        """Why the model cannot be divided this way, if it cannot."""

    @abstractmethod
    def build_model(self, runtime: Runtime) -> tuple[nn.Module, Layout]:
        """This rank's part of the model with its starting weights, and the parameters that checkpoints should hold."""

    @abstractmethod
    def batch(self, step: int, runtime: Runtime) -> Batch:
        """The rows of `step`, counted from 1. Runs on another thread, ahead of the step."""

    @property
    def loading(self) -> Literal["next", "pool"]:
        """`next` calls `batch` on one thread, a step ahead. `pool` calls `plan_batch`, and `load_batch` in workers."""
        return "next"

    def plan_batch(self, step: int) -> Any:
        """Which rows make a step. Runs in this process, for each step in turn, up to 32 steps ahead."""
        return step

    def load_batch(self, plan: Any, runtime: Runtime) -> Batch:
        """Runs in a forked worker, so the plan and the batch are pickled."""
        return self.batch(plan, runtime)

    def data_state(self, step: int) -> dict[str, Any] | None:
        """JSON values that `resume_data` needs, if the rows after `step` do not follow from its number alone.

        Rank 0's go into the checkpoint. Later steps' batches may already have been made.
        """
        return self.feed.state(step) if self.feed else None

    def resume_data(self, step: int, state: dict[str, Any]) -> None:
        """Runs on every rank before the first `batch`, for a checkpoint that holds a `data_state`."""
        if self.feed is None:
            raise NotImplementedError
        self.feed.resume(step, state)

    @abstractmethod
    def validation_batches(self, runtime: Runtime) -> Iterator[Batch]: ...

    @property
    def scores_replies(self) -> bool:
        """Whether a validation also asks for `validation_scores`."""
        return False

    def validation_scores(self, state: GlobalState) -> dict[str, float]:
        """Of what the model makes of the validation rows. Runs on every rank, and gives each the same values."""
        return {}

    def answer(self, model: nn.Module, runtime: Runtime, sampling: Sampling) -> list[RowResult]:
        """For `bridge eval` and `bridge generate --rows`: the results for each row of `data.train`, on every rank."""
        raise NotImplementedError

    def callbacks(self) -> list[Callback]:
        """The task's own, such as previews. They run before the loggers."""
        return []

    def before_pass(self, state: GlobalState, batch: Batch) -> None:  # noqa: B027
        """Runs on every rank before a batch goes through the model."""

    @abstractmethod
    def forward_step(
        self, state: GlobalState, data_iterator: Iterator[Any], model: nn.Module
    ) -> tuple[Tensor, LossFunction]:
        """Takes one micro-batch, on every pipeline stage."""

    @abstractmethod
    def save_assets(self, folder: Path) -> None:
        """Writes what an export needs beside weights, such as the tokenizer."""

    @abstractmethod
    def export(
        self, checkpoint: Checkpoint, assets: Path, output: Path, *, adapter: bool, precision: Precision
    ) -> None: ...

    @abstractmethod
    def generate(self, model: Path | None, requests: list[Request]) -> list[str]:
        """Samples from an exported folder, or from the starting weights. Gives each reply, or the file written."""

    def write_shards(self, output: Path, rows_per_shard: int | None, changed: Collection[str]) -> Findings:
        """`bridge prepare`: `data.train` as Energon shards. `changed` are the keys that the user set."""
        from bridge.data.prepare import ROWS_PER_SHARD, prepare

        others = [key for key in changed if not key.startswith("data.")]
        if others:
            raise ConfigError(f"{others[0]} has no effect on shards; only data keys do.")
        data = self.config.data.model_dump(include={key.split(".")[1] for key in changed})
        return prepare(type(self.config.data).model_validate(data), output, rows_per_shard or ROWS_PER_SHARD)

    @abstractmethod
    def reference_loss(self, model: Path | None, step: int) -> float | None:
        """The loss of `step`'s rows, one by one in the model's own library, for an export or the starting weights.

        None when that library has nothing to compare with.
        """

    @abstractmethod
    def describe_data(self, data_ranks: int, samples: int) -> DataReport: ...

    @abstractmethod
    def estimate_memory(self, ranks: int, pack_tokens: int) -> dict[str, int]:
        """Bytes on the fullest device, by use."""

    def estimate_host_memory(self, ranks: int, pack_tokens: int) -> int:
        """The bytes that `model.offload` moves from that device to its host."""
        return 0

    @property
    def can_recompute(self) -> bool:
        """Whether `model.recompute=auto` may turn it on."""
        return False


def create_task(config: ConfigContainer) -> Task:
    kind = config_class(config.task)  # names the package to install, for a known task
    installed = plugins.installed(GROUP)
    if config.task not in installed.names:
        raise ConfigError(
            f"task: no installed package offers {config.task!r}. {did_you_mean(config.task, installed.names)}"
        )
    if not isinstance(config, kind):
        raise ConfigError(f"task={config.task} has settings of its own. Start from one of its recipes.")
    task: Task = installed[config.task].load()(config)
    _refuse_unused_settings(task)
    _check_stream_settings(task)
    return task


def _check_stream_settings(task: Task) -> None:
    config = task.config
    if not config.data.stream:
        for key in ("shuffle_buffer", "readers"):
            if getattr(config.data, key) != DataConfig.model_fields[key].default:
                raise ConfigError(f"data.{key} is for a stream. Add data.stream=true, or leave it unset.")
    elif not task.can_stream:
        raise ConfigError(f"data.stream: task={config.task} cannot stream. Leave it unset.")
    elif config.train.steps is None:
        raise ConfigError(
            "A stream does not count its rows, so it has no epochs. Set train.steps: "
            f"one pass over N rows takes N / {config.train.batch_size} steps."
        )


def _refuse_unused_settings(task: Task) -> None:
    config = task.config
    for_text = {"objective": config.objective, "train.loss": config.train.loss}
    for_text |= {
        name: getattr(config, name).model_dump(exclude_defaults=True) for name in ("kto", "grpo", "distill", "eval")
    }
    for key, value in for_text.items():
        if value and not task.writes_text:
            raise ConfigError(f"{key} is for models that write text, and task={config.task} does not use it.")
