"""Rows that are already tokens, with the columns that transformers' and TRL's trainers take."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.data.records import Chat
from bridge.data.rows import BadRowError
from bridge.data.sequence import Sequence

IGNORE_INDEX = -100
MASK_COLUMNS = ("assistant_masks", "completion_mask", "loss_mask")
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids", *MASK_COLUMNS)


@dataclass
class TokenRecord(Chat):
    """The record of a row that is already tokens. It has no messages."""

    sequence: Sequence = field(kw_only=True)


def integers(values: Any, name: str) -> NDArray[np.int64]:
    """The column `name` as a flat array of whole numbers."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        array = np.zeros(())
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise BadRowError(f"has {name} that are not a flat list of whole numbers")
    return array.astype(np.int64)


def sequences_of(row: Mapping[str, Any], ignore_index: int = IGNORE_INDEX) -> list[Sequence]:
    """A row's samples, without padding. A packed row has one for each time that its positions start again."""
    columns = {name: integers(row[name], name) for name in TOKEN_COLUMNS if row.get(name) is not None}
    tokens = columns["input_ids"]
    for name, values in columns.items():
        if len(values) != len(tokens):
            raise BadRowError(f"has {len(tokens)} input_ids but {len(values)} {name}")
    is_real = columns.get("attention_mask", np.ones_like(tokens)) != 0
    if not np.array_equal(tokens[is_real], tokens[is_real].clip(0, np.iinfo(np.int32).max)):
        raise BadRowError("has input_ids that no tokenizer gives: they are negative, or over two billion")

    labels = columns.get("labels", tokens)
    trained = labels >= 0
    if "labels" in columns:
        trained &= labels != ignore_index
    for mask in columns.keys() & MASK_COLUMNS:
        trained &= columns[mask] != 0
    if (labels != tokens)[trained & is_real].any():
        raise BadRowError("has labels other than its input_ids. Give them unshifted, with -100 where not trained")

    whole = Sequence(tokens[is_real].astype(np.int32), trained[is_real])
    positions = columns.get("position_ids", np.ones_like(tokens))[is_real]
    restarts = np.flatnonzero(positions[1:] == 0) + 1
    samples = [whole.window(start, stop) for start, stop in pairwise([0, *restarts, len(whole)])]
    return [sample for sample in samples if sample.trained.any()] or samples[:1]  # padding is a sample with no label


def single_sequence(row: Mapping[str, Any]) -> tuple[Sequence, list[str]]:
    """The sequence of a row that is not packed, and the names of the columns that were not used."""
    sequences = sequences_of(row)
    if len(sequences) > 1:
        raise BadRowError("is packed already, as its position_ids start again. Give each sample a row; Bridge packs")
    return sequences[0], [name for name in row if name not in TOKEN_COLUMNS]
