"""Finds clips and their captions: in a table, or in text files beside them."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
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
# These are read only for a model that edits. Elsewhere `source` is more often where a picture was found.
TARGET_COLUMNS = ("target", "target_image", "edited_image", "output_image")
INSTRUCTION_COLUMNS = ("instruction", "edit_prompt")
REFERENCE_COLUMNS = (
    "reference",
    "references",
    "source",
    "sources",
    "source_image",
    "source_images",
    "input_image",
    "original_image",
    "control_image",
    "control_path",
)
TRIGGER_MARK = "[trigger]"
MAX_CAPTION_LENGTH = 1 << 16
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_SIDECAR_SUFFIXES = (".txt", ".TXT", ".caption")


@dataclass(frozen=True)
class Listed:
    """A clip's file with its caption and reference pictures. `origin` names the place that listed it."""

    path: Path
    caption: str
    origin: str
    references: tuple[Path, ...] = ()
    has_own_caption: bool = True


def _is_media(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES + VIDEO_SUFFIXES


def _checked(caption: Any) -> str:
    if caption is not None and not isinstance(caption, str):
        raise BadRowError("has a caption that is not text")
    if caption is None or not caption.strip():
        raise BadRowError("has an empty caption")
    if has_stray_bytes(caption) or caption.encode(errors="replace").decode() != caption:
        raise BadRowError(f"has a caption that {STRAY_BYTES}")
    if len(caption) > MAX_CAPTION_LENGTH:
        raise BadRowError(f"has a caption over the limit of {MAX_CAPTION_LENGTH:,} characters")
    return caption.replace("\r\n", "\n").replace("\r", "\n").strip()


def _with_trigger(caption: str, trigger: str | None) -> str:
    if TRIGGER_MARK in caption:
        if trigger is None:
            raise BadRowError(f"has {TRIGGER_MARK} in its caption. Set data.trigger=WORD")
        return caption.replace(TRIGGER_MARK, trigger)
    if trigger is None or re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption):
        return caption
    return f"{trigger}, {caption}"


def _listed(path: Path, caption: Any, origin: str, config: DiffusionDataConfig) -> Listed:
    """A clip whose caption has the trigger word, and is the default one if it has none of its own."""
    is_missing = caption is None or (isinstance(caption, str) and not caption.strip())
    if is_missing:
        caption = config.caption or config.trigger
    return Listed(path, _with_trigger(_checked(caption), config.trigger), origin, has_own_caption=not is_missing)


def _sidecar(path: Path) -> Path | None:
    """The text file beside a clip that holds its caption, if there is one."""
    names = (path.with_name(stem + suffix) for stem in (path.name, path.stem) for suffix in _SIDECAR_SUFFIXES)
    return next((name for name in names if name.is_file()), None)


def _beside(path: Path, config: DiffusionDataConfig, options: ReadOptions) -> Listed:
    sidecar = _sidecar(path)
    if sidecar is None:
        if not (config.caption or config.trigger):
            raise BadRowError(f"has no caption. Write one in {path.with_suffix('.txt').name}, or set data.caption")
        return _listed(path, None, str(path), config)
    try:
        chunks = text_chunks(sidecar, options)  # the first is already over the limit, if the file is
        return _listed(path, "".join(islice(chunks, 2)), str(path), config)
    except (OSError, EOFError, UnicodeError, DataError) as error:
        raise BadRowError(f"has a caption that cannot be read: {error}") from None


def _column(row: dict[str, Any], key: str, named: str | None, usual: tuple[str, ...]) -> str:
    """The column that holds a row's `key`: the one that the config has `named`, or else one of the `usual` ones."""
    candidates = [plain_name(named)] if named else usual
    present = [name for name in candidates if name in row]
    found = [name for name in present if row[name] not in (None, "")] or present[:1]
    if len(found) != 1:
        problem = f"could have its {key} in {' or '.join(found)}" if found else f"has no column {named or key!r}"
        raise BadRowError(f"{problem}; its columns are {some_of(row, 20)}. Set data.columns.{key}=NAME")
    return found[0]


def _local_file(folder: Path, cell: Any) -> Path:
    if not isinstance(cell, str) or not cell.strip() or "://" in cell or not cell.isprintable():
        raise BadRowError(f"has {str(cell)[:60]!r} where the path of a local file should be")
    return folder / cell.strip().replace("\\", "/")


def _take_references(row: dict[str, Any], folder: Path, named: str | None) -> tuple[Path, ...]:
    if named is None and row.keys().isdisjoint(REFERENCE_COLUMNS):
        return ()
    cell = row.pop(_column(row, "references", named, REFERENCE_COLUMNS))
    if isinstance(cell, str) and cell.startswith("["):  # a list in a CSV file
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if cell in (None, ""):
        return ()
    cells = cell if isinstance(cell, list) else [cell]
    return tuple(_local_file(folder, cell) for cell in cells)


def _from_row(row: dict[str, Any], folder: Path, origin: str, config: DiffusionDataConfig, edits: bool) -> Listed:
    """The clip that a table's row lists. The cells that were used are taken out of `row`."""
    columns = config.columns
    # Beside a target, a column such as `image` is the picture that it was made from.
    has_target = edits and not row.keys().isdisjoint(TARGET_COLUMNS)
    file_column = _column(row, "file", columns.file, TARGET_COLUMNS if has_target else FILE_COLUMNS)
    caption_names = CAPTION_COLUMNS + INSTRUCTION_COLUMNS if edits else CAPTION_COLUMNS
    has_default = bool(config.caption or config.trigger)
    caption = None
    if columns.caption or not has_default or not row.keys().isdisjoint(caption_names):
        caption = row.pop(_column(row, "caption", columns.caption, caption_names))
    path = _local_file(folder, row.pop(file_column, None))
    named = columns.references
    if has_target and not (named or config.references) and row.keys().isdisjoint(REFERENCE_COLUMNS):
        if "image" not in row:
            raise BadRowError("has a target, and no column with its source. Set data.columns.references=NAME")
        named = "image"
    references = _take_references(row, folder, named) if edits else ()
    return replace(_listed(path, caption, origin, config), references=references)


def _from_table(
    table: Path, config: DiffusionDataConfig, options: ReadOptions, edits: bool, findings: Findings
) -> Iterator[Listed]:
    unused: dict[str, None] = {}
    folder = config.media_folder(table.parent)
    for number, value in read_file(table, options):
        origin = origin_of(File(table).place, number)
        findings.rows += 1
        try:
            if isinstance(value, BadRowError):
                raise value
            if not isinstance(value, dict):
                raise BadRowError("is not an object with named columns")
            row = {plain_name(name): cell for name, cell in value.items()}
            listed = _from_row(row, folder, origin, config, edits)
            unused |= dict.fromkeys(row)
            yield listed
        except BadRowError as error:
            findings.refuse(f"{origin}: {error}")
    if unused:
        findings.notices.append(f"{table}: columns not used: {some_of(unused, 10)}")


def _files(path: Path) -> list[Path]:
    """The files that a path or a glob names, or all within a folder that are not hidden."""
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


def _paired(rows: list[Listed], root: Path, folder: Path, findings: Findings) -> Iterator[Listed]:
    """Gives each row the picture that has the same place in `folder` as it has in `root`, whatever its format."""
    if not folder.is_dir():
        raise DataError(f"data.references: {folder} is not a folder.")
    pictures: dict[Path, list[Path]] = {}
    for file in filter(_is_media, _files(folder)):
        pictures.setdefault(file.relative_to(folder).with_suffix(""), []).append(file)
    for row in rows:
        place = row.path.relative_to(root) if row.path.is_relative_to(root) else Path(row.path.name)
        found = pictures.get(place.with_suffix(""), [])
        if row.references:
            findings.refuse(f"{row.origin}: names its own references, and data.references is set too")
        elif len(found) != 1:
            findings.refuse(f"{row.origin}: has {len(found)} pictures named {place.with_suffix('')} in {folder}")
        else:
            yield replace(row, references=tuple(found))


def _from_sidecars(
    media: list[Path], config: DiffusionDataConfig, options: ReadOptions, findings: Findings
) -> Iterator[Listed]:
    for file in media:
        findings.rows += 1
        try:
            yield _beside(file, config, options)
        except BadRowError as error:
            findings.refuse(f"{file}: {error}")


def list_clips(source: SourceConfig, config: DiffusionDataConfig, edits: bool, findings: Findings) -> list[Listed]:
    """The clips of one source, from its tables if it has any. Rows that cannot be used go to `findings`.

    `edits` says that the model takes reference pictures.
    """
    if source.weight or source.split or source.subset or "://" in source.path:
        raise ConfigError(f"{source.path}: give a local folder, glob or table, with no weight, split or subset.")
    path = user_path(source.path)
    files = _files(path)
    references = user_path(config.references) if config.references else None
    if references is not None:
        files = [file for file in files if not file.resolve().is_relative_to(references.resolve())]
    named = map(plain_name, config.columns.named().values())
    known = frozenset([*FILE_COLUMNS, *CAPTION_COLUMNS, *TARGET_COLUMNS, *INSTRUCTION_COLUMNS, *named])
    options = ReadOptions(config.encoding, known, findings.notices.append)
    media = list(filter(_is_media, files))
    tables = [file for file in files if file.suffix.lower() in _TABLE_SUFFIXES]
    if files == [path] and reader_for(path):
        tables = files
    if not (media or tables):
        raise DataError(f"{path} holds no video, image or table of captions.")

    if tables and not (media and all(map(_sidecar, media))):
        listed = [row for table in tables for row in _from_table(table, config, options, edits, findings)]
        used = {*tables, *(file for row in listed for file in (row.path, *row.references))}
        reason = f"not listed in {some_of(table.name for table in tables)}"
    else:
        if config.media_root:
            raise ConfigError(f"data.media_root is where a table's paths start, and {path} is read without a table.")
        if config.columns.named():
            raise ConfigError(f"data.columns names the columns of a table, and {path} has its captions in text files.")
        listed = list(_from_sidecars(media, config, options, findings))
        used = {*media, *filter(None, map(_sidecar, media))}
        reason = "neither a clip nor its caption"
    others = [file.name for file in files if file not in used]
    if others:
        findings.notices.append(f"{path}: not read, being {reason}: {some_of(others)}")
    if references is None:
        return listed
    return list(_paired(listed, path if path.is_dir() else path.parent, references, findings))
