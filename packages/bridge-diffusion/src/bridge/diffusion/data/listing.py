"""Finds clips and their captions: in a table, or in text files beside them."""

import glob
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from bridge.data.config import SourceConfig
from bridge.data.formats import read_file, reader_for
from bridge.data.formats.text import STRAY_BYTES, has_stray_bytes, text_chunks
from bridge.data.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from bridge.data.rows import BadRowError, ReadOptions, origin_of, plain_name
from bridge.data.scan import Findings
from bridge.data.sources import File
from bridge.diffusion.config import DiffusionDataConfig
from bridge.errors import ConfigError, DataError, some_of
from bridge.settings import user_path

FILE_COLUMNS = ("file", "file_name", "filename", "file_path", "path", "video", "video_path", "image", "image_path")
CAPTION_COLUMNS = ("caption", "text", "prompt", "description")
MAX_CAPTION_LENGTH = 1 << 16
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_SIDECAR_SUFFIXES = (".txt", ".TXT", ".caption")


@dataclass(frozen=True)
class Listed:
    path: Path
    caption: str
    origin: str


def _is_media(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES + VIDEO_SUFFIXES


def _checked(caption: Any) -> str:
    if not isinstance(caption, str) or not caption.strip():
        raise BadRowError(
            "has an empty caption" if caption is None or isinstance(caption, str) else "has a caption that is not text"
        )
    if has_stray_bytes(caption) or caption.encode(errors="replace").decode() != caption:
        raise BadRowError(f"has a caption that {STRAY_BYTES}")
    if len(caption) > MAX_CAPTION_LENGTH:
        raise BadRowError(f"has a caption over the limit of {MAX_CAPTION_LENGTH:,} characters")
    return caption.replace("\r\n", "\n").replace("\r", "\n").strip()


def _sidecar(path: Path) -> Path | None:
    names = (path.with_name(stem + suffix) for stem in (path.name, path.stem) for suffix in _SIDECAR_SUFFIXES)
    return next((name for name in names if name.is_file()), None)


def _beside(path: Path, options: ReadOptions) -> Listed:
    if (sidecar := _sidecar(path)) is None:
        raise BadRowError(f"has no caption. Write one in {path.with_suffix('.txt').name}")
    try:
        chunks = text_chunks(sidecar, options)  # the first is already over the limit, if the file is
        return Listed(path, _checked("".join(islice(chunks, 2))), str(path))
    except (OSError, EOFError, UnicodeError, DataError) as error:
        raise BadRowError(f"has a caption that cannot be read: {error}") from None


def _column(row: dict[str, Any], key: str, named: str | None, usual: tuple[str, ...]) -> str:
    present = [name for name in ([plain_name(named)] if named else usual) if name in row]
    found = [name for name in present if row[name] not in (None, "")] or present[:1]
    if len(found) != 1:
        problem = f"could have its {key} in {' or '.join(found)}" if found else f"has no column {named or key!r}"
        raise BadRowError(f"{problem}; its columns are {some_of(row, 20)}. Set data.columns.{key}=NAME")
    return found[0]


def _from_table(table: Path, config: DiffusionDataConfig, options: ReadOptions, findings: Findings) -> Iterator[Listed]:
    unused: dict[str, None] = {}
    for number, value in read_file(table, options):
        origin = origin_of(File(table).place, number)
        findings.rows += 1
        try:
            if not isinstance(value, dict):
                raise value if isinstance(value, BadRowError) else BadRowError("is not an object with named columns")
            row = {plain_name(name): cell for name, cell in value.items()}
            file_column = _column(row, "file", config.columns.file, FILE_COLUMNS)
            caption_column = _column(row, "caption", config.columns.caption, CAPTION_COLUMNS)
            file, caption = row.pop(file_column), row.pop(caption_column, None)
            if not isinstance(file, str) or not file.strip() or "://" in file or not file.isprintable():
                raise BadRowError(f"has {str(file)[:60]!r} where the path of a local file should be")
            unused |= dict.fromkeys(row)
            yield Listed(table.parent / file.strip().replace("\\", "/"), _checked(caption), origin)
        except BadRowError as error:
            findings.refuse(f"{origin}: {error}")
    if unused:
        findings.notices.append(f"{table}: columns not used: {some_of(unused, 10)}")


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        matches = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise DataError(f"{path} does not exist, and matches no file.")
        return sorted(file for file in matches if not file.is_dir())
    found: list[Path] = []
    seen = set()
    for parent, folders, names in path.walk(follow_symlinks=True):
        if parent.resolve() in seen:  # links may lead back
            folders.clear()
            continue
        seen.add(parent.resolve())
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [parent / name for name in names if not name.startswith(".")]
    return sorted(found)


def list_clips(source: SourceConfig, config: DiffusionDataConfig, findings: Findings) -> list[Listed]:
    """A folder's tables list its clips, if it has any. Rows that cannot be used go to `findings`."""
    if source.weight or source.split or source.subset or "://" in source.path:
        raise ConfigError(f"{source.path}: give a local folder, glob or table, with no weight, split or subset.")
    files = _files(path := user_path(source.path))
    known = frozenset([*FILE_COLUMNS, *CAPTION_COLUMNS, *map(plain_name, config.columns.named().values())])
    options = ReadOptions(config.encoding, known, findings.notices.append)
    media = list(filter(_is_media, files))
    tables = [file for file in files if file.suffix.lower() in _TABLE_SUFFIXES]
    if files == [path] and reader_for(path):
        tables = files
    if not (media or tables):
        raise DataError(f"{path} holds no video, image or table of captions.")

    if tables and not (media and all(map(_sidecar, media))):
        listed = [row for table in tables for row in _from_table(table, config, options, findings)]
        used = {*tables, *(row.path for row in listed)}
        reason = f"not listed in {some_of(table.name for table in tables)}"
    else:
        if config.columns.named():
            raise ConfigError(f"data.columns names the columns of a table, and {path} has its captions in text files.")
        listed, used, reason = [], {*media, *filter(None, map(_sidecar, media))}, "neither a clip nor its caption"
        for file in media:
            findings.rows += 1
            try:
                listed.append(_beside(file, options))
            except BadRowError as error:
                findings.refuse(f"{file}: {error}")
    if others := [file.name for file in files if file not in used]:
        findings.notices.append(f"{path}: not read, being {reason}: {some_of(others)}")
    return listed
