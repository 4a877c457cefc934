"""The blocks of one data file.

Where a block ends follows from the rows alone, so any process on any node can build any block. A lock on one byte of a
file keeps two from building the same one, and the system releases it when its holder dies.
"""

import errno
import fcntl
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import batched, groupby
from pathlib import Path
from typing import NamedTuple

from bridge.checksums import DamageError, Listing, listing_of
from bridge.data import cache
from bridge.data.indexing.blocks import BlockWriter, StoredBlock
from bridge.data.indexing.indexer import Indexable, Indexer

LIGHTEST_BLOCK = 512
HEAVIEST_BLOCK = 8192
"""In short text rows, of which a core indexes a few thousand a second."""
_GROWTH = 8
_ROWS_AT_ONCE = 64
_ENDING = "ending.json"


class Ending(NamedTuple):
    """What is known once a part has been read to its end."""

    blocks: int
    notices: list[str]


class _BlockNumbers[R]:
    """Gives each row in turn its block. Blocks grow, so a small file has several and a large one not too many."""

    def __init__(self, weight: Callable[[R], int]) -> None:
        self._weight = weight
        self._number = 0
        self._total = 0
        self._end = LIGHTEST_BLOCK

    def __call__(self, row: R) -> int:
        if self._total >= self._end:
            self._number += 1
            self._end = self._total + min(max(self._total // _GROWTH, LIGHTEST_BLOCK), HEAVIEST_BLOCK)
        self._total += self._weight(row)
        return self._number


@contextmanager
def _locking(path: Path, place: int, wait: bool) -> Iterator[bool]:
    """Gives whether this process holds the lock. A forked process does not inherit it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        is_held = True
        try:
            fcntl.lockf(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            is_held = False
        yield is_held


def _start_of(part: Indexable) -> str | None:
    """Where the paths in its rows start. Links in two folders may lead to one file, and mean other media."""
    folder = getattr(part, "folder", None)
    return folder and str(folder.absolute())


class PartBlocks[P: Indexable, R]:
    def __init__(self, part: P, indexer: Indexer[P, R]) -> None:
        self.part = part
        self.folder = cache.folder_for("index/files", [indexer.identity, part.place, part.identity, _start_of(part)])
        self._indexer = indexer

    def path(self, number: int) -> Path:
        return self.folder / f"{number}.block"

    def ending(self) -> Ending | None:
        try:
            content = Listing(self.folder / _ENDING, self.folder).content
        except DamageError:  # or absent; reading the part writes it again
            return None
        return Ending(content["blocks"], content["notices"])

    def _stored_numbers(self) -> set[int]:
        return {int(path.stem) for path in self.folder.glob("*.block")}

    def is_complete(self) -> bool:
        ending = self.ending()
        return ending is not None and self._stored_numbers().issuperset(range(ending.blocks))

    @contextmanager
    def claimed(self) -> Iterator[bool]:
        """Gives whether no other process has taken the part for its own."""
        with _locking(self.folder / "part.lock", 0, wait=False) as is_held:
            yield is_held

    def wait_for(self, number: int) -> None:
        """Returns once no process is building that block."""
        with _locking(self.folder / "blocks.lock", number, wait=True):
            pass

    def prune(self, is_sound: Callable[[StoredBlock], bool]) -> list[str]:
        """Removes the blocks that are damaged or out of date, and describes the damage."""
        damage: list[str] = []

        def stands(number: int) -> bool:
            try:
                return is_sound(StoredBlock(self.path(number)))
            except DamageError as error:
                damage.append(str(error))
            except FileNotFoundError:
                pass
            return False

        for number in sorted(self._stored_numbers()):
            if stands(number):
                continue
            with _locking(self.folder / "blocks.lock", number, wait=True):
                if not stands(number):  # another rank may have built it again by now
                    self.path(number).unlink(missing_ok=True)
        return damage

    def fill(self) -> Iterator[None]:
        """Reads the part, and builds each missing block that no other process is building. Pauses before each one."""
        notices: list[str] = []
        blocks = 0
        rows = self._indexer.rows(self.part, notices.append)
        for number, own_rows in groupby(rows, _BlockNumbers(self._indexer.weight)):
            blocks = number + 1
            yield
            if not self.path(number).exists():
                self._build(number, own_rows)
        self.folder.mkdir(parents=True, exist_ok=True)
        scratch = self.folder / f"{uuid.uuid4().hex}.partial"
        scratch.write_text(listing_of(self.folder, [], blocks=blocks, notices=notices))
        scratch.replace(self.folder / _ENDING)

    def _build(self, number: int, rows: Iterator[R]) -> None:
        path = self.path(number)
        with _locking(self.folder / "blocks.lock", number, wait=False) as is_held:
            if not is_held or path.exists():
                return
            scratch = path.with_suffix(".partial")
            with scratch.open("wb") as file:
                block = BlockWriter(file, self._indexer.columns)
                for some in batched(rows, _ROWS_AT_ONCE):
                    self._indexer.add(self.part, some, block)
                block.finish()
            scratch.replace(path)
