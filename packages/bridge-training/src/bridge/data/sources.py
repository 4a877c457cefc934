"""Finds what a source names: a file, a folder, a pattern, an Energon dataset or a Hub data set."""

import glob
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from bridge.checksums import LISTING
from bridge.data.config import SourceConfig
from bridge.data.energon.descriptions import expand_braces
from bridge.data.energon.metadatasets import expand_sources as expand_sources
from bridge.data.energon.metadatasets import is_metadataset
from bridge.data.energon.prepared import is_prepared, prepared_shards
from bridge.data.energon.rules import NO_RULES, ShardRules
from bridge.data.energon.stores import StorePath, data_path, forget_stores, local_copies, missing_files, place_in_cache
from bridge.data.formats import KNOWN_FORMATS, has_lines, read_file, reader_for
from bridge.data.formats.columnar import BATCH_ROWS, table_rows
from bridge.data.formats.shard_checksums import ENERGON_FOLDER
from bridge.data.formats.shards import read_tar
from bridge.data.media_folders import CaptionedFolder, kind_of
from bridge.data.rows import ReadOptions, Row
from bridge.errors import DataError, some_of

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
    rules: ShardRules = NO_RULES
    """For a shard of an Energon dataset."""

    @property
    def place(self) -> str:
        return f"{self.path}, {'line' if has_lines(self.path) else 'row'}"

    @property
    def identity(self) -> Any:
        stat = self.path.stat()
        return [str(self.path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, *self.rules.identity]

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def is_shard(self) -> bool:
        return self.path.suffix.lower() == ".tar"

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        return read_tar(self.path, options, self.rules) if self.is_shard else read_file(self.path, options)


class HubSplit:
    def __init__(self, name: str, subset: str | None, split: str, streamed: bool = False, **options: Any) -> None:
        try:
            import datasets
        except ImportError:
            raise DataError(f"{HUB_PREFIX}{name} needs the hub extra: pip install 'bridge-training[hub]'") from None
        try:
            self.dataset = datasets.load_dataset(name, subset, split=split, streaming=streamed, **options)
        except Exception as error:  # datasets has no common base for its errors
            raise DataError(f"{HUB_PREFIX}{name} cannot be loaded: {error.__cause__ or error}") from None
        self.place = f"{HUB_PREFIX}{name} ({split}), row"
        self.identity = [name, subset, split, self.dataset.num_shards if streamed else self.dataset._fingerprint]
        self.folder = Path()

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        return table_rows(self.dataset.with_format("arrow").iter(BATCH_ROWS), self.place)


def visible_files(folder: Path) -> list[Path]:
    """All below a folder, but for hidden ones and the indexes of shards."""
    if isinstance(folder, StorePath):
        below = folder.files_below()
        found = [path for path in below if not any(name[0] == "." for name in path.parts[len(folder.parts) :])]
    else:
        found = []
        for parent, folders, names in folder.walk(follow_symlinks=False):
            folders[:] = [name for name in folders if not name.startswith(".")]
            found += [parent / name for name in names if not name.startswith(".")]
    return [path for path in found if not path.name.endswith((".tar.idx", ".jsonl.idx"))]


def matching_files(path: Path) -> list[Path]:
    """Those that a file's name, `s{0..9}.tar` or `*.jsonl` stands for. Each name in braces must match something."""
    if path.exists():
        return [path]
    names = expand_braces([str(path)], path)
    absent = set(missing_files(map(type(path), names)))
    files = []
    for named in map(type(path), names):
        if named not in absent:
            files.append(named)
            continue
        found = named.matches() if isinstance(named, StorePath) else glob.glob(str(named), recursive=True)  # noqa: PTH207
        matches = [match for match in map(type(path), sorted(map(str, found))) if not match.is_dir()]
        if not matches and len(names) > 1:
            raise DataError(f"{named} matches no file, and {path} names it.")
        files += matches
    return files


def _name_within(folder: Path, path: Path) -> str:
    return "/".join(path.parts[len(folder.parts) :])


def _folder_files(folder: Path, found: list[Path], notices: list[str]) -> list[Path]:
    state = folder / "state.json"
    if state.is_file() and (folder / "dataset_info.json").is_file():
        try:  # written by `Dataset.save_to_disk`, whose JSON files are not data
            return [folder / entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"]]
        except (ValueError, KeyError, TypeError):
            raise DataError(f"{state} does not list the data set's files.") from None
    others = sorted(_name_within(folder, path) for path in found if not reader_for(path))
    if others:
        notices.append(f"{folder}: not read, being in no data format: {some_of(others)}")
    return sorted(path for path in found if reader_for(path))


def _media_folder_parts(folder: Path, found: list[Path], notices: list[str]) -> list[Part]:
    """A folder of media has lists of rows, such as `metadata.csv`, or else a caption beside each file."""
    if not any(map(kind_of, found)):
        return []
    captioned = CaptionedFolder(folder, found)
    others = sorted(set(found) - captioned.files)
    lists = [path for path in others if reader_for(path) and path.suffix.lower() != ".txt"]
    unread = [path for path in others if path not in lists]
    if lists:
        unread += captioned.captions
    if unread:
        notices.append(f"{folder}: not read: {some_of(_name_within(folder, path) for path in unread)}")
    return [File(path) for path in lists] or [captioned]


def held_out_notices(path: Path, files: list[Path]) -> list[str]:
    held = [file.name for file in files if _HELD_OUT_NAME.match(file.name)] if len(files) > 1 else []
    return [f"{path}: files named like held-out data are trained on: {some_of(held)}"] if held else []


def shards_of(source: SourceConfig, validation: bool, notices: list[str], streamed: bool = False) -> list[File] | None:
    """Of a prepared Energon dataset, or None for any other source."""
    path = data_path(source.path)
    forget_stores()
    is_energon = is_prepared(path)
    has_energon_keys = source.split or source.split_config or source.dataset_config
    if source.subset or (has_energon_keys and not is_energon):
        raise DataError(f"{path}: `subset` applies to Hub data sets, and `split` to those and Energon datasets.")
    if not is_energon:
        return None
    shards = prepared_shards(path, source, source.split or ("val" if validation else "train"), notices)
    listing = path / ENERGON_FOLDER / LISTING
    if not streamed and listing.is_file():
        local_copies([listing])
    return ready_files([File(shard, rules) for shard, rules in shards.items()], streamed)


def ready_files(files: list[File], streamed: bool) -> list[File]:
    """An index needs its files on a disk, so it gets copies of those in an object store."""
    paths = [file.path for file in files]
    irregular = missing_files(paths)
    if irregular:
        raise DataError(f"Missing, or not a regular file: {some_of(irregular)}.")
    if streamed:
        return files
    return [replace(file, path=copy) for file, copy in zip(files, local_copies(paths), strict=True)]


def _parts_of_folder(folder: Path, notices: list[str], captions: bool, streamed: bool) -> list[Part]:
    found = visible_files(folder)
    if not streamed:  # its rows may name any of the other files
        found = local_copies(found)
        folder = place_in_cache(folder)
    of_media = _media_folder_parts(folder, found, notices) if captions else []
    return of_media or list(ready_files(list(map(File, _folder_files(folder, found, notices))), streamed))


def find_parts(
    source: SourceConfig, *, validation: bool, notices: list[str], captions: bool = False, streamed: bool = False
) -> list[Part]:
    """The source's parts in reading order. For a metadataset, `expand_sources` comes first.

    `validation` picks the default split, `captions` reads folders of media, and `streamed` downloads nothing.
    """
    if source.path.startswith(HUB_PREFIX):
        split = source.split or ("validation" if validation else "train")
        return [HubSplit(source.path.removeprefix(HUB_PREFIX), source.subset, split, streamed)]

    path = data_path(source.path)
    if is_metadataset(source.path):
        raise DataError(f"{path}: a metadataset is not read here. Name its datasets one by one.")
    parts = list[Part](shards_of(source, validation, notices, streamed) or ())
    if not parts and path.is_dir():
        parts = _parts_of_folder(path, notices, captions, streamed)
        if not parts:
            raise DataError(f"{path} holds no data file. Bridge reads {KNOWN_FORMATS}.")
    elif not parts:
        parts += ready_files(list(map(File, matching_files(path))), streamed)
        if not parts:
            raise DataError(f"{path} matches no file. A Hub data set is written {HUB_PREFIX}owner/name.")
    if not validation:
        notices += held_out_notices(path, [part.path for part in parts if isinstance(part, File)])
    return parts
