"""The pass over a source.

Workers build the blocks in any order, together with those of every other rank that shares the cache. This process
follows them in the order of the rows, so the first bad row is the one that is reported. It builds whatever a worker
leaves undone. So an error in a worker is met again here, and raised as if there were no workers.
"""

import time
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from bridge.data.indexing.blocks import BlockFindings, StoredBlock
from bridge.data.indexing.indexer import Indexer, IndexFindings
from bridge.data.indexing.parts import Ending, PartBlocks
from bridge.data.progress import PassProgress
from bridge.data.rows import Position
from bridge.data.scan import LISTED_BAD_ROWS, Unused, bad_rows_error
from bridge.data.workers import can_fork, start_worker, stop_workers

SECONDS_BEFORE_WORKERS = 0.15
"""A pass that is over by then would gain nothing from them."""
_SECONDS_BETWEEN_LOOKS = 0.02
_EXHAUSTED = object()

type AnyPartBlocks = PartBlocks[Any, Any]


def _fill(part: AnyPartBlocks) -> None:
    if not part.is_complete():
        for _ in part.fill():
            pass


def _work_through(parts: list[AnyPartBlocks]) -> None:
    """Whole files come first, since every process that shares a file has to read all of it."""
    for part in parts:
        with part.claimed() as is_ours:
            if is_ours:
                _fill(part)
    for part in parts:
        _fill(part)


class IndexPass:
    """Stops at more than `budget` bad rows."""

    def __init__(
        self, parts: list[AnyPartBlocks], indexer: Indexer[Any, Any], budget: int | None, workers: int
    ) -> None:
        self.findings = IndexFindings()
        self.block_counts: list[int] = []
        """Of each part that is done."""
        self._parts = parts
        self._indexer = indexer
        self._budget = budget
        self._unused = Unused()
        self._workers_to_start = workers if workers > 1 and can_fork() else 0
        self._workers: list[BaseProcess] = []
        self._seconds_alone = 0.0
        self._progress = PassProgress("Indexing", len(parts), "files")

    def run(self) -> None:
        try:
            with self._progress:
                for part in self._parts:
                    ending = self._follow(part)
                    self.findings.notices += ending.notices
                    self.block_counts.append(ending.blocks)
        finally:
            stop_workers(self._workers)
        self.findings.notices += self._unused.notices()

    def _follow(self, part: AnyPartBlocks) -> Ending:
        """Counts each block of a part in turn, and sees to it that there is one."""
        number = 0
        filling: Iterator[None] | None = None
        has_read_all = False
        while True:
            self._progress.update(len(self.block_counts), f"{self.findings.rows:,} rows")
            if part.path(number).exists():
                self._count(part, StoredBlock(part.path(number)).findings)
                number += 1
                continue
            ending = part.ending()
            if ending is not None and number >= ending.blocks:
                return ending
            if self._are_workers_busy():
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                continue
            if filling is None and (has_read_all or self._workers):
                part.wait_for(number)  # another rank may be building it
                if part.path(number).exists() or part.ending() != ending:
                    continue
            filling = filling or part.fill()
            started = time.monotonic()
            if next(filling, _EXHAUSTED) is _EXHAUSTED:
                filling = None
                has_read_all = True
            self._seconds_alone += time.monotonic() - started

    def _are_workers_busy(self) -> bool:
        """Starts them once the pass has proved long enough."""
        if self._workers_to_start and self._seconds_alone >= SECONDS_BEFORE_WORKERS:
            remaining = self._parts[len(self.block_counts) :]
            for _ in range(self._workers_to_start):
                self._workers.append(start_worker(lambda: _work_through(remaining)))
            self._workers_to_start = 0
        statuses = {worker.exitcode for worker in self._workers}
        has_failed = bool(statuses - {None, 0})
        return None in statuses and not has_failed

    def _count(self, part: AnyPartBlocks, block: BlockFindings) -> None:
        findings = self.findings
        findings.rows += block.rows
        findings.bad_rows += block.bad_rows
        findings.documents += block.documents
        findings.overlong_rows += block.overlong_rows
        findings.overlong_tokens += block.overlong_tokens
        self._unused.add(**block.unused)
        for remark, count in block.remarks.items():
            if remark in findings.remarks or len(findings.remarks) < LISTED_BAD_ROWS:
                findings.remarks[remark] = findings.remarks.get(remark, 0) + count
        room = LISTED_BAD_ROWS - len(findings.bad_examples)
        for number, is_position, reason in block.refusals[:room]:
            origin = self._indexer.origin(part.part, Position(number) if is_position else number) if number else None
            description = f"{origin}: {reason}" if origin else reason
            findings.bad_examples.append(description.removesuffix("."))
        if self._budget is not None and findings.bad_rows > self._budget:
            until_exceeded = findings.bad_examples[: self._budget + 1]
            raise bad_rows_error(until_exceeded, self._indexer.config.max_bad_rows)
