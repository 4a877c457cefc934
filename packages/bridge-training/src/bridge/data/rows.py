"""What readers yield, and how a row is refused."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

MAX_ROW_SIZE = 64 << 20
MAX_ROW_SIZE_TEXT = "the limit of 64 MiB for one row"


class BadRowError(Exception):
    """One row cannot be used. Counts against `data.max_bad_rows`."""


class Position(int):
    """A row's number in a text file whose lines do not tell rows apart, such as a JSON array."""


def origin_of(place: str, number: int) -> str:
    """Names a row in a message. `place` is a part's, such as `a.json, line`."""
    if isinstance(number, Position):
        return f"{place.rpartition(',')[0]}, row {number}"
    return f"{place} {number}"


class Row(NamedTuple):
    number: int
    """The line it starts on, or its position from 1 in a file without lines."""
    value: Any
    """What was read, or the `BadRowError` that says why nothing was."""


class FlatRow(dict[str, str]):
    """A row of a format whose cells can hold nothing but text."""


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None
    named_columns: frozenset[str] = frozenset()
    notify: Callable[[str], None] = field(default=lambda notice: None)
    """Told of each guess a reader makes, so that none is silent."""
    media: bool = False
    """Whether a shard's images, videos and recordings are wanted."""


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`" Tool Calls"` and `"tool_calls"` are the same column."""
    return "_".join(name.replace("-", " ").lower().split())
