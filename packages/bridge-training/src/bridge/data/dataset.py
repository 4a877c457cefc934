"""The training and validation rows of a run."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from bridge.data.config import DataConfig, SourceConfig, as_list
from bridge.data.encoder import Encoder
from bridge.data.index import Index, IndexFindings, Sample
from bridge.data.order import Integers, Mixture, cycle, permute
from bridge.data.scan import bad_rows_error
from bridge.data.sources import Part, expand_sources, find_parts
from bridge.errors import ConfigError, DataError


class RowIndex[S](Protocol):
    """A source's usable rows, by number."""

    @property
    def findings(self) -> IndexFindings: ...

    def column(self, name: str) -> NDArray[Any]:
        """A number for each row. Every index has `length` and `labels`."""

    def __len__(self) -> int: ...

    def __getitem__(self, row: int) -> S: ...


def fingerprint_of(index: RowIndex[Any], earlier: bool = False) -> str:
    """With `earlier`, as releases before 0.2 took it, which needs a pass over the rows."""
    take_again = getattr(index, "earlier_fingerprint", None)  # rows that are only in memory have none
    return take_again() if earlier and take_again else index.findings.fingerprint


class Selection[S]:
    """All of an index, or one side of a validation split, in file order."""

    def __init__(self, index: RowIndex[S], held_out: int = 0, is_validation: bool = False) -> None:
        self.index = index
        self.held_out = held_out
        self._is_validation = is_validation
        # The split ignores `train.seed`, so that runs with different seeds validate on the same rows.
        self._held = np.sort(permute(np.arange(held_out), len(index), "validation"))
        self._kept_before_held = self._held - np.arange(held_out)

    def __len__(self) -> int:
        return self.held_out if self._is_validation else len(self.index) - self.held_out

    def rows(self, places: Integers) -> Integers:
        if self._is_validation:
            return self._held[places]
        return places + np.searchsorted(self._kept_before_held, places, side="right")


@dataclass
class Rows[S]:
    """Some rows of a stream. Their sizes are known at once; their tokens are read on demand."""

    indexes: list[RowIndex[S]]
    sources: Integers
    rows: Integers

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, place: int) -> S:
        return self.indexes[self.sources[place]][self.rows[place]]

    def column(self, name: str) -> NDArray[Any]:
        """Each row's value in one of `Index.column`."""
        values = np.zeros(len(self), np.int64)
        for source, index in enumerate(self.indexes):
            values[self.sources == source] = index.column(name)[self.rows[self.sources == source]]
        return values


class Stream[S]:
    """Rows without end: sources mixed by weight, or else joined and shuffled as one."""

    def __init__(self, selections: list[Selection[S]], weights: list[float] | None, seed: int | None) -> None:
        self._selections = selections
        self._weights = weights
        self._seed = seed
        self._mixture = Mixture(weights) if weights else None
        self._starts = np.cumsum([0, *map(len, selections)])
        self.fingerprint = self._fingerprint(earlier=False)

    def _fingerprint(self, earlier: bool) -> str:
        sources = [[fingerprint_of(selection.index, earlier), selection.held_out] for selection in self._selections]
        return hashlib.sha256(json.dumps([sources, self._weights]).encode()).hexdigest()

    def earlier_fingerprint(self) -> str:
        """What a checkpoint of a release before 0.2 has for these rows."""
        return self._fingerprint(earlier=True)

    def __len__(self) -> int:
        """The rows of one epoch."""
        return int(self._starts[-1])

    def _key(self, name: object) -> str | None:
        return None if self._seed is None else f"{self._seed}/{name}"

    def take(self, start: int, count: int) -> Rows[S]:
        positions = np.arange(start, start + count)
        if self._mixture:
            sources, places = self._mixture.locate(positions)
            for source, selection in enumerate(self._selections):
                places[sources == source] = cycle(places[sources == source], len(selection), self._key(source))
        else:
            joined = cycle(positions, len(self), self._key("all"))
            sources = np.searchsorted(self._starts, joined, side="right") - 1
            places = joined - self._starts[sources]
        for source, selection in enumerate(self._selections):
            places[sources == source] = selection.rows(places[sources == source])
        return Rows([selection.index for selection in self._selections], sources, places)

    def in_batches(self, size: int) -> Iterator[Rows[S]]:
        """One epoch."""
        for start in range(0, len(self), size):
            yield self.take(start, min(size, len(self) - start))


class Splits[S]:
    """Indexes every source. With `enforce_budget` off, bad rows are only counted.

    `open_index` takes a source's parts and the bad rows that it may still skip.
    """

    def __init__(
        self,
        config: DataConfig,
        seed: int,
        open_index: Callable[[list[Part], int | None], RowIndex[S]],
        enforce_budget: bool = True,
    ) -> None:
        self.config = config
        if self.config.train is None:
            raise ConfigError("data.train is not set. Add data.train=PATH.")
        self._open_index = open_index
        self._enforce_budget = enforce_budget
        self.indexes: list[tuple[str, RowIndex[S]]] = []
        self._notices: list[str] = []
        self._trained_parts: set[str] = set()

        sources = expand_sources(as_list(self.config.train))
        train = [Selection(index, self._held_out(index)) for index in (self._open(s, False) for s in sources)]
        held = [Selection(s.index, s.held_out, is_validation=True) for s in train if s.held_out]
        held_sources = expand_sources(as_list(self.config.validation), validation=True)
        held += [Selection(self._open(source, True)) for source in held_sources]
        if self.config.validation_share and not held:
            raise DataError("data.validation_share needs a source with at least two rows.")
        weights = [source.weight for source in sources if source.weight] or None
        self.train = Stream(train, weights, seed if self.config.shuffle else None)
        self.validation = Stream(held, None, None) if held else None

    @property
    def bad_rows(self) -> int:
        return sum(index.findings.bad_rows for _, index in self.indexes)

    def budget_error(self) -> DataError | None:
        examples = [example for _, index in self.indexes for example in index.findings.bad_examples]
        return bad_rows_error(examples, self.config.max_bad_rows) if self.bad_rows > self.config.max_bad_rows else None

    def _open(self, source: SourceConfig, validation: bool) -> RowIndex[S]:
        parts = find_parts(
            source, validation=validation, notices=self._notices, captions=self.config.reads_caption_files
        )
        if not validation:
            self._trained_parts |= {str(part.identity) for part in parts}
        elif any(str(part.identity) in self._trained_parts for part in parts):
            self._notices.append(f"{source.path} is also trained on, so the validation loss will flatter the model")
        budget = self.config.max_bad_rows - self.bad_rows if self._enforce_budget else None
        index = self._open_index(parts, budget)
        self.admit(source.path, index)
        return index

    def admit(self, name: str, index: RowIndex[S]) -> None:
        """Counts a source's bad rows against the budget, and refuses one with nothing to train on."""
        self.indexes.append((name, index))
        error = self.budget_error() if self._enforce_budget else None
        if error:
            raise error
        if not len(index):
            examples = index.findings.bad_examples
            cause = f"none of its {index.findings.rows:,} rows is usable. {examples[0]}" if examples else "it is empty"
            raise DataError(f"{name} has nothing to train on: {cause}.")

    def _held_out(self, index: RowIndex[S]) -> int:
        share = self.config.validation_share
        return min(max(round(len(index) * share), 1), len(index) - 1) if share else 0

    def notices(self) -> list[str]:
        """All that was guessed, skipped or cut."""
        notices = list(self._notices)
        for name, index in self.indexes:
            found = index.findings
            notices += [notice if notice.startswith(name) else f"{name}: {notice}" for notice in found.notices]
            if found.bad_rows and not self.budget_error():
                notices.append(
                    f"{name}: skipped {found.bad_rows:,} of {found.rows:,} rows, first {found.bad_examples[0]}"
                )
            if found.overlong_rows and self.config.overlong == "truncate":
                notices.append(
                    f"{name}: {found.overlong_tokens:,} tokens cut from {found.overlong_rows:,} over-long rows"
                )
            notices += [f"{name}: in {count:,} rows, {remark}" for remark, count in found.remarks.items()]
            if found.documents and self.config.loss_on != "all":
                notices.append(f"{name}: {found.documents:,} rows are plain text, so all their tokens are trained")
        return notices


class Dataset(Splits[Sample]):
    """Chats, pairs or documents, as tokens."""

    def __init__(self, encoder: Encoder, seed: int, enforce_budget: bool = True) -> None:
        self.encoder = encoder
        super().__init__(encoder.config, seed, lambda parts, budget: Index(parts, encoder, budget), enforce_budget)

    @property
    def has_chats(self) -> bool:
        return any(i.findings.rows > i.findings.bad_rows + i.findings.documents for _, i in self.indexes)

    def notices(self) -> list[str]:
        notices = super().notices()
        if self.has_chats and not self.encoder.end_of_turn_tokens:
            notices.append(
                "the chat template ends a reply with no token of its own, so the model is not taught to stop "
                "(model.add_tokens makes a token of the template's closing text)"
            )
        if self.has_chats and not self.encoder.has_own_template:
            notices.append("the tokenizer has no chat template, so chats are written as `User: ... Assistant: ...`")
        return notices
