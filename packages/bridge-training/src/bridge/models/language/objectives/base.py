"""The interface of an objective. Modules that need megatron-core are imported where they are used."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from bridge.data.dataset import Rows
from bridge.data.index import Sample
from bridge.data.sequence import Sequence
from bridge.data.uses import RowKind
from bridge.models.language.batching import batch_of_rows
from bridge.training.batch import LOSS, Batch, summed_loss_function
from bridge.training.config import ConfigContainer

if TYPE_CHECKING:
    from bridge.models.language.pack import Pack
    from bridge.models.language.task import LanguageTask
    from bridge.nn.head import Predictions
    from bridge.scores import Scorer
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState

type Loss = tuple[Tensor, Tensor, dict[str, Tensor]]
"""The summed loss, the count to divide it by, and the sums and counts to log: what a `LossFunction` returns."""

_VALIDATION_ROWS_PER_RANK = 64


class Objective(ABC):
    """What a language model learns from its rows: how they are read and batched, and the loss."""

    reported: ClassVar[tuple[str, ...]] = ()
    """The names of the means that are logged beside the loss."""
    has_validation_loss: ClassVar[bool] = True

    def __init__(self, task: LanguageTask) -> None:
        self.task = task

    @property
    def config(self) -> ConfigContainer:
        return self.task.config

    @property
    def row_kind(self) -> RowKind:
        """What the objective reads each row as."""
        return "replies"

    @property
    def model_copies(self) -> int:
        """How many copies of the model's weights it holds. A reference model makes two."""
        return 1

    @property
    def max_new_tokens(self) -> int:
        """The longest reply that the model writes in a step, or 0 if it writes none."""
        return 0

    @property
    def rewards(self) -> list[Scorer]:
        """The rewards, which are scored at each validation beside `eval.metrics`."""
        return []

    @property
    def banned_tokens(self) -> list[int]:
        """The tokens that the model may not write."""
        return []

    def check(self) -> list[str]:
        """Refuses settings that do not suit the objective. Returns notices."""
        return []

    def identity(self) -> dict[str, Any]:
        """What must stay the same about the objective for a run to resume."""
        return {}

    def further_memory(self, ranks: int, pack_tokens: int) -> dict[str, int]:
        """The bytes that it needs on each rank beside the model's, by name."""
        return {}

    def build(self, model: nn.Module, runtime: Runtime) -> None:  # noqa: B027
        """Makes any further model. `model` is the one to train, with its starting weights."""

    def weight_of(self, sequence: Sequence) -> float:
        """What a sequence adds to the count that the loss is divided by."""
        return float(sequence.trained.sum())

    def validation_rows(self, runtime: Runtime) -> int:
        """How many rows each validation batch has."""
        return _VALIDATION_ROWS_PER_RANK * int(runtime.groups.dp.size())

    def batch(self, rows: Rows[Sample], step: int | None, runtime: Runtime) -> Batch:
        """Packs a step's rows. `step` is None in validation. Runs on another thread, ahead of the step."""
        return batch_of_rows(self.task, rows, runtime)

    def before_pass(self, state: GlobalState, batch: Batch) -> None:  # noqa: B027
        """May fill the batch with the model's own replies, and take it through other models."""

    @abstractmethod
    def head(self, pack: Pack, predictions: Predictions) -> Tensor:
        """The last step of the model's forward pass."""

    @abstractmethod
    def loss(self, pack: Pack, runtime: Runtime, output: Tensor) -> Loss:
        """Turns what `head` gave into a micro-batch's loss."""

    def reference_loss(self, model: Path | None, step: int) -> float | None:
        """As `Task.reference_loss`."""
        return None


def loss_over_sequences(losses: Tensor, others: dict[str, Tensor], runtime: Runtime) -> Loss:
    """The `Loss` of one value for each sequence or pair. `others` have as many values, and their means are logged."""
    count = torch.full((), len(losses), dtype=torch.float32, device=losses.device)
    means = {LOSS: losses, **others}
    report = {name: torch.stack([values.detach().sum().float(), count]) for name, values in means.items()}
    # Context-parallel ranks all see a sequence's loss, and Megatron adds up their counts.
    own_count = count if runtime.groups.cp.rank() == 0 else torch.zeros_like(count)
    return losses.sum().float(), own_count.int(), report


def loss_over_tokens(pack: Pack, summed: Tensor) -> Loss:
    """The `Loss` of a sum over the pack's labels."""
    count = torch.full((), len(pack.labels), dtype=torch.int32, device=summed.device)
    return summed_loss_function(count, summed)
