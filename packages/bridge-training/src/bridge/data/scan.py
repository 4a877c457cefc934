"""One pass over a source's rows, in order, on several threads, under the bad-row policy."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from bridge.data.columns import Leftovers
from bridge.data.config import DataConfig
from bridge.data.energon.stores import StoreError
from bridge.data.formats.shard_checksums import DamagedShardError
from bridge.data.records import Record, has_instruction, recognise
from bridge.data.rows import BadRowError, ReadOptions, Row, origin_of, plain_name
from bridge.data.sources import Part
from bridge.errors import ConfigError, DataError, some_of

ROWS_PER_TASK = 32
LISTED_BAD_ROWS = 100
MAX_DEFAULT_WORKERS = 16

type _Outcome[T] = tuple[int, T | BadRowError, Leftovers]
"""A row's number, what became of it, and what it left unused."""


@dataclass
class Findings:
    """Everything about a source that did not simply become a sample."""

    rows: int = 0
    bad_rows: int = 0
    bad_examples: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def refuse(self, description: str) -> None:
        self.bad_rows += 1
        if len(self.bad_examples) < LISTED_BAD_ROWS:
            self.bad_examples.append(description.removesuffix("."))


def bad_rows_error(examples: list[str], budget: int) -> DataError:
    if budget == 0:
        return DataError(f"{examples[0]}. (data.max_bad_rows=N skips up to N such rows; `bridge check` lists them.)")
    listing = "".join(f"\n  {example}" for example in examples[:5])
    return DataError(f"More bad rows than data.max_bad_rows={budget} allows. The first are:{listing}")


def worker_count(config: DataConfig) -> int:
    return config.workers or min(len(os.sched_getaffinity(0)), MAX_DEFAULT_WORKERS)


def rows_until_damage(part: Part, options: ReadOptions) -> Iterator[Row]:
    """Damage to the part as a whole ends it with a row numbered 0."""
    count = 0
    try:
        for row in part.rows(options):
            count += 1
            yield row
    except (DamagedShardError, StoreError):
        raise
    except DataError as error:
        if count:
            options.notify(
                f"{str(error).removesuffix('.')}. All of that file after its first {count:,} rows was skipped"
            )
        yield Row(0, BadRowError(error))
    else:
        if not count:
            options.notify(f"{part.place.rpartition(',')[0]} has no rows")


def _batches(parts: list[Part], options: ReadOptions) -> Iterator[tuple[int, tuple[Row, ...], bool]]:
    """Each batch with its part's number, and whether that part has had Alpaca rows so far."""
    for number, part in enumerate(parts):
        among_instructions = False
        for rows in batched(rows_until_damage(part, options), ROWS_PER_TASK):
            among_instructions = among_instructions or any(has_instruction(row.value) for row in rows)
            yield number, rows, among_instructions


class _Unused:
    """The leftovers of all rows, each named once."""

    def __init__(self) -> None:
        self._columns: dict[str, None] = {}
        self._keys: dict[str, None] = {}
        self._notes: dict[str, None] = {}

    def add(self, left: Leftovers) -> None:
        for seen, names in ((self._columns, left.columns), (self._keys, left.keys), (self._notes, left.notes)):
            if names and len(seen) < LISTED_BAD_ROWS:
                seen.update(dict.fromkeys(names))

    def notices(self) -> list[str]:
        notices = list(self._notes)
        if self._columns:
            notices.append(f"columns not used: {some_of(self._columns, shown=10)}")
        if self._keys:
            notices.append(f"keys inside messages not used: {some_of(self._keys, shown=10)}")
        return notices


def scan[T](
    parts: list[Part],
    config: DataConfig,
    convert: Callable[[Record], T],
    findings: Findings,
    budget: int | None,
    media: bool = False,
    read: Callable[..., tuple[Record, Leftovers]] = recognise,
) -> Iterator[tuple[int, int, T]]:
    """Yields (part, row number, converted record) for each good row, and stops past `budget` bad ones.

    An unreadable file counts as one bad row, and the rows before the damage are kept. With `media`, chats may
    hold images, videos and recordings.
    """
    if config.media_root and not media:
        raise ConfigError("data.media_root has no effect, since this recipe trains on text alone.")
    named = frozenset(map(plain_name, config.columns.named().values()))
    options = ReadOptions(config.encoding, named, findings.notices.append, media)
    unused = _Unused()

    def work(part: Part, rows: tuple[Row, ...], among_instructions: bool) -> list[_Outcome[T]]:
        folder = config.media_folder(part.folder) if media else None
        outcomes: list[_Outcome[T]] = []
        for row in rows:
            try:
                record, left = read(row.value, config.columns, folder, among_instructions)
                outcomes.append((row.number, convert(record), left))
            except BadRowError as error:
                outcomes.append((row.number, error, Leftovers()))
        return outcomes

    def collect(part: int, task: Future[list[_Outcome[T]]]) -> Iterator[tuple[int, int, T]]:
        for number, result, left in task.result():
            findings.rows += 1
            if isinstance(result, BadRowError):
                findings.refuse(f"{origin_of(parts[part].place, number)}: {result}" if number else str(result))
                if budget is not None and findings.bad_rows > budget:
                    raise bad_rows_error(findings.bad_examples, config.max_bad_rows)
            else:
                unused.add(left)
                yield part, number, result

    # The threads below are the parallelism; a second pool inside the tokenizer would fight them.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    workers = worker_count(config)
    columns = "Reading files", BarColumn(), MofNCompleteColumn(), "{task.fields[rows]:,} rows", TimeElapsedColumn()
    progress = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    with ThreadPoolExecutor(workers) as pool, progress:
        counter = progress.add_task("", total=len(parts), rows=0)
        running: deque[tuple[int, Future[list[_Outcome[T]]]]] = deque()
        for part, rows, among_instructions in _batches(parts, options):
            running.append((part, pool.submit(work, parts[part], rows, among_instructions)))
            if len(running) > 2 * workers:
                yield from collect(*running.popleft())
                progress.update(counter, completed=part, rows=findings.rows)
        while running:
            yield from collect(*running.popleft())
    findings.notices += unused.notices()
