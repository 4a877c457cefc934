"""A reader goes through its share of a source's slices, pass after pass, and gives every row once in each."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import NamedTuple

import numpy as np
from pydantic import NonNegativeInt

from bridge.data.order import permute
from bridge.data.rows import ReadOptions
from bridge.data.stream.slices import Slices, StreamRow


class Cursor(NamedTuple):
    """Where a reader's buffer was filled from, and how much of it is used. Reading it again restores the buffer."""

    passes: NonNegativeInt = 0
    buffers: NonNegativeInt = 0
    """Those of this pass that came before."""
    slices_begun: NonNegativeInt = 0
    open_slices: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = ()
    """The number of each, and the rows that it has given."""
    rows_used: NonNegativeInt = 0


@dataclass(frozen=True)
class ReaderPlan:
    slices: Slices
    own: range
    """The numbers of this reader's slices."""
    key: str | None
    """Seeds the shuffles. None is file order."""
    buffer_rows: int
    slices_at_once: int


@dataclass
class _OpenSlice:
    number: int
    rows: Iterator[StreamRow]
    rows_given: int


class SliceReader:
    """Shuffles three times: the slices of each pass, the turns of those that are open, and the rows in its buffer."""

    def __init__(self, plan: ReaderPlan, cursor: Cursor, options: ReadOptions) -> None:
        self._plan = plan
        self._options = options
        self._filled_from = cursor
        self._slices_begun = cursor.slices_begun
        self._open = [self._opened(number, rows_given) for number, rows_given in cursor.open_slices]
        self._buffer: list[StreamRow] | None = None
        self._rows_used = cursor.rows_used

    @property
    def cursor(self) -> Cursor:
        return self._filled_from._replace(rows_used=self._rows_used)

    @property
    def passes(self) -> int:
        """Those that were complete before the last row drawn."""
        return self._filled_from.passes

    def _opened(self, number: int, rows_given: int) -> _OpenSlice:
        return _OpenSlice(number, islice(self._plan.slices.rows(number, self._options), rows_given, None), rows_given)

    def _open_more(self) -> None:
        plan = self._plan
        while len(self._open) < plan.slices_at_once and self._slices_begun < len(plan.own):
            place = self._slices_begun
            if plan.key is not None:
                place = int(permute(np.array([place]), len(plan.own), f"{plan.key}/{self.passes}")[0])
            self._open.append(self._opened(plan.own[place], 0))
            self._slices_begun += 1

    def _filled(self) -> list[StreamRow]:
        """A buffer never reaches into the next pass."""
        plan = self._plan
        key = f"{plan.key}/{self.passes}/{self._filled_from.buffers}"
        turns = Random(key)
        rows: list[StreamRow] = []
        self._open_more()
        while self._open and len(rows) < plan.buffer_rows:
            # By size, so that large and small slices run out together.
            (chosen,) = turns.choices(self._open, [plan.slices.size(opened.number) for opened in self._open])
            row = next(chosen.rows, None)
            if row is None:
                self._open.remove(chosen)
                self._open_more()
            else:
                chosen.rows_given += 1
                rows.append(row)
        if plan.key is None or not rows:
            return rows
        return [rows[place] for place in permute(np.arange(len(rows)), len(rows), key).tolist()]

    def _refill(self) -> list[StreamRow]:
        if self._open:
            open_slices = tuple((opened.number, opened.rows_given) for opened in self._open)
            self._filled_from = Cursor(self.passes, self._filled_from.buffers + 1, self._slices_begun, open_slices)
        else:
            self._filled_from = Cursor(self.passes + 1)
            self._slices_begun = 0
        self._rows_used = 0
        return self._filled()

    def draw(self) -> StreamRow | None:
        """None if its slices hold no row at all."""
        if self._buffer is None:
            self._buffer = self._filled()
        while self._rows_used >= len(self._buffer):
            if not self._buffer and self._filled_from.buffers == 0:
                return None
            self._buffer = self._refill()
        self._rows_used += 1
        return self._buffer[self._rows_used - 1]
