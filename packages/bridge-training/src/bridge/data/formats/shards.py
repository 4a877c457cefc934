"""WebDataset tar files and Energon datasets.

Only JSON, text and media members are read, and Energon's YAML files are read as plain values,
so neither a shard nor `dataset.yaml` can run code.
"""

import json
import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from bridge.data.attachments import MEMBERS, Extent, Kind, Media
from bridge.data.formats.shard_checksums import ENERGON_FOLDER, open_shard, require_all_named, verify
from bridge.data.json_values import parse_json
from bridge.data.media import AUDIO_SUFFIXES, IMAGE_SUFFIXES, VIDEO_SUFFIXES
from bridge.data.rows import MAX_ROW_SIZE, MAX_ROW_SIZE_TEXT, BadRowError, ReadOptions, Row
from bridge.errors import DataError, some_of
from bridge.yaml_values import parse_words, without_words

MANIFEST = "bridge.json"
SHARD_FORMAT = 1
MAX_MEDIA_SIZE = 2 << 30
MAX_MEDIA_SIZE_TEXT = "the limit of 2 GiB for one member of a shard"
SUFFIXES: dict[Kind, tuple[str, ...]] = {"image": IMAGE_SUFFIXES, "video": VIDEO_SUFFIXES, "audio": AUDIO_SUFFIXES}


def _key_and_field(member: tarfile.TarInfo) -> tuple[str, str]:
    folder, _, name = member.name.rpartition("/")
    stem, _, field = name.partition(".")
    return f"{folder}/{stem}", field.lower()


def _decode(archive: tarfile.TarFile, member: tarfile.TarInfo) -> dict[str, Any]:
    column, _, kind = _key_and_field(member)[1].rpartition(".")
    if kind not in ("json", "txt"):
        raise BadRowError(f"{member.name} is neither JSON nor text, and nothing else in a shard is decoded")
    if member.size > MAX_ROW_SIZE:
        raise BadRowError(f"{member.name} is larger than {MAX_ROW_SIZE_TEXT}")
    content = archive.extractfile(member)
    assert content is not None
    try:
        text = content.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadRowError(f"{member.name} is not UTF-8") from None
    if kind == "txt":
        return {column or "text": text}
    value = parse_json(text)
    return value if isinstance(value, dict) and not column else {column or "messages": value}


def _media(path: Path, member: tarfile.TarInfo) -> Media | None:
    kind = next((kind for kind, suffixes in SUFFIXES.items() if member.name.lower().endswith(suffixes)), None)
    if kind and member.size > MAX_MEDIA_SIZE:
        raise BadRowError(f"{member.name} is larger than {MAX_MEDIA_SIZE_TEXT}")
    return Media(kind, Extent(path, member.offset_data, member.size)) if kind else None


def _files(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while (member := archive.next()) is not None:
        archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
        if member.isfile() and not member.name.rpartition("/")[2].startswith("."):
            yield member


def tar_samples(archive: tarfile.TarFile) -> Iterator[Iterator[tuple[str, tarfile.TarInfo]]]:
    """Each sample's members, with what follows the first dot in their names."""
    for _, members in groupby(_files(archive), key=lambda member: _key_and_field(member)[0]):
        yield ((_key_and_field(member)[1], member) for member in members)
    # tarfile takes a cut or damaged header for the end of the archive.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise DataError(f"{archive.name!s} is cut short or damaged at byte {archive.offset:,}.")


def read_tar(path: Path, options: ReadOptions) -> Iterator[Row]:
    with open_shard(path) as archive:
        for number, members in enumerate(tar_samples(archive), 1):
            record: dict[str, Any] = {MEMBERS: {}} if options.media else {}
            try:
                for _, member in members:
                    if options.media and (media := _media(path, member)):
                        if record[MEMBERS].setdefault(member.name.rpartition("/")[2].lower(), media) is not media:
                            raise BadRowError(f"{member.name} appears twice")
                        continue
                    columns = _decode(archive, member)
                    if repeated := record.keys() & columns.keys():
                        raise BadRowError(f"{member.name} repeats the column {min(repeated)!r}")
                    record |= columns
            except BadRowError as error:
                yield Row(number, error)
            else:
                yield Row(number, record)


def energon_shards(folder: Path, split: str) -> list[Path]:
    """The tar files of one split of a prepared dataset."""
    listing, manifest = folder / ENERGON_FOLDER / "split.yaml", folder / ENERGON_FOLDER / MANIFEST
    verify(folder, f"{ENERGON_FOLDER}/{MANIFEST}")
    try:
        version = json.loads(manifest.read_bytes())["format"] if manifest.exists() else SHARD_FORMAT
        splits = without_words(parse_words(listing.read_bytes()))
        parts = {
            name: [s for p in patterns for s in braceexpand(p)] for name, patterns in splits["split_parts"].items()
        }
        excluded = set(splits.get("exclude") or ())
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{listing.parent} does not describe an Energon dataset ({error}). Prepare it again.") from None
    if version != SHARD_FORMAT:
        raise DataError(f"{folder} has shard format {version}; this Bridge reads {SHARD_FORMAT}. Upgrade Bridge.")
    if samples := [name for name in excluded.difference(*parts.values()) if not (folder / str(name)).is_file()]:
        raise DataError(f"{listing} excludes single samples ({some_of(sorted(samples))}); only whole shards can be.")
    require_all_named(folder, excluded.union(*parts.values()))
    shards = [folder / name for name in parts.get(split, ()) if name not in excluded]
    if not shards:
        filled = ", ".join(str(name) for name, names in parts.items() if names)
        raise DataError(f"{folder} has no shards in the split {split!r}. Its splits are: {filled}.")
    return shards
