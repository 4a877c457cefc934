"""The images, videos and recordings of a chat: where each is, and where it stands among the words.

A message's content stays one string, in which a reserved character marks each item. Nothing is opened here.
"""

import base64
import binascii
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from bridge.data.cells import with_plain_names
from bridge.data.disk_errors import raise_if_passing
from bridge.data.json_values import unpack_json
from bridge.data.media import IMAGE_SUFFIXES
from bridge.data.media_files import WHOLE, Excerpt, Source
from bridge.data.media_settings import Options, excerpt_of, is_setting, options_of
from bridge.data.media_sound import as_wav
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
_JSON_CELL = re.compile(r"""\s*(\[\s*["{\]]|\{")""")
_MAX_PATH = 4096


@dataclass(frozen=True)
class Extent:
    """A file stored inside another, such as a shard's member."""

    path: Path
    start: int
    size: int


@dataclass(frozen=True)
class Media:
    """One image, video or recording of a row: where it is, and how it is to be read."""

    kind: Kind
    location: "Path | bytes | Extent | tuple[Media, ...]"
    """A video may be a list of images, which are its frames."""
    excerpt: Excerpt = WHOLE
    options: Options = ()
    is_blank: bool = False
    """Only its size is wanted, so black pixels may stand in for its own."""

    @property
    def is_frame_list(self) -> bool:
        return isinstance(self.location, tuple)

    @property
    def files(self) -> "tuple[Media, ...]":
        """The frames of a list, or else the item itself."""
        return self.location if isinstance(self.location, tuple) else (self,)

    def source(self) -> Source:
        """The path or the bytes that the decoders of `bridge.data.media` take. Not for a list of frames."""
        extent = self.location
        assert not isinstance(extent, tuple)
        if not isinstance(extent, Extent):
            return extent
        try:
            with extent.path.open("rb") as file:
                file.seek(extent.start)
                return file.read(extent.size)
        except OSError as error:
            raise_if_passing(error, extent.path)
            raise BadRowError(f"has its {self.kind} in {extent.path}, which cannot be read: {error.strerror}") from None


def split_at_marks(content: str) -> Iterator[tuple[str, Kind | None]]:
    """Each run of words, and the kind of the item that follows it."""
    kinds = {mark: kind for kind, mark in MARKS.items()}
    following = [kinds[mark] for mark in ANY_MARK.findall(content)]
    return zip(ANY_MARK.split(content), [*following, None], strict=True)


def as_parts(content: str) -> list[dict[str, Any]]:
    """Marked content as typed parts, whose items have no source."""
    parts: list[dict[str, Any]] = []
    for words, kind in split_at_marks(content):
        if words:
            parts.append({"type": "text", "text": words})
        if kind:
            parts.append({"type": kind, kind: ""})  # some templates look for the key, and not at the type
    return parts or [{"type": "text", "text": ""}]


def _decoded(text: Any, kind: Kind) -> bytes:
    try:
        return text if isinstance(text, bytes) else base64.b64decode("".join(str(text).split()), validate=True)
    except (binascii.Error, ValueError):
        raise BadRowError(f"has embedded {kind} data that is not base64") from None


def _unmarked(text: str) -> str:
    mark = ANY_MARK.search(text)
    if mark:
        raise BadRowError(f"holds U+{ord(mark[0]):X}, which Bridge reserves for locating media")
    return text


def _ending(member: str) -> str:
    """What follows the sample's key in a member's name, such as `2.jpg`."""
    return member.partition(".")[2]


def _number(member: str) -> int:
    """A member's number, so that `KEY.2.jpg` comes before `KEY.10.jpg`, which tar puts first."""
    found = re.search(r"\d{1,9}", _ending(member).rpartition(".")[0])
    return int(found[0]) if found else 0


def _first_filled(fields: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return next(filter(None, map(fields.get, keys)), None)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _names_an_image(value: Any) -> bool:
    name = value.get("path") if isinstance(value, dict) else value
    return isinstance(name, str) and (name.strip().lower().endswith(IMAGE_SUFFIXES) or name.startswith("data:image/"))


def _with_settings(item: Media, fields: Mapping[str, Any]) -> Media:
    """The item, with any excerpt, size or rate that `fields` give."""
    options = options_of(item.kind, fields)
    excerpt = excerpt_of(fields)
    return replace(item, excerpt=item.excerpt if excerpt == WHOLE else excerpt, options=options or item.options)


@dataclass(frozen=True)
class _Slot:
    """A marker, or a part that names no file. The next item of its kind goes there."""

    kind: Kind
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False)


type _Piece = str | Media | _Slot


class Attachments:
    """One row's media. Items of its columns go to the markers and to the parts that name no source, in order."""

    def __init__(self, cells: Mapping[Kind, Any], members: Mapping[str, Media], folder: Path) -> None:
        self._members = members
        self._folder = folder
        self._unnamed_members = {name: members[name] for name in sorted(members, key=_number)}
        self._member_endings = {_ending(name): name for name in members}
        self._bare_parts = Counter[Kind]()
        self._listed = {kind: deque(self._items(kind, cells.get(kind))) for kind in KINDS}

    def _items(self, kind: Kind, cell: Any) -> list[Media]:
        """The items in one cell, which may hold a list of them."""
        if isinstance(cell, str) and _JSON_CELL.match(cell):
            cell = unpack_json(cell)
        if isinstance(cell, str) and cell.startswith("['"):
            raise BadRowError(f"holds Python's spelling of a list of {kind} files. Write that column with json.dumps")
        values = cell if isinstance(cell, list) else [cell]
        if kind == "video" and values and all(map(_names_an_image, values)):
            values = [values]  # the frames of one video
        return [self._item(kind, value) for value in values if value not in (None, "")]

    def _described_item(self, kind: Kind, fields: Mapping[str, Any]) -> Media:
        if kind == "audio" and "array" in fields:
            return Media(kind, as_wav(fields["array"], fields.get("sampling_rate")))
        embedded = _first_filled(fields, ("bytes", "base64", "binary", "data"))
        if embedded:
            return Media(kind, _decoded(embedded, kind))
        keys = (kind, f"{kind}_url", f"input_{kind}", "path", "url", "content", "value")
        return self._item(kind, _first_filled(fields, keys))

    def _item(self, kind: Kind, value: Any) -> Media:
        """One item, from a path, a shard member's name, bytes, a data URI, a list of frames or an object."""
        if isinstance(value, dict):
            fields = with_plain_names(value)
            return _with_settings(self._described_item(kind, fields), fields)
        if kind == "video" and isinstance(value, list) and value:
            if len(value) > MAX_ITEMS:
                raise BadRowError(f"has a list of {len(value):,} frames; the limit is {MAX_ITEMS:,}")
            return Media(kind, tuple(self._item("image", frame) for frame in value))
        if isinstance(value, bytes):
            return Media(kind, value)
        if not isinstance(value, str):
            given = "a list" if isinstance(value, list) else repr(value)[:40]
            raise BadRowError(f"has {given} for its {kind}, which should be one file's path or bytes")
        uri = _DATA_URI.match(value)
        if uri:
            return Media(kind, _decoded(value[uri.end() :], kind))
        name = value.strip().removeprefix("file://")
        lower_name = name.lower()
        member = self._member_endings.get(lower_name, lower_name.rpartition("/")[2])
        if member in self._members:
            self._unnamed_members.pop(member, None)
            return Media(kind, self._members[member].location)
        if "://" in name[:_MAX_PATH]:
            raise BadRowError(f"names {name[:200]}, and Bridge does not fetch URLs. Download it and give the path")
        if len(name) > _MAX_PATH or not name.isprintable():
            raise BadRowError(f"has text for its {kind} that is no path. Embed bytes as data:;base64,...")
        return Media(kind, self._folder / name.replace("\\", "/"))

    def _pieces(self, message: Message) -> Iterator[_Piece]:
        """Words, items, and the places of those that the columns are to supply."""
        content = message["content"]
        if isinstance(content, list):
            for part in content:
                yield _unmarked(part) if isinstance(part, str) else self._part(part)
        elif message["role"] == "user":
            for place, piece in enumerate(_MARKER.split(_unmarked(content))):
                yield _Slot(KINDS[KINDS.index(piece)]) if place % 2 else piece
        else:
            yield _unmarked(content)

    def _own_pieces(self, message: Message) -> list[_Piece]:
        """A message's pieces, with the items that it lists itself in its markers, or else at its start."""
        pieces = list(self._pieces(message))
        listed = message.get(LISTED_MEDIA, {})
        for kind in reversed(KINDS):
            items = self._items(kind, listed.get(kind)) + self._items(kind, listed.get(f"{kind}s"))
            markers = [place for place, piece in enumerate(pieces) if piece == _Slot(kind)]
            if items and markers and len(items) != len(markers):
                raise BadRowError(f"has a message with {len(markers)} <{kind}> placeholders for {len(items)} files")
            for place, item in zip(markers, items, strict=False):
                slot = pieces[place]
                assert isinstance(slot, _Slot)
                pieces[place] = _with_settings(item, slot.fields)
            if not markers:
                pieces[:0] = items
        return pieces

    def _part(self, part: dict[str, Any]) -> Media | _Slot:
        known = _PART_TYPE.fullmatch(str(part["type"]))
        if not known:
            raise BadRowError(f"has a part of type {part['type']!r}; use text, image, video or audio")
        kind = KINDS[KINDS.index(known[1])]
        is_bare = all(key in ("type", "index") or is_setting(key) or value == "" for key, value in part.items())
        if not is_bare:
            return self._item(kind, part)
        if part.get("index", self._bare_parts[kind]) != self._bare_parts[kind]:
            raise BadRowError(f"has the {kind} index {part['index']!r} out of turn. List the files in order")
        self._bare_parts[kind] += 1
        return _Slot(kind, part)

    def _add_members(self, kind: Kind) -> None:
        """Lists a shard's members that no part named. They replace the paths that they were packed from, if given."""
        listed = self._listed[kind]
        members = [item for item in self._unnamed_members.values() if item.kind == kind]
        if len(listed) == len(members) and all(isinstance(item.location, Path) for item in listed):
            listed.clear()
        listed += members

    def _read_image_markers_as_video(self, pieces: dict[int, list[_Piece]]) -> None:
        """LLaVA-Video marks a video with `<image>`."""
        has_video_markers = any(_Slot("video") in turn for turn in pieces.values())
        if self._listed["video"] and not self._listed["image"] and not has_video_markers:
            for turn in pieces.values():
                turn[:] = [_Slot("video") if piece == _Slot("image") else piece for piece in turn]

    def _filled(self, piece: _Piece) -> str | Media:
        if isinstance(piece, _Slot):
            return _with_settings(self._listed[piece.kind].popleft(), piece.fields)
        return piece

    def _match_slots(self, kind: Kind, pieces: dict[int, list[_Piece]], first_question: int | None) -> None:
        """Requires a slot for each listed item of a kind. A chat with none gets them before its first question."""
        slot = _Slot(kind)
        listed = self._listed[kind]
        named = [piece for turn in pieces.values() for piece in turn if isinstance(piece, Media) and piece.kind == kind]
        slots = sum(turn.count(slot) for turn in pieces.values())
        if not slots and [item.location for item in listed] == [item.location for item in named]:
            listed.clear()  # the column repeats what the parts say
        if listed and not slots and not named and first_question is not None:
            pieces[first_question][:0] = [slot] * len(listed)
        elif slots != len(listed):
            placeholders = _counted(slots, f"<{kind}> placeholder")
            files = _counted(len(listed), f"{kind} file")
            raise BadRowError(f"has {placeholders} for {files}")

    def attach(self, messages: list[Message]) -> tuple[list[Message], list[Media]]:
        """The messages with their content marked, and the item of each mark."""
        pieces = {
            turn: self._own_pieces(message)
            for turn, message in enumerate(messages)
            if not isinstance(message["content"], dict)  # a tool's result
        }
        for kind in KINDS:
            self._add_members(kind)
        self._read_image_markers_as_video(pieces)
        first_question = next((turn for turn, message in enumerate(messages) if message["role"] == "user"), None)
        for kind in reversed(KINDS):
            self._match_slots(kind, pieces, first_question)

        marked = list(messages)
        media = []
        for turn, said in pieces.items():
            filled = list(map(self._filled, said))
            media += [piece for piece in filled if isinstance(piece, Media)]
            marked[turn] = {key: value for key, value in marked[turn].items() if key != LISTED_MEDIA}
            texts = [piece if isinstance(piece, str) else MARKS[piece.kind] for piece in filled]
            marked[turn]["content"] = "".join(texts)
        if len(media) > MAX_ITEMS:
            raise BadRowError(f"has {len(media):,} images, videos and recordings; the limit is {MAX_ITEMS:,}")
        return marked, media
