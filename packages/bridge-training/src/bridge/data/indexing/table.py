"""A source's blocks, joined. The table has each sample's entry, and the records stay in the blocks."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from bridge.checksums import DamageError, checksum
from bridge.data import cache
from bridge.data.held_file import HeldFile, read_entries
from bridge.data.indexing.blocks import StoredBlock, entry_type
from bridge.data.indexing.building import IndexPass
from bridge.data.indexing.indexer import Indexable, Indexer, IndexFindings
from bridge.data.indexing.parts import PartBlocks
from bridge.data.rows import Position
from bridge.data.workers import worker_count
from bridge.errors import DataError

MAX_BYTES_CHECKED_AT_START = 1 << 30
"""Every rank would read all of a larger index at every start, so its further rows are checked only as they are used."""
_HELD_BLOCKS = 32
_ENTRIES = "entries"
_BLOCKS = "blocks.json"


class _Listed(NamedTuple):
    """A block, as the table knows it."""

    part: int
    number: int
    checksum: int


class _StartCheck:
    """Compares the records of the blocks that it is given with their checksums, until it has read its fill."""

    def __init__(self) -> None:
        self._bytes_left = MAX_BYTES_CHECKED_AT_START

    @property
    def is_spent(self) -> bool:
        return self._bytes_left <= 0

    def verify(self, block: StoredBlock) -> None:
        if not self.is_spent:
            block.verify_records()
            self._bytes_left -= block.records_size

    def is_sound(self, block: StoredBlock) -> bool:
        self.verify(block)
        return block.is_current()


class RowTable[P: Indexable]:
    """Opens the index of `parts`, and builds what is missing of it. Stops at more than `budget` bad rows."""

    def __init__(
        self, parts: Sequence[P], indexer: Indexer[P, Any], budget: int | None, workers: int | None = None
    ) -> None:
        self.parts = parts
        self._indexer = indexer
        self._stored_parts = [PartBlocks(part, indexer) for part in parts]
        self.folder = cache.folder_for("index/sources", [part.folder.name for part in self._stored_parts])
        findings = cache.stored_findings(self.folder, IndexFindings)
        self.was_cached = findings is not None and self._has_sound_blocks()
        with self._explaining():
            if findings is None or not self.was_cached:
                findings = self._build(budget, workers or worker_count(indexer.config))
            self.findings = findings
            self.entries = read_entries(self.folder / _ENTRIES, entry_type(indexer.columns))
            self._blocks = self._listed_blocks()
            # These stay readable whatever another run does to the cache. A process may hold only so many files.
            self._held = [HeldFile(self._path(block)) for block in self._blocks[:_HELD_BLOCKS]]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except DamageError:
            raise cache.damaged(self.folder) from None
        except OSError as error:
            raise cache.unwritable(self.folder, error) from None

    def _listed_blocks(self) -> list[_Listed]:
        return [_Listed(*block) for block in json.loads((self.folder / _BLOCKS).read_bytes())]

    def _path(self, block: _Listed) -> Path:
        return self._stored_parts[block.part].path(block.number)

    def _has_sound_blocks(self) -> bool:
        check = _StartCheck()
        try:
            for listed in self._listed_blocks():
                if check.is_spent:
                    break
                block = StoredBlock(self._path(listed))
                check.verify(block)
                if block.checksum != listed.checksum:
                    cache.expire(self.folder)
                    return False
        except (DamageError, OSError):
            return False
        return True

    def _build(self, budget: int | None, workers: int) -> IndexFindings:
        check = _StartCheck()
        damage = [found for part in self._stored_parts for found in part.prune(check.is_sound)]
        whole_pass = IndexPass(list(self._stored_parts), self._indexer, budget, workers)
        whole_pass.run()
        findings = cache.cached_index(self.folder, IndexFindings, lambda folder: self._join(folder, whole_pass))
        if damage:
            findings.notices.append(cache.rebuilt_notice(damage[0]))
        return findings

    def _join(self, folder: Path, whole_pass: IndexPass) -> IndexFindings:
        listed: list[_Listed] = []
        digest = hashlib.sha256()
        with (folder / _ENTRIES).open("wb") as table, (folder / cache.WATCHED).open("w") as watched:
            for part, count in enumerate(whole_pass.block_counts):
                for number in range(count):
                    block = StoredBlock(self._stored_parts[part].path(number))
                    entries = block.entries(self._indexer.columns)
                    entries["block"] = len(listed)
                    entries["part"] = part
                    table.write(entries.tobytes())
                    digest.update(entries["digest"].tobytes())
                    watched.writelines(f"{json.dumps(state)}\n" for state in block.findings.watched)
                    listed.append(_Listed(part, number, block.checksum))
        (folder / _BLOCKS).write_text(json.dumps(listed))
        whole_pass.findings.fingerprint = digest.hexdigest()
        return whole_pass.findings

    def __len__(self) -> int:
        return len(self.entries)

    def part(self, row: int) -> P:
        return self.parts[self.entries["part"][row]]

    def origin(self, row: int) -> str:
        number = int(self.entries["number"][row])
        return self._indexer.origin(self.part(row), Position(number) if self.entries["is_position"][row] else number)

    def block_path(self, row: int) -> Path:
        return self._path(self._blocks[self.entries["block"][row]])

    def record(self, row: int) -> bytes:
        """Read rather than mapped: shuffled access would soon make every block count as resident memory."""
        block, _, _, _, start, size, expected, *_ = self.entries[row].item()
        with suppress(OSError):
            file = self._held[block] if block < len(self._held) else HeldFile(self.block_path(row))
            record = file.read(start, size)
            if checksum(record) == expected:
                return record
        raise self._damaged(row)

    def _damaged(self, row: int) -> DataError:
        with suppress(OSError):
            self.block_path(row).unlink()
        return cache.damaged(self.folder)

    def expire(self) -> None:
        """Has the next run compare every file that the rows name, and build the blocks of those that changed."""
        cache.expire(self.folder)

    def remove(self) -> None:
        """Deletes the table and its blocks from the cache."""
        for folder in (self.folder, *(part.folder for part in self._stored_parts)):
            shutil.rmtree(folder, ignore_errors=True)
        self.folder.with_suffix(".lock").unlink(missing_ok=True)
