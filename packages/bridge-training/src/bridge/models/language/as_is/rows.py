"""The rows that are going through the model. Its layers have no argument for them, so they ask here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from bridge.nn.segments import Segments


class NotPackableError(Exception):
    """Completes the sentence "The model is padded, since ..."."""


class OwnMasksError(NotPackableError):
    """Such layers often keep a query's best keys. In rows longer than the probe's, padding changes that choice."""


@dataclass(frozen=True)
class RowBatch:
    """Packed rows lie end to end, in a batch of one line. Otherwise each has a line, padded on the right."""

    lengths: tuple[int, ...]
    segments: Segments | None = None
    """Set when the rows are packed."""
    weights: Tensor | None = None
    """What each row counts for in the load-balancing loss."""
    imbalances: list[Tensor] = field(default_factory=list)
    """Each router adds its term of that loss."""

    @property
    def shape(self) -> tuple[int, int]:
        """Lines and tokens."""
        return (1, sum(self.lengths)) if self.segments else (len(self.lengths), max(self.lengths))

    def join(self, rows: Sequence[Tensor]) -> Tensor:
        if self.segments:
            # Not a view of another tensor, since torch compiles a block anew when its input becomes one.
            return torch.cat([row[None] for row in rows], dim=1)
        return nn.utils.rnn.pad_sequence(list(rows), batch_first=True)

    def split(self, batch: Tensor) -> list[Tensor]:
        if self.segments:
            return list(batch[0].split(self.lengths))
        return [line[:length] for line, length in zip(batch.unbind(), self.lengths, strict=True)]

    def fits(self, value: object) -> bool:
        """Whether a value has an entry for each token."""
        return isinstance(value, Tensor) and value.shape[:2] == self.shape


_current: ContextVar[RowBatch | None] = ContextVar("rows", default=None)


def current_rows() -> RowBatch | None:
    return _current.get()


@contextmanager
def passing(rows: RowBatch) -> Iterator[None]:
    token = _current.set(rows)
    try:
        yield
    finally:
        _current.reset(token)
