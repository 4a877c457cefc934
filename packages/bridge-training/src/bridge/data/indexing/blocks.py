"""One file of the index, with what became of some consecutive rows.

It holds each sample's record, then each sample's entry, then JSON that describes the rows, then a trailer with the
sizes and checksums of those three.
"""

import json
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from bridge.checksums import DamageError, checksum, new_hash
from bridge.data.cache import file_state
from bridge.data.fitting import OverlongRowError
from bridge.data.rows import BadRowError, Position
from bridge.data.scan import LISTED_BAD_ROWS, Unused

type Fields = list[Any]

# `block` and `part` are filled in by the table.
_COMMON_FIELDS: Fields = [
    ("block", "<i4"),
    ("part", "<i4"),
    ("number", "<i8"),
    ("is_position", "?"),
    ("start", "<i8"),
    ("size", "<i8"),
    ("checksum", "<u8"),
    ("digest", "<u8"),
]
_TRAILER = struct.Struct("<QQQ")
"""The size of the records, the size of the entries, and the records' checksum."""
_CHECKSUM = struct.Struct("<Q")
"""Of all that follows the records."""
_READ_BYTES = 4 << 20


def entry_type(columns: Fields) -> np.dtype[Any]:
    return np.dtype([*_COMMON_FIELDS, *columns])


@dataclass
class BlockFindings:
    rows: int = 0
    bad_rows: int = 0
    refusals: list[tuple[int, bool, str]] = field(default_factory=list)
    """The first bad rows: each one's number, whether that is a `Position`, and the reason."""
    documents: int = 0
    overlong_rows: int = 0
    overlong_tokens: int = 0
    remarks: dict[str, int] = field(default_factory=dict)
    unused: dict[str, list[str]] = field(default_factory=dict)
    watched: list[list[Any]] = field(default_factory=list)
    """The states of the files that the rows name, to be compared at every start."""
    trusted: list[list[Any]] = field(default_factory=list)
    """The same for those that are compared only when the table is made anew."""


class BlockWriter:
    def __init__(self, file: IO[bytes], columns: Fields) -> None:
        self.findings = BlockFindings()
        self.unused = Unused()
        self._file = file
        self._entry_type = entry_type(columns)
        self._entries: list[tuple[Any, ...]] = []
        self._size = 0
        self._running = new_hash()

    def accept(self, remarks: Iterable[str] = (), excess: int = 0) -> None:
        """Counts a good row, whose samples follow. `excess` are its tokens past the limit."""
        findings = self.findings
        findings.rows += 1
        if excess:
            findings.overlong_rows += 1
            findings.overlong_tokens += excess
        for remark in remarks:
            if remark in findings.remarks or len(findings.remarks) < LISTED_BAD_ROWS:
                findings.remarks[remark] = findings.remarks.get(remark, 0) + 1

    def add_sample(self, number: int, columns: tuple[Any, ...], record: bytes, digest: int) -> None:
        """`digest` is a checksum of what the sample teaches, wherever it is stored."""
        place = number, isinstance(number, Position), self._size, len(record)
        self._entries.append((0, 0, *place, checksum(record), digest, *columns))
        self._file.write(record)
        self._running.update(record)
        self._size += len(record)

    def refuse(self, number: int, error: BadRowError) -> None:
        """With the number 0, the error names the place itself."""
        self.accept(excess=error.excess if isinstance(error, OverlongRowError) else 0)
        self.findings.bad_rows += 1
        if len(self.findings.refusals) < LISTED_BAD_ROWS:
            self.findings.refusals.append((number, isinstance(number, Position), str(error)))

    def watch(self, paths: Iterable[Path], at_every_start: bool = True) -> None:
        """Has the block built anew once one of these files changes, appears or goes."""
        states = self.findings.watched if at_every_start else self.findings.trusted
        states += [file_state(str(path.absolute())) for path in paths]

    def finish(self) -> None:
        self.findings.unused = self.unused.names()
        entries = np.array(self._entries, self._entry_type).tobytes()
        described = json.dumps(vars(self.findings)).encode()
        tail = entries + described + _TRAILER.pack(self._size, len(entries), self._running.intdigest())
        self._file.write(tail + _CHECKSUM.pack(checksum(tail)))


class StoredBlock:
    """Reads all of a block but its records. Raises `DamageError` if that is not what was written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        ending = _TRAILER.size + _CHECKSUM.size
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            if size < ending:
                raise DamageError(f"{path.name} is cut short")
            file.seek(size - ending)
            self.records_size, entries_size, self._records_checksum = _TRAILER.unpack(file.read(_TRAILER.size))
            (self.checksum,) = _CHECKSUM.unpack(file.read())
            file.seek(min(self.records_size, size))
            tail = file.read()[: -_CHECKSUM.size]
        if checksum(tail) != self.checksum:
            raise DamageError(f"{path.name} does not match its checksum")
        self._entries = tail[:entries_size]
        self.findings = BlockFindings(**json.loads(tail[entries_size : -_TRAILER.size]))

    def entries(self, columns: Fields) -> NDArray[Any]:
        return np.frombuffer(self._entries, entry_type(columns)).copy()

    def verify_records(self) -> None:
        running = new_hash()
        with self.path.open("rb") as file:
            for start in range(0, self.records_size, _READ_BYTES):
                running.update(file.read(min(_READ_BYTES, self.records_size - start)))
        if running.intdigest() != self._records_checksum:
            raise DamageError(f"{self.path.name} does not match its checksum")

    def is_current(self) -> bool:
        states = self.findings.watched + self.findings.trusted
        return all(file_state(state[0]) == state for state in states)
