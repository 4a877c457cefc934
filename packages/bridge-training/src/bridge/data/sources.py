"""Finds what a source names: a file, a folder, a glob, an Energon dataset or a Hub data set."""

import glob
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from bridge.data.config import SourceConfig
from bridge.data.formats import KNOWN_FORMATS, has_lines, read_file, reader_for
from bridge.data.formats.columnar import BATCH_ROWS, table_rows
from bridge.data.formats.shards import ENERGON_FOLDER, energon_shards
from bridge.data.media_folders import CaptionedFolder, kind_of
from bridge.data.rows import ReadOptions, Row
from bridge.errors import DataError, some_of
from bridge.settings import user_path

HUB_PREFIX = "hf://"
_HELD_OUT_NAME = re.compile(r"(test|val|valid|validation|dev|eval)[-_.]", re.IGNORECASE)


class Part(Protocol):
    """A run of rows with one name, such as a file."""

    @property
    def place(self) -> str:
        """What stands before a row's number in a message."""

    @property
    def identity(self) -> Any:
        """Plain values that change whenever the rows may have."""

    @property
    def folder(self) -> Path:
        """Where the paths in its rows start."""

    def rows(self, options: ReadOptions) -> Iterator[Row]: ...


@dataclass(frozen=True)
class File:
    path: Path

    @property
    def place(self) -> str:
        return f"{self.path}, {'line' if has_lines(self.path) else 'row'}"

    @property
    def identity(self) -> Any:
        stat = self.path.stat()
        return [str(self.path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]

    @property
    def folder(self) -> Path:
        return self.path.parent

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        return read_file(self.path, options)


class HubSplit:
    def __init__(self, name: str, subset: str | None, split: str) -> None:
        try:
            import datasets
        except ImportError:
            raise DataError(f"{HUB_PREFIX}{name} needs the hub extra: pip install 'bridge-training[hub]'") from None
        try:
            self._dataset = datasets.load_dataset(name, subset, split=split)
        except Exception as error:  # datasets has no common base for its errors
            raise DataError(f"{HUB_PREFIX}{name} cannot be loaded: {error.__cause__ or error}") from None
        self.place = f"{HUB_PREFIX}{name} ({split}), row"
        self.identity = [name, subset, split, self._dataset._fingerprint]
        self.folder = Path()

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        return table_rows(self._dataset.with_format("arrow").iter(BATCH_ROWS), self.place)


def _visible_files(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in folder.walk(follow_symlinks=False):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [parent / name for name in names if not name.startswith(".") and not name.endswith(".tar.idx")]
    return found


def _folder_files(folder: Path, notices: list[str]) -> list[Path]:
    if (state := folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        try:  # written by `Dataset.save_to_disk`, whose JSON files are not data
            return [folder / entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"]]
        except (ValueError, KeyError, TypeError):
            raise DataError(f"{state} does not list the data set's files.") from None
    found = _visible_files(folder)
    if others := sorted(str(path.relative_to(folder)) for path in found if not reader_for(path)):
        notices.append(f"{folder}: not read, being in no data format: {some_of(others)}")
    return sorted(path for path in found if reader_for(path))


def _media_folder_parts(folder: Path, notices: list[str]) -> list[Part]:
    """A folder of media has lists of rows, such as `metadata.csv`, or else a caption beside each file."""
    found = _visible_files(folder)
    if not any(map(kind_of, found)):
        return []
    captioned = CaptionedFolder(folder, found)
    others = sorted(set(found) - captioned.files)
    lists = [path for path in others if reader_for(path) and path.suffix.lower() != ".txt"]
    unread = [path for path in others if path not in lists]
    if lists:
        unread += captioned.captions
    if unread:
        notices.append(f"{folder}: not read: {some_of(str(path.relative_to(folder)) for path in unread)}")
    return [File(path) for path in lists] or [captioned]


def held_out_notices(path: Path, files: list[Path]) -> list[str]:
    held = [file.name for file in files if _HELD_OUT_NAME.match(file.name)] if len(files) > 1 else []
    return [f"{path}: files named like held-out data are trained on: {some_of(held)}"] if held else []


def find_parts(source: SourceConfig, *, validation: bool, notices: list[str], captions: bool = False) -> list[Part]:
    """The source's parts in reading order. `validation` picks the default split; `captions` reads folders of media."""
    if source.path.startswith(HUB_PREFIX):
        split = source.split or ("validation" if validation else "train")
        return [HubSplit(source.path.removeprefix(HUB_PREFIX), source.subset, split)]
    if "://" in source.path:
        raise DataError(f"{source.path}: Bridge does not fetch URLs. Download it and give the path.")

    path = user_path(source.path)
    is_energon = (path / ENERGON_FOLDER).is_dir()
    if source.subset or (source.split and not is_energon):
        raise DataError(f"{path}: `subset` applies to Hub data sets, and `split` to those and Energon datasets.")
    of_media = _media_folder_parts(path, notices) if captions and path.is_dir() and not is_energon else []
    if of_media:
        files = [part.path for part in of_media if isinstance(part, File)]
        notices += [] if validation else held_out_notices(path, files)
        return of_media
    if is_energon:
        files = energon_shards(path, source.split or ("val" if validation else "train"))
    elif path.is_dir():
        files = _folder_files(path, notices)
    elif path.exists():
        files = [path]
    else:
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207  (absolute patterns)
        files = [match for match in matches if not match.is_dir()]
        if not files:
            raise DataError(f"{path} matches no file. A Hub data set is written {HUB_PREFIX}owner/name.")
    if not files:
        raise DataError(f"{path} holds no data file. Bridge reads {KNOWN_FORMATS}.")
    notices += [] if validation else held_out_notices(path, files)
    if irregular := [file for file in files if not file.is_file()]:
        raise DataError(f"Missing, or not a regular file: {some_of(irregular)}.")
    return [File(file) for file in files]
