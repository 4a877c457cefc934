"""What a pass over a source's rows finds, and the policy on bad rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from bridge.data.disk_errors import raise_if_passing
from bridge.data.energon.stores import StoreError
from bridge.data.formats.shard_checksums import DamagedShardError
from bridge.data.rows import BadRowError, ReadOptions, Row
from bridge.data.sources import Part
from bridge.data.workers import worker_count as worker_count
from bridge.errors import DataError, some_of

LISTED_BAD_ROWS = 100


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


def late_damage_error(origin: str, error: BadRowError) -> DataError:
    """For media whose header was sound, and that fail when a step needs them."""
    return DataError(
        f"{origin}: {error}. The index reads only headers unless data.decode_media=true, which finds all such rows "
        "before step 1. Mend or skip them, and start a new run from this one's export."
    )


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
        raise_if_passing(error, part.place.rpartition(",")[0])
        if count:
            options.notify(
                f"{str(error).removesuffix('.')}. All of that file after its first {count:,} rows was skipped"
            )
        yield Row(0, BadRowError(error))
    else:
        if not count:
            options.notify(f"{part.place.rpartition(',')[0]} has no rows")


class Unused:
    """The `Leftovers` of many rows, each named once."""

    def __init__(self) -> None:
        self._columns: dict[str, None] = {}
        self._keys: dict[str, None] = {}
        self._notes: dict[str, None] = {}

    def add(self, columns: Iterable[str], keys: Iterable[str], notes: Iterable[str]) -> None:
        for seen, names in ((self._columns, columns), (self._keys, keys), (self._notes, notes)):
            if names and len(seen) < LISTED_BAD_ROWS:
                seen.update(dict.fromkeys(names))

    def names(self) -> dict[str, list[str]]:
        """As the arguments of `add`."""
        return {"columns": list(self._columns), "keys": list(self._keys), "notes": list(self._notes)}

    def notices(self) -> list[str]:
        notices = list(self._notes)
        if self._columns:
            notices.append(f"columns not used: {some_of(self._columns, shown=10)}")
        if self._keys:
            notices.append(f"keys inside messages not used: {some_of(self._keys, shown=10)}")
        return notices
