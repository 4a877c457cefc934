"""Oumi's two collators for text."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bridge.builders.configs import TrainTarget
from bridge.builders.data.settings import MARKER_OPTIONS, trains_last_turn
from bridge.builders.errors import DatasetError, NoPaddingError, warn
from bridge.builders.markers import ReplyFinder, choose_markers
from bridge.builders.processing import IGNORE_INDEX
from bridge.data.rows import BadRowError
from bridge.data.token_rows import MASK_COLUMNS, integers

type Columns = dict[str, NDArray[np.int64]]
type Marker = str | Sequence[int] | None


def is_numeric(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, Number | Tensor | np.ndarray)


class TextCollatorWithPadding:
    """Pads to the longest row, on the tokenizer's side, and cuts tails at `max_length`."""

    def __init__(
        self, tokenizer: Any, *, max_length: int | None = None, label_ignore_index: int | None = IGNORE_INDEX
    ) -> None:
        if getattr(tokenizer, "pad_token_id", None) is None or not getattr(tokenizer, "padding_side", None):
            raise NoPaddingError("A collator needs a pad token and a padding side. Set model.tokenizer_pad_token.")
        self.tokenizer = tokenizer
        self.max_length = max_length if max_length and max_length > 0 else None
        self.ignore_index = tokenizer.pad_token_id if label_ignore_index is None else label_ignore_index
        self.tokens_cut = 0

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        try:
            return self._padded([self._cut(self._columns(row), row) for row in rows])
        except BadRowError as error:
            raise DatasetError(f"A row given to the collator {error}.") from None

    def _columns(self, row: Mapping[str, Any]) -> Columns:
        if row.get("input_ids") is None:
            raise BadRowError(f"has no input_ids, only {', '.join(row) or 'nothing'}")
        names = ("input_ids", "attention_mask", "labels", "position_ids")
        columns = {name: integers(row[name], name) for name in names if row.get(name) is not None}
        for mask in (integers(row[name], name) for name in MASK_COLUMNS if row.get(name) is not None):
            columns["labels"] = np.where(mask, columns.get("labels", columns["input_ids"]), IGNORE_INDEX)
        return columns

    def _cut(self, columns: Columns, row: Mapping[str, Any]) -> Columns:
        excess = len(columns["input_ids"]) - self.max_length if self.max_length else 0
        if excess > 0:
            warn(f"Rows are being cut to the collator's max_length of {self.max_length} tokens.")
            self.tokens_cut += excess
        return {name: values[: self.max_length] for name, values in columns.items()}

    def _padded(self, rows: list[Columns]) -> dict[str, Tensor]:
        given = {name for row in rows for name in row}
        # Positions that start again keep packed samples apart, but only in a batch that has no attention mask.
        is_packed = any("position_ids" in row and "attention_mask" not in row for row in rows)
        longest = max(len(row["input_ids"]) for row in rows)
        batch: dict[str, list[NDArray[np.int64]]] = {}
        for row in rows:
            tokens = row["input_ids"]
            room = longest - len(row["input_ids"])
            whole = {"attention_mask": np.ones_like(tokens), "labels": tokens, "position_ids": np.arange(len(tokens))}
            whole |= row
            whole["labels"] = np.where(whole["labels"] < 0, self.ignore_index, whole["labels"])
            padding = {"input_ids": self.tokenizer.pad_token_id, "labels": self.ignore_index}
            sides = (room, 0) if self.tokenizer.padding_side == "left" and not is_packed else (0, room)
            for name, values in whole.items():
                is_wanted = not is_packed if name == "attention_mask" else name in given
                if is_wanted:
                    batch.setdefault(name, []).append(np.pad(values, sides, constant_values=padding.get(name, 0)))
        return {name: torch.from_numpy(np.stack(values)) for name, values in batch.items()}


class TextCompletionsCollatorWithPadding(TextCollatorWithPadding):
    """Also takes the loss off everything but the assistant's replies."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int | None = None,
        label_ignore_index: int | None = IGNORE_INDEX,
        train_target: TrainTarget | str | None = None,
        response_template: Marker = None,
        end_of_turn_template: Marker = None,
        instruction_template: Marker = None,
    ) -> None:
        super().__init__(tokenizer, max_length=max_length, label_ignore_index=label_ignore_index)
        given = response_template, end_of_turn_template, instruction_template
        options = dict(zip(MARKER_OPTIONS, given, strict=True))
        self._last_only = trains_last_turn({"train_target": train_target, **options})
        chosen = choose_markers(tokenizer, *given, to_the_end=self._last_only)
        self.markers = (chosen, self._last_only)
        self._finder = ReplyFinder(tokenizer, chosen)

    def _columns(self, row: Mapping[str, Any]) -> Columns:
        columns = super()._columns(row)
        tokens = columns["input_ids"]
        labels = columns.get("labels", columns["input_ids"])
        is_marked = any(row.get(name) is not None for name in MASK_COLUMNS)
        restarts = np.flatnonzero(columns.get("position_ids", tokens[:0])[1:] == 0) + 1
        trained = np.zeros(len(tokens), bool)
        for sample, own, marks in zip(*(np.split(v, restarts) for v in (tokens, labels, trained)), strict=True):
            edges = np.flatnonzero(np.diff(own >= 0, prepend=False, append=False)).reshape(-1, 2)
            replies = [slice(*pair) for pair in edges] if is_marked else self._finder.replies(sample)
            for reply in replies[-1:] if self._last_only else replies:
                marks[reply] = True
        if not trained.any():
            warn(f"A row has no {self.markers[0].response!r}, so none of its tokens is trained.")
        return columns | {"labels": np.where(trained & (columns.get("attention_mask", 1) != 0), labels, IGNORE_INDEX)}
