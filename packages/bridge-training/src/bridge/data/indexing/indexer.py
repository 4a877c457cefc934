"""What a kind of model tells the index, and what the index reports."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from bridge.data.config import DataConfig
from bridge.data.indexing.blocks import BlockWriter, Fields
from bridge.data.scan import Findings

MEDIA_WEIGHT = 64
"""Of a row with media, where a short text row has 1."""


class Indexable(Protocol):
    """A run of rows with one name, such as a file."""

    @property
    def place(self) -> str:
        """What stands before a row's number in a message."""

    @property
    def identity(self) -> Any:
        """Plain values that change whenever the rows may have."""


class Indexer[P: Indexable, R](Protocol):
    """Turns the rows `R` of parts `P` into samples. It runs in forked processes, so nothing is pickled."""

    @property
    def config(self) -> DataConfig: ...

    @property
    def identity(self) -> Any:
        """Plain values that change whenever a row may give other samples."""

    @property
    def columns(self) -> Fields:
        """The numbers that are known of each sample without reading it, as the fields of a NumPy type."""

    def rows(self, part: P, notify: Callable[[str], None]) -> Iterator[R]:
        """The same rows each time. Every process that shares a part reads all of them, so this should be cheap."""

    def weight(self, row: R) -> int:
        """About how much work the row is. It decides where blocks end."""

    def add(self, part: P, rows: Sequence[R], block: BlockWriter) -> None:
        """Accepts or refuses each row, in order."""

    def origin(self, part: P, number: int) -> str:
        """Names a row in a message."""


@dataclass
class IndexFindings(Findings):
    documents: int = 0
    overlong_rows: int = 0
    overlong_tokens: int = 0
    """Tokens past `data.max_length`, whether they were cut, moved to further samples or refused."""
    remarks: dict[str, int] = field(default_factory=dict)
    fingerprint: str = ""
    """Of what the samples teach, in order. It is the same however they are divided into files."""
