"""What the index keeps of a row's media. Files stay where they are, and embedded bytes are copied into the record."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from bridge.data.attachments import KINDS, Extent, Media
from bridge.data.media_files import Source, digest, picture_digest
from bridge.data.media_settings import as_fields, excerpt_of, options_of
from bridge.data.rows import BadRowError
from bridge.data.sequence import MediaSpan, Sequence
from bridge.errors import DataError, some_of


class StoredMedia(NamedTuple):
    record: bytes
    """A line of JSON with the items and their spans, and then the embedded bytes."""
    taught: bytes
    """What the row's tokens do not tell of its media: their content, and where an excerpt starts."""
    tokens: tuple[int, ...]
    """Of each of `KINDS`."""


NO_MEDIA = StoredMedia(b"", b"", (0,) * len(KINDS))


def files_of(media: Iterable[Media]) -> Iterator[Path]:
    locations = (file.location for item in media for file in item.files)
    return (location for location in locations if isinstance(location, Path))


def _content_digest(item: Media, of_picture: Callable[[Source], bytes] = picture_digest) -> bytes:
    """The same for a file, a shard's member and embedded bytes."""
    if item.is_frame_list:
        return digest(b"".join(_content_digest(frame, of_picture) for frame in item.files))
    return of_picture(item.source()) if item.kind == "image" else digest(item.source())


def _taught(item: Media, content: bytes) -> bytes:
    return content + (repr(item.excerpt.start).encode() if item.excerpt.start else b"")


def place_of(file: Media, embedded: bytearray) -> list[Any]:
    """A path, a path with an extent within it, or an extent within `embedded`."""
    location = file.location
    if isinstance(location, Path):
        return [str(location.absolute())]
    if isinstance(location, Extent):
        return [str(location.path.absolute()), location.start, location.size]
    assert isinstance(location, bytes)
    embedded += location
    return [None, len(embedded) - len(location), len(location)]


def stored_media(media: list[Media], sequences: list[Sequence]) -> StoredMedia:
    """`media` are in the order of the chat. The two sequences of a pair have the same, perhaps in other places."""
    if not media:
        return NO_MEDIA
    digests = {item: _content_digest(item) for item in dict.fromkeys(media)}
    numbers = {item: number for number, item in enumerate(digests)}
    embedded = bytearray()
    items = [
        {
            "kind": item.kind,
            "digest": content.hex(),
            "places": [place_of(file, embedded) for file in item.files],
            "is_frame_list": item.is_frame_list,
            "settings": as_fields(item.excerpt, item.options),
        }
        for item, content in digests.items()
    ]
    spans = [[(numbers[item], start, stop) for item, start, stop in sequence.media] for sequence in sequences]
    described = {"items": items, "order": [numbers[item] for item in media], "spans": spans}
    every_span = [span for sequence in sequences for span in sequence.media]
    tokens = tuple(sum(stop - start for item, start, stop in every_span if item.kind == kind) for kind in KINDS)
    taught = b"".join(_taught(item, digests[item]) for item in media)
    return StoredMedia(json.dumps(described).encode() + b"\n" + embedded, taught, tokens)


def location_at(place: list[Any], embedded: bytes) -> Path | Extent | bytes:
    path, *extent = place
    if not extent:
        return Path(path)
    start, size = extent
    return embedded[start : start + size] if path is None else Extent(Path(path), start, size)


def _item(described: dict[str, Any], embedded: bytes) -> Media:
    """Reads the item to see that it is what was indexed."""
    kind = described["kind"]
    locations = [location_at(place, embedded) for place in described["places"]]
    frames = tuple(Media("image", location) for location in locations)
    settings = described["settings"]
    location = frames if described["is_frame_list"] else locations[0]
    item = Media(kind, location, excerpt_of(settings), options_of(kind, settings))
    paths = dict.fromkeys(place[0] for place in described["places"] if place[0] is not None)
    with suppress(OSError, BadRowError):
        if not paths or _content_digest(item).hex() == described["digest"]:
            return item
    changed = f"One of {some_of(paths)}" if len(paths) > 1 else next(iter(paths))
    raise DataError(f"{changed} has changed or gone since the run began. Restore it, and start the run again.")


def _parsed(record: bytes) -> tuple[dict[str, Any], list[Media]]:
    line, _, embedded = record.partition(b"\n")
    described = json.loads(line)
    return described, [_item(item, embedded) for item in described["items"]]


def media_spans(record: bytes) -> list[tuple[MediaSpan, ...]]:
    """The spans of each of the row's sequences."""
    described, items = _parsed(record)
    return [tuple(MediaSpan(items[number], start, stop) for number, start, stop in own) for own in described["spans"]]


def earlier_fingerprint(record: bytes) -> bytes:
    """`StoredMedia.taught` as releases before 0.2 had it, which read all of every picture."""
    described, items = _parsed(record)
    return b"".join(_taught(items[number], _content_digest(items[number], digest)) for number in described["order"])
