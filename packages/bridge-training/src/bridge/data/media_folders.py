"""A folder in which each image, video or recording has its caption beside it: `cat.jpg` and `cat.txt`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bridge.data.attachments import Kind
from bridge.data.formats.shards import SUFFIXES
from bridge.data.formats.text import read_documents
from bridge.data.rows import BadRowError, ReadOptions, Row
from bridge.errors import DataError

_CAPTION_SUFFIXES = (".txt", ".caption")


def kind_of(path: Path) -> Kind | None:
    return next((kind for kind, suffixes in SUFFIXES.items() if path.suffix.lower() in suffixes), None)


class CaptionedFolder:
    """One of `sources.Part`. `found` are the folder's files."""

    def __init__(self, folder: Path, found: list[Path]) -> None:
        self.folder = folder
        self.place = f"{folder}, item"
        texts = {path.with_suffix(""): path for path in sorted(found) if path.suffix.lower() in _CAPTION_SUFFIXES}
        items = sorted(filter(kind_of, found))
        self._captions = {item: texts.get(item) or texts.get(item.with_suffix("")) for item in items}
        self.captions = sorted(set(filter(None, self._captions.values())))
        self.files = {*items, *self.captions}

    @property
    def identity(self) -> Any:
        """The index watches the media themselves."""
        states = [(str(path), path.stat()) for path in self.captions]
        captions = [[name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for name, stat in states]
        return [str(self.folder.resolve()), list(map(str, self._captions)), captions]

    def _row(self, item: Path, options: ReadOptions) -> Any:
        caption = self._captions[item]
        if caption is None:
            return BadRowError(f"{item} has no caption. Write it in {item.with_suffix('.txt').name}")
        try:
            texts = [row.value for row in read_documents(caption, options)]
        except (DataError, OSError, UnicodeError) as error:
            return BadRowError(f"{caption} cannot be read: {error}")
        words = "".join(text["text"] for text in texts).strip()
        return (
            {str(kind_of(item)): str(item.absolute()), "text": words} if words else BadRowError(f"{caption} is empty")
        )

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        for number, item in enumerate(self._captions, 1):
            yield Row(number, self._row(item, options))
