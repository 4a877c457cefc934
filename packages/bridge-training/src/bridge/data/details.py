"""What an index keeps of a row beside its tokens, for runs that score the model's own replies."""

import json
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bridge.checksums import checksum
from bridge.data.cache import damaged
from bridge.data.held_file import HeldFile, read_entries
from bridge.data.messages import Message

CHECKED_BY_ROW = ("details",)
_ENTRY = np.dtype([("start", "<i8"), ("size", "<i8"), ("checksum", "<u8")])


@dataclass(frozen=True)
class Details:
    prompt: list[Message]
    tools: list[dict[str, Any]] | None
    reply: Message | None
    """What the model should answer, if the row says."""
    columns: dict[str, Any]
    """The row's other columns."""
    has_text_prompt: bool
    """The row gave its prompt as text, and not as messages."""
    labels: list[bool] = field(default_factory=list)
    """For KTO: whether each of the row's replies is wanted."""


class DetailsWriter:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._records = stack.enter_context((folder / "details").open("wb"))
        self._entries = stack.enter_context((folder / "details_entries").open("wb"))

    def add(self, details: Details | None) -> bytes:
        """Returns what it stored."""
        assert details is not None
        record = json.dumps(vars(details)).encode()
        self._entries.write(np.array((self._records.tell(), len(record), checksum(record)), _ENTRY).data)
        self._records.write(record)
        return record


class DetailsReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries = read_entries(folder / "details_entries", _ENTRY)
        self._records = HeldFile(folder / "details")

    def __getitem__(self, row: int) -> Details:
        start, size, expected = self._entries[row].tolist()
        record = self._records.read(start, size)
        if checksum(record) != expected:
            raise damaged(self._folder)
        return Details(**json.loads(record))
