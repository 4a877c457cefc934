"""A folder in which each image, video or recording has its caption beside it: `cat.jpg` and `cat.txt`."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from bridge.checksums import checksum
from bridge.data.attachments import Kind
from bridge.data.disk_errors import raise_if_passing
from bridge.data.formats.shards import SUFFIXES
from bridge.data.formats.text import read_documents
from bridge.data.rows import BadRowError, ReadOptions, Row
from bridge.errors import DataError

_CAPTION_SUFFIXES = (".txt", ".caption")
_MEAN_RUN_LENGTH = 128


def kind_of(path: Path) -> Kind | None:
    return next((kind for kind, suffixes in SUFFIXES.items() if path.suffix.lower() in suffixes), None)


def runs_of[T](files: Iterable[T], path_of: Callable[[T], Path]) -> Iterator[list[T]]:
    """Groups neighbouring files. Their names decide where a run ends, so one more file changes only one run."""
    run = []
    for file in files:
        run.append(file)
        if checksum(os.fsencode(path_of(file).name)) % _MEAN_RUN_LENGTH == 0:
            yield run
            run = []
    if run:
        yield run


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
        self.items_before = 0
        """For one of `runs`, the items of the folder that come before its first."""

    def runs(self) -> Iterator[Self]:
        """The folder in parts. Each numbers its rows from 1."""
        items_before = 0
        for items in runs_of(self._captions, lambda item: item):
            run = copy.copy(self)
            run._captions = {item: self._captions[item] for item in items}
            run.captions = sorted(set(filter(None, run._captions.values())))
            run.items_before = items_before
            items_before += len(items)
            yield run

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
            raise_if_passing(error, caption)
            return BadRowError(f"{caption} cannot be read: {error}")
        words = "".join(text["text"] for text in texts).strip()
        return (
            {str(kind_of(item)): str(item.absolute()), "text": words} if words else BadRowError(f"{caption} is empty")
        )

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        for number, item in enumerate(self._captions, 1):
            yield Row(number, self._row(item, options))
