"""The samples of a stream in their order, as every rank sees them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self

from pydantic import NonNegativeInt

from bridge.data.scan import LISTED_BAD_ROWS, bad_rows_error
from bridge.data.stream.encoding import EncodedRow, StreamedSample, StreamEncoder
from bridge.data.stream.readers import Cursor
from bridge.data.stream.schedule import Schedule, Share, Turn
from bridge.errors import DataError

if TYPE_CHECKING:
    from bridge.data.stream.peers import Peers
    from bridge.data.stream.workers import EnergonWorkers

MAX_FRUITLESS_ROWS = 100_000


class BadCount(NamedTuple):
    """Of one reader. It meets the same bad rows in every pass, and they count once."""

    most: NonNegativeInt = 0
    """In any one pass."""
    passes: NonNegativeInt = 0
    in_this_pass: NonNegativeInt = 0


class StreamPlace(NamedTuple):
    position: NonNegativeInt
    """Of the round under way."""
    cursors: tuple[Cursor, ...]
    """Before that round."""
    entries_used: NonNegativeInt
    """Of the round's samples, bad rows and excluded rows."""
    samples_given: NonNegativeInt
    bad_counts: tuple[BadCount, ...]


@dataclass
class Ledger:
    """What the streams of a run have skipped and remarked on."""

    budget: int
    bad_rows: int = 0
    """Also those that were skipped before the first step, among the validation rows."""
    notes: list[str] = field(default_factory=list)
    """Not yet shown."""
    _refusals: list[str] = field(default_factory=list)
    _remarks: set[str] = field(default_factory=set)

    def take_notes(self) -> list[str]:
        notes = self.notes
        self.notes = []
        return notes

    def refuse(self, refusal: str) -> None:
        self.bad_rows += 1
        if self.bad_rows > self.budget:
            error = bad_rows_error([refusal], 0)
            if self.budget:
                error = DataError(f"{refusal}. That is one more bad row than data.max_bad_rows={self.budget} allows.")
            raise error
        if len(self._refusals) < LISTED_BAD_ROWS:
            self._refusals.append(refusal)
            is_last = len(self._refusals) == LISTED_BAD_ROWS
            self.notes.append(f"skipped {refusal}" + is_last * ". Further ones are only counted, as bad_rows")

    def remark(self, remark: str, origin: str | None = None) -> None:
        if remark not in self._remarks and len(self._remarks) < LISTED_BAD_ROWS:
            self._remarks.add(remark)
            self.notes.append(f"from {origin} on: {remark}" if origin else remark)


class _Entry[C](NamedTuple):
    turn: Turn
    row: EncodedRow[C]
    sample: StreamedSample[C] | None


class SampleStream[C](Iterator[StreamedSample[C]]):
    """Endless. Until `start`, and after `stop`, this process reads and encodes every row itself."""

    def __init__(self, schedule: Schedule, encoder: StreamEncoder[C], ledger: Ledger) -> None:
        self.schedule = schedule
        self._encoder = encoder
        self._ledger = ledger
        self._workers: tuple[EnergonWorkers[C], Peers] | None = None
        readers = len(schedule.readers)
        self._bad_counts: tuple[BadCount, ...] = ()
        self.move_to(StreamPlace(0, (Cursor(),) * readers, 0, 0, (BadCount(),) * readers))

    @property
    def place(self) -> StreamPlace:
        return StreamPlace(self._position, self._cursors, self._entries_used, self.samples_given, self._bad_counts)

    def move_to(self, place: StreamPlace) -> None:
        assert self._workers is None, "the workers cannot go back"
        self._ledger.bad_rows += sum(c.most for c in place.bad_counts) - sum(c.most for c in self._bad_counts)
        self._position = place.position
        self._cursors = place.cursors
        self._entries_used = place.entries_used
        self.samples_given = place.samples_given
        self._bad_counts = place.bad_counts
        self._entries: list[_Entry[C]] | None = None
        self._cursors_after = place.cursors
        self._own_shares: Iterator[Share[C]] | None = None

    def _shares_of(self, worker: int, workers: int) -> Iterator[Share[C]]:
        return self.schedule.shares(self._position, list(self._cursors), worker, workers, self._encoder)

    def start(self, peers: "Peers", count: int, on_start: Callable[[], None]) -> None:
        """Forks `count` workers. Every rank must then draw the same samples."""
        from bridge.data.stream.workers import EnergonWorkers

        self.move_to(self.place)
        workers = EnergonWorkers(
            lambda worker: self._shares_of(worker, peers.size * count),
            self._encoder,
            on_start,
            rank=peers.rank,
            ranks=peers.size,
            count=count,
        )
        self._workers = workers, peers

    def stop(self) -> None:
        if self._workers is not None:
            self._workers[0].close()
            self._workers = None

    def _next_shares(self) -> list[Share[C]]:
        if self._workers is not None:
            workers, peers = self._workers
            return peers.join(workers.next_round())
        self._own_shares = self._own_shares or self._shares_of(0, 1)
        share = next(self._own_shares)
        share.encode(self._encoder)
        return [share]

    def _read_round(self) -> list[_Entry[C]]:
        shares = self._next_shares()
        cursors = list(self._cursors)
        latest: dict[int, int] = {}
        for share in shares:
            if share.failure is not None:
                raise share.failure
            for notice in share.notices:
                self._ledger.remark(notice)
            for turn, _ in share.encoded:
                if turn.position > latest.get(turn.reader, -1):
                    latest[turn.reader] = turn.position
                    cursors[turn.reader] = share.cursors[turn.reader]
        self._cursors_after = tuple(cursors)
        rows = sorted((pair for share in shares for pair in share.encoded), key=lambda pair: pair[0].position)
        assert len(rows) == self.schedule.round_rows
        entries: list[_Entry[C]] = []
        for turn, row in rows:
            entries += [_Entry(turn, row, sample) for sample in row.samples] or [_Entry(turn, row, None)]
        return entries

    def _next_entry(self) -> _Entry[C]:
        if self._entries is None:
            self._entries = self._read_round()
        if self._entries_used >= len(self._entries):
            self._position += self.schedule.round_rows
            self._cursors = self._cursors_after
            self._entries_used = 0
            self._entries = self._read_round()
        return self._entries[self._entries_used]

    def _count_bad(self, turn: Turn, refusal: str) -> None:
        count = self._bad_counts[turn.reader]
        in_this_pass = 1 + (count.in_this_pass if count.passes == turn.passes else 0)
        counts = list(self._bad_counts)
        counts[turn.reader] = BadCount(max(count.most, in_this_pass), turn.passes, in_this_pass)
        self._bad_counts = tuple(counts)
        if in_this_pass > count.most:
            self._ledger.refuse(refusal)

    def peek(self) -> StreamedSample[C]:
        """The next sample, which stays in the stream."""
        fruitless = 0
        while True:
            turn, row, sample = self._next_entry()
            if sample is not None:
                for remark in row.remarks:
                    self._ledger.remark(remark, row.origin)
                return sample
            self._entries_used += 1
            if row.refusal:
                self._count_bad(turn, row.refusal)
            fruitless += turn.passes > 0 or not row.origin
            if fruitless > MAX_FRUITLESS_ROWS:
                raise DataError(f"The stream has given nothing to train on in {MAX_FRUITLESS_ROWS:,} rows.")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> StreamedSample[C]:
        sample = self.peek()
        self._entries_used += 1
        self.samples_given += 1
        return sample
