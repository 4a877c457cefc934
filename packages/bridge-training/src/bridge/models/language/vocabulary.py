"""`model.add_tokens`: new special tokens, and their rows in the embedding and the head.

A new row starts as the mean of the rows of the tokens that were there, so the model's predictions hardly change.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bridge.nn.pieces import Piece
from bridge.nn.weights import StoredWeights

_ROWS_AT_ONCE = 4096


def add_tokens(tokenizer: Any, tokens: list[str]) -> range:
    """Adds special tokens, and returns the ids that are new. A token that the tokenizer has keeps its id."""
    before = max(tokenizer.get_vocab().values()) + 1
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in tokens if token not in known], special_tokens=True)
    return range(before, max(tokenizer.get_vocab().values()) + 1)


def vocabulary_modules(model: Any) -> tuple[str, ...]:
    """The paths of a transformers model's embedding and head."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    return tuple(path for path, module in model.named_modules() if module in tables)


def vocabulary_tensors(model: Any) -> dict[str, Tensor]:
    """The tensors with a row for each token, by name. A tied one comes under both of its names."""
    return {
        f"{path}.{name}": tensor
        for path in vocabulary_modules(model)
        for name, tensor in model.get_submodule(path).named_parameters(recurse=False)
    }


@dataclass(frozen=True)
class Growth:
    """How new tokens change the embedding and the head."""

    stored_size: int
    """The rows that the source has. Some models have spare ones, which the new tokens take."""
    new_ids: range

    @property
    def size(self) -> int:
        return max(self.stored_size, self.new_ids.stop)

    @property
    def known_rows(self) -> int:
        return min(self.stored_size, self.new_ids.start)

    @property
    def new_rows(self) -> range:
        """The rows of the new tokens, and of any that the tokenizer had and the model had no row for."""
        return range(self.known_rows, self.new_ids.stop)

    @torch.no_grad()
    def apply(self, model: Any) -> None:
        """Resizes a transformers model that has the source's weights, and fills its new rows."""
        if self.size > self.stored_size:
            model.resize_token_embeddings(self.size, mean_resizing=False)
        for tensor in vocabulary_tensors(model).values():
            tensor[self.known_rows : self.new_ids.stop] = tensor[: self.known_rows].mean(0, dtype=torch.float32)


class GrownWeights(StoredWeights):
    """A source's weights with the new rows in the tensors called `names`."""

    def __init__(self, stored: StoredWeights, names: Collection[str], growth: Growth) -> None:
        self.name = stored.name
        self.shapes = dict(stored.shapes)
        self._stored = stored
        self._growth = growth
        self._grown = {name for name in names if self.shapes.get(name, ())[:1] == (growth.stored_size,)}
        for name in self._grown:
            self.shapes[name] = (growth.size, *self.shapes[name][1:])
        self._mean = cache(self._mean_row)

    def _rows(self, name: str, start: int, stop: int) -> Tensor:
        shape = self._stored.shapes[name]
        row_shape = shape[1:]
        corner = (start,) + (0,) * len(row_shape)
        return self._stored.read(Piece(name, shape, corner, (stop - start, *row_shape)))

    def _mean_row(self, name: str) -> Tensor:
        count = self._growth.known_rows
        starts = range(0, count, _ROWS_AT_ONCE)
        sums = [self._rows(name, start, min(start + _ROWS_AT_ONCE, count)).double().sum(0) for start in starts]
        return (torch.stack(sums).sum(0) / count).float()

    def read(self, piece: Piece) -> Tensor:
        if piece.name not in self._grown:
            return self._stored.read(piece)
        first = piece.offset[0]
        stop = first + piece.shape[0]
        rows = torch.empty(piece.shape[0], *self.shapes[piece.name][1:])
        stored_stop = min(stop, self._growth.stored_size)
        if first < stored_stop:
            rows[: stored_stop - first] = self._rows(piece.name, first, stored_stop)
        new = self._growth.new_rows
        rows[max(new.start - first, 0) : max(new.stop - first, 0)] = self._mean(piece.name)
        return rows[(slice(None), *piece.box[1:])]
