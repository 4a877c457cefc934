"""What the index of tokens and `bridge prepare` share: reading a part's rows as chats, pairs or documents."""

from collections.abc import Callable, Iterator
from itertools import batched
from typing import Any, NamedTuple

from bridge.data.columns import Leftovers
from bridge.data.config import DataConfig
from bridge.data.indexing.indexer import MEDIA_WEIGHT
from bridge.data.media_folders import CaptionedFolder
from bridge.data.records import Record, has_instruction, recognise
from bridge.data.rows import BadRowError, ReadOptions, origin_of, plain_name
from bridge.data.scan import rows_until_damage
from bridge.data.sources import Part
from bridge.errors import ConfigError
from bridge.settings import user_path

_NEIGHBOURS = 32
_CHARACTERS_OF_SHORT_ROW = 1000

type RowReader = Callable[..., tuple[Record, Leftovers]]
"""Such as `records.recognise`."""


class ScannedRow(NamedTuple):
    number: int
    value: Any
    among_instructions: bool
    """Whether the part has had Alpaca rows by this one or its neighbours."""


class Reading(NamedTuple):
    record: Record
    leftovers: Leftovers


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_characters, value.values()))
    if not isinstance(value, list) or not value:
        return 0
    return len(value) if isinstance(value[0], int) else sum(map(_characters, value))


def in_runs(parts: list[Part]) -> list[Part]:
    """Divides each folder of captioned media, so that a file that is added to it costs only its neighbours."""
    divided: list[Part] = []
    for part in parts:
        divided += part.runs() if isinstance(part, CaptionedFolder) else [part]
    return divided


class RecordIndexer:
    """The half of an `Indexer` that reads. With `has_media`, chats may hold images, videos and recordings."""

    def __init__(self, config: DataConfig, has_media: bool, reader: RowReader = recognise) -> None:
        if config.media_root and not has_media:
            raise ConfigError("data.media_root has no effect, since this recipe trains on text alone.")
        self.config = config
        self.has_media = has_media
        self._reader = reader

    @property
    def reading_identity(self) -> Any:
        config = self.config
        media_root = config.media_root and str(user_path(config.media_root).absolute())
        return [config.columns.named(), config.encoding, media_root, self.has_media]

    def rows(self, part: Part, notify: Callable[[str], None]) -> Iterator[ScannedRow]:
        """An unreadable file counts as one bad row, and the rows before the damage are kept."""
        named = frozenset(map(plain_name, self.config.columns.named().values()))
        options = ReadOptions(self.config.encoding, named, notify, self.has_media)
        among_instructions = False
        for rows in batched(rows_until_damage(part, options), _NEIGHBOURS):
            among_instructions = among_instructions or any(has_instruction(row.value) for row in rows)
            for number, value in rows:
                yield ScannedRow(number, value, among_instructions)

    def weight(self, row: ScannedRow) -> int:
        return MEDIA_WEIGHT if self.has_media else 1 + _characters(row.value) // _CHARACTERS_OF_SHORT_ROW

    def read(self, part: Part, row: ScannedRow) -> Reading | BadRowError:
        folder = self.config.media_folder(part.folder) if self.has_media else None
        try:
            return Reading(*self._reader(row.value, self.config.columns, folder, row.among_instructions))
        except BadRowError as error:
            return error

    def origin(self, part: Part, number: int) -> str:
        return origin_of(part.place, part.items_before + number if isinstance(part, CaptionedFolder) else number)
