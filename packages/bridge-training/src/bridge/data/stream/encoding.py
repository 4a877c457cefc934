"""What a task gives a stream: the way from one row to its samples."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bridge.data.energon.stores import StoreError
from bridge.data.rows import BadRowError
from bridge.data.stream.slices import ExcludedError, StreamRow


class StreamedSample[C](NamedTuple):
    """Goes to every rank, so media and latents are named by their place wherever they have one."""

    content: C
    columns: dict[str, Any]
    """What an index would know of it, such as its `length` and `labels`."""


@dataclass
class EncodedRow[C]:
    samples: list[StreamedSample[C]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """What was guessed, cut or left unused. Each is shown for the first row that has it."""
    is_document: bool = False
    excess: int = 0
    """Tokens past `data.max_length`."""
    refusal: str | None = None
    """Why the row is bad, with its origin."""
    origin: str = ""


class StreamEncoder[C](ABC):
    """Runs in forked workers. What it makes of a row may depend on nothing but the row."""

    named_columns: frozenset[str] = frozenset()
    """Those that tell a CSV file's header."""

    def survey(self, rows: list[StreamRow]) -> None:  # noqa: B027
        """Sees a few rows of each source, the same in every run, before any is encoded."""

    @abstractmethod
    def encode(self, row: StreamRow) -> EncodedRow[C]:
        """Raises `BadRowError` for a row that cannot be used."""

    def digest(self, content: C) -> bytes:
        """Of what a sample teaches. A run does not resume if that has changed for its first few."""
        return b""

    def outcome(self, row: StreamRow | None) -> EncodedRow[C]:
        if row is None:
            return EncodedRow()
        try:
            encoded = self.encode(row)
        except ExcludedError:
            return EncodedRow()
        except BadRowError as error:
            return EncodedRow(refusal=f"{row.origin}: {error}".removesuffix("."), origin=row.origin)
        except OSError as error:
            raise StoreError(f"{row.origin} cannot be read: {error}. Restore it, and run the same command.") from None
        encoded.origin = row.origin
        return encoded
