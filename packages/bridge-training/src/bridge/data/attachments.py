"""The images, videos and recordings of a chat: where each is, and where it stands among the words.

A message's content stays one string, in which a reserved character marks each item. Nothing is opened here.
"""

import base64
import binascii
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bridge.data.cells import with_plain_names
from bridge.data.held_file import HeldFile
from bridge.data.json_values import unpack_json
from bridge.data.media import Source
from bridge.data.messages import LISTED_MEDIA, Message
from bridge.data.rows import BadRowError

type Kind = Literal["image", "video", "audio"]

KINDS: tuple[Kind, ...] = ("image", "video", "audio")
MARKS: dict[Kind, str] = {"image": "\U0010fffa", "video": "\U0010fffb", "audio": "\U0010fffc"}
ANY_MARK = re.compile(f"[{''.join(MARKS.values())}]")
MAX_ITEMS = 4096
MEMBERS = "__members__"
"""The column in which a shard's reader puts a sample's media, by their file names in lower case."""

_MARKER = re.compile(f"<({'|'.join(KINDS)})>")
_PART_TYPE = re.compile(f"(?:input_)?({'|'.join(KINDS)})(?:_url|_path|_binary)?")
_DATA_URI = re.compile(r"data:[^,]{0,200};base64,")
_TRIM = re.compile(r"(^|_)(start|end|offset|duration|nframes|fps)($|_)")
_MAX_PATH = 4096


@dataclass(frozen=True)
class Extent:
    """A file stored inside another: a shard's member, or bytes that an index keeps."""

    path: Path
    start: int
    size: int
    held: HeldFile | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Media:
    kind: Kind
    location: Path | bytes | Extent

    def source(self) -> Source:
        """What the decoders of `bridge.data.media` take."""
        if not isinstance(extent := self.location, Extent):
            return extent
        try:
            if extent.held:
                return extent.held.read(extent.start, extent.size)
            with extent.path.open("rb") as file:
                file.seek(extent.start)
                return file.read(extent.size)
        except OSError as error:
            raise BadRowError(f"has its {self.kind} in {extent.path}, which cannot be read: {error.strerror}") from None


def split_at_marks(content: str) -> Iterator[tuple[str, Kind | None]]:
    """Each run of words, and the kind of the item that follows it."""
    kinds = {mark: kind for kind, mark in MARKS.items()}
    return zip(ANY_MARK.split(content), [*(kinds[mark] for mark in ANY_MARK.findall(content)), None], strict=True)


def as_parts(content: str) -> list[dict[str, Any]]:
    """Marked content as typed parts, whose items have no source."""
    parts: list[dict[str, Any]] = []
    for words, kind in split_at_marks(content):
        parts += [{"type": "text", "text": words}] if words else []
        parts += [{"type": kind}] if kind else []
    return parts or [{"type": "text", "text": ""}]


def _decoded(text: Any, kind: Kind) -> bytes:
    try:
        return text if isinstance(text, bytes) else base64.b64decode("".join(str(text).split()), validate=True)
    except (binascii.Error, ValueError):
        raise BadRowError(f"has embedded {kind} data that is not base64") from None


def _unmarked(text: str) -> str:
    if mark := ANY_MARK.search(text):
        raise BadRowError(f"holds U+{ord(mark[0]):X}, which Bridge reserves for locating media")
    return text


def _ending(member: str) -> str:
    return member.partition(".")[2]


def _number(member: str) -> int:
    """So that `KEY.2.jpg` comes before `KEY.10.jpg`, which tar puts first."""
    found = re.search(r"\d{1,9}", _ending(member).rpartition(".")[0])
    return int(found[0]) if found else 0


class Attachments:
    """One row's media. Items of its columns go to the markers and to the parts that name no source, in order."""

    def __init__(self, cells: Mapping[Kind, Any], members: Mapping[str, Media], folder: Path) -> None:
        self._members, self._folder = members, folder
        self._unnamed_members = {name: members[name] for name in sorted(members, key=_number)}
        self._member_endings = {_ending(name): name for name in members}
        self._bare_parts = Counter[Kind]()
        self._listed = {kind: deque(self._items(kind, cells.get(kind))) for kind in KINDS}

    def _items(self, kind: Kind, cell: Any) -> list[Media]:
        cell = unpack_json(cell) if isinstance(cell, str) and re.match(r"""\s*(\[\s*["{\]]|\{")""", cell) else cell
        if isinstance(cell, str) and cell.startswith("['"):
            raise BadRowError(f"holds Python's spelling of a list of {kind} files. Write that column with json.dumps")
        values = cell if isinstance(cell, list) else [cell]
        return [self._item(kind, value) for value in values if value not in (None, "")]

    def _item(self, kind: Kind, value: Any) -> Media:
        if isinstance(value, dict):
            fields = with_plain_names(value)
            if embedded := next(filter(None, map(fields.get, ("bytes", "base64", "binary", "data"))), None):
                return Media(kind, _decoded(embedded, kind))
            keys = (kind, f"{kind}_url", f"input_{kind}", "path", "url", "content", "value")
            return self._item(kind, next(filter(None, map(fields.get, keys)), None))
        if isinstance(value, bytes):
            return Media(kind, value)
        if not isinstance(value, str):
            given = "a list" if isinstance(value, list) else repr(value)[:40]
            raise BadRowError(f"has {given} for its {kind}, which should be one file's path or bytes")
        if uri := _DATA_URI.match(value):
            return Media(kind, _decoded(value[uri.end() :], kind))
        name = value.strip().removeprefix("file://")
        if (member := self._member_endings.get(name.lower(), name.lower().rpartition("/")[2])) in self._members:
            self._unnamed_members.pop(member, None)
            return Media(kind, self._members[member].location)
        if "://" in name[:_MAX_PATH]:
            raise BadRowError(f"names {name[:200]}, and Bridge does not fetch URLs. Download it and give the path")
        if len(name) > _MAX_PATH or not name.isprintable():
            raise BadRowError(f"has text for its {kind} that is no path. Embed bytes as data:;base64,...")
        return Media(kind, self._folder / name.replace("\\", "/"))

    def _pieces(self, message: Message) -> Iterator[str | Media | tuple[Kind]]:
        """Words, items, and the kinds of those that the columns are to supply."""
        content = message["content"]
        if isinstance(content, list):
            for part in content:
                yield _unmarked(part) if isinstance(part, str) else self._part(part)
        elif message["role"] == "user":
            for place, piece in enumerate(_MARKER.split(_unmarked(content))):
                yield (KINDS[KINDS.index(piece)],) if place % 2 else piece
        else:
            yield _unmarked(content)

    def _own_pieces(self, message: Message) -> list[str | Media | tuple[Kind]]:
        """Items that the message itself lists fill its markers, or else open it."""
        pieces = list(self._pieces(message))
        listed = message.get(LISTED_MEDIA, {})
        for kind in reversed(KINDS):
            items = self._items(kind, listed.get(kind)) + self._items(kind, listed.get(f"{kind}s"))
            markers = [place for place, piece in enumerate(pieces) if piece == (kind,)]
            if items and markers and len(items) != len(markers):
                raise BadRowError(f"has a message with {len(markers)} <{kind}> placeholders for {len(items)} files")
            for place, item in zip(markers, items, strict=False):
                pieces[place] = item
            if not markers:
                pieces[:0] = items
        return pieces

    def _part(self, part: dict[str, Any]) -> Media | tuple[Kind]:
        if not (known := _PART_TYPE.fullmatch(str(part["type"]))):
            raise BadRowError(f"has a part of type {part['type']!r}; use text, image, video or audio")
        kind = KINDS[KINDS.index(known[1])]
        if trims := [key for key in part if _TRIM.search(key)]:
            raise BadRowError(f"has {trims[0]!r} in its {kind} part, but files are used whole. Cut the file instead")
        if not all(key in ("type", "index") or value == "" for key, value in part.items()):
            return self._item(kind, part)
        if part.get("index", self._bare_parts[kind]) != self._bare_parts[kind]:
            raise BadRowError(f"has the {kind} index {part['index']!r} out of turn. List the files in order")
        self._bare_parts[kind] += 1
        return (kind,)

    def _add_members(self, kind: Kind) -> None:
        """A shard's row often still lists the paths that its members were packed from."""
        listed, members = self._listed[kind], [item for item in self._unnamed_members.values() if item.kind == kind]
        if len(listed) == len(members) and all(isinstance(item.location, Path) for item in listed):
            listed.clear()
        listed += members

    def attach(self, messages: list[Message]) -> tuple[list[Message], list[Media]]:
        """The messages with their content marked, and the item of each mark."""
        pieces = {n: self._own_pieces(m) for n, m in enumerate(messages) if not isinstance(m["content"], dict)}
        for kind in reversed(KINDS):
            self._add_members(kind)
            named = [
                piece for turn in pieces.values() for piece in turn if isinstance(piece, Media) and piece.kind == kind
            ]
            if list(self._listed[kind]) == named and not any((kind,) in turn for turn in pieces.values()):
                self._listed[kind].clear()  # the column repeats what the parts say
            wanted, given = sum(turn.count((kind,)) for turn in pieces.values()), len(self._listed[kind])
            asking = next((n for n, message in enumerate(messages) if message["role"] == "user"), None)
            if given and not wanted and not named and asking is not None:
                pieces[asking][:0] = [(kind,)] * given
            elif wanted != given:
                files = f"{given} {kind} file{'s' * (given != 1)}"
                raise BadRowError(f"has {wanted} <{kind}> placeholder{'s' * (wanted != 1)} for {files}")
        marked, media = list(messages), []
        for turn, said in pieces.items():
            filled = [self._listed[piece[0]].popleft() if isinstance(piece, tuple) else piece for piece in said]
            media += [piece for piece in filled if isinstance(piece, Media)]
            marked[turn] = {key: value for key, value in marked[turn].items() if key != LISTED_MEDIA}
            marked[turn]["content"] = "".join(p if isinstance(p, str) else MARKS[p.kind] for p in filled)
        if len(media) > MAX_ITEMS:
            raise BadRowError(f"has {len(media):,} images, videos and recordings; the limit is {MAX_ITEMS:,}")
        return marked, media
