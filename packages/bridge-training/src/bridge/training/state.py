"""Everything a forward step or a callback can reach."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from bridge.nn.pieces import Layout
from bridge.training.batch import Batch, LossFunction
from bridge.training.best import Best
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.config import ConfigContainer
from bridge.training.data_parallel import DataParallelModel
from bridge.training.optimizer import Optimizer
from bridge.training.runtime.distributed import Runtime


class Steps(Protocol):
    """The part of a `Task` that the loop and its callbacks use."""

    @property
    def reported(self) -> tuple[str, ...]: ...

    @property
    def rows_per_epoch(self) -> int: ...

    @property
    def scores_replies(self) -> bool: ...

    def validation_scores(self, state: "GlobalState") -> dict[str, float]: ...

    def batch(self, step: int, runtime: Runtime) -> Batch: ...

    def validation_batches(self, runtime: Runtime) -> Iterator[Batch]: ...

    def data_state(self, step: int) -> dict[str, Any] | None: ...

    def before_pass(self, state: "GlobalState", batch: Batch) -> None: ...

    def forward_step(
        self, state: "GlobalState", data_iterator: Iterator[Any], model: nn.Module
    ) -> tuple[Tensor, LossFunction]: ...


@dataclass
class GlobalState:
    """A run as one rank sees it: its config, model and optimizer, and how far it has come."""

    cfg: ConfigContainer
    task: Steps
    """The run's `Task`."""
    runtime: Runtime
    folder: RunFolder
    model: list[DataParallelModel]
    layout: Layout
    """The parameters that a checkpoint holds."""
    optimizer: Optimizer
    total_steps: int
    step: int = 0
    """Steps completed."""
    batch: Batch | None = None
    """The step under way, or just completed."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The last completed step's line of `metrics.jsonl`. Callbacks may add to it."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    """That step's lines of `samples.jsonl`. Callbacks may add to them."""
    validated_step: int | None = None
    """The last step that this process validated."""
    callback_states: dict[str, Any] = field(default_factory=dict)
    """What each callback's `state_dict` gave for the last checkpoint."""
    stop_requested: bool = False
    """Set on any rank to save and stop."""
    stop_signal: int | None = None
    """The signal that asked this rank to stop, if one did."""
    stopping: bool = False
    """True on every rank at once, from the step that ends the run early."""
    paused_seconds: float = 0.0
    """Time within the current step that was spent saving."""
    tensorboard_logger: Any = None
    wandb_logger: Any = None
    reports: list[dict[str, Tensor]] = field(default_factory=list)
    """What `report` has been given during the current pass."""
    best: Best | None = None
    """The best validation so far, under `checkpoint.best` or `train.patience`."""

    @property
    def is_out_of_patience(self) -> bool:
        """Whether `train.patience` validations in a row have brought no gain."""
        return self.best is not None and self.best.is_out_of_patience(self.cfg.train.patience)

    @property
    def is_last_step(self) -> bool:
        """Whether the step just completed ends the run, as planned or early."""
        return self.stopping or self.step >= self.total_steps

    def report(self, name: str, sum_and_count: Tensor) -> None:
        """Adds to one of the task's `reported` means, from any rank and without waiting for the device."""
        self.reports.append({name: sum_and_count.detach()})
