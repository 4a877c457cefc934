"""Recognises a row as a captioned image, an edit or a chat, and checks all of it."""

import hashlib
import json
from typing import Any, Literal, NamedTuple, TypedDict

from bridge.data import media
from bridge.data.json_values import unpack_json
from bridge.data.rows import BadRowError
from bridge.diffusion.data.buckets import MOST_DECODED_PIXELS
from bridge.errors import some_of
from bridge.models.bagel.data.chats import checked_turns
from bridge.models.bagel.data.edits import CAPTION_COLUMNS, INSTRUCTION_COLUMNS, TARGET_COLUMNS, reference_columns
from bridge.models.bagel.data.files import IMAGE_COLUMNS, VIDEO_COLUMNS, Place, RowPicture

IMAGE_MARKER = "<image>"
VIDEO_MARKER = "<video>"
TEXT_COLUMNS = ("conversations", "messages", "instruction_list", *CAPTION_COLUMNS)
MAX_IMAGES = 1024
_SPEAKERS = {"human": "human", "user": "human", "gpt": "gpt", "assistant": "gpt"}
_SHARD_LABELS = ("dataset_group", "source")

type Kind = Literal["captions", "instruction", "instruction_list", "conversations", "messages"]


class Record(TypedDict):
    """A checked row, as the index keeps it."""

    origin: str
    kind: Kind
    """The usual name of the column that `texts` comes from."""
    texts: list[Any]
    """Captions; an instruction's wordings; those of each step; turns with `from` and `value`; or `ChatTurn`s."""
    images: list[Place]
    """Each also has its `digest`, `width` and `height`, and a video its `frames`. An instruction's target is last."""


class Checked(NamedTuple):
    """A record, with its hash and remarks on what its row left unused."""

    record: Record
    digest: bytes
    """A hash of the content, wherever it is stored."""
    remarks: list[str]


def _texts(values: Any, what: str) -> list[str]:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise BadRowError(f"has {values!r:.60} for its {what}, which should be text")
    return values


def _captions(column: str, cell: Any) -> list[str]:
    value = unpack_json(cell) if column == "captions" else cell
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, str):
        value = [value]
    return _texts(value, column)


def _instructions(cell: Any, images: int) -> list[list[str]]:
    steps = unpack_json(cell)
    if not isinstance(steps, list) or not 0 < len(steps) == images - 1:
        raise BadRowError(
            f"has {images} images; an edit needs at least 2, and a list with an instruction for each step"
        )
    wordings = [_texts([step] if isinstance(step, str) else step, "instruction_list") for step in steps]
    if not all(wordings):
        raise BadRowError("has a step with no wording in its instruction_list")
    return wordings


def _turns(cell: Any, images: int, videos: int, remarks: list[str]) -> list[dict[str, str]]:
    given = unpack_json(cell)
    if not isinstance(given, list) or not all(isinstance(turn, dict) for turn in given):
        raise BadRowError("has conversations that are no list of turns with `from` and `value`")
    turns = []
    for turn in given:
        speaker, text = _texts([turn.get("from"), turn.get("value")], "turn's `from` and `value`")
        known = _SPEAKERS.get(speaker.strip().lower())
        if known:
            turns.append({"from": known, "value": text})
        else:
            remarks.append(f"turns from {speaker:.30} are left out, as BAGEL has no such role")
    if not any(turn["from"] == "gpt" and turn["value"] for turn in turns):
        raise BadRowError("has no reply from gpt to train on")
    marker = VIDEO_MARKER if videos else IMAGE_MARKER
    held = videos or images
    marked = sum(turn["value"].count(marker) for turn in turns if turn["from"] == "human")
    if marked != held:
        raise BadRowError(f"has {marked} {marker} markers in its human turns, for {held} files")
    return turns


def _measured(picture: RowPicture, is_video: bool, decode: bool) -> Place:
    """A picture's place, with its size and its digest."""
    source = picture.source
    if not is_video:
        if decode:
            media.read_image(source, MOST_DECODED_PIXELS)
        width, height = media.probe_image(source)
        return picture.place | {"width": width, "height": height, "digest": media.picture_digest(source).hex()}
    video = media.probe_video(source)
    if decode:
        media.read_frames(source, [video.frames - 1])
    sizes = {"width": video.width, "height": video.height, "frames": video.frames}
    return picture.place | sizes | {"digest": media.digest(source).hex()}


def _holds_pictures(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], RowPicture)


def all_pictures(cells: dict[str, Any]) -> list[RowPicture]:
    """Every image and video among a row's cells."""
    return [picture for cell in filter(_holds_pictures, cells.values()) for picture in cell]


def _pictures_in(cells: dict[str, Any], columns: list[str]) -> list[RowPicture]:
    return [picture for name in columns for picture in cells[name]]


def _picture_columns(cells: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The columns of the images that are shown, and those of an edit's target."""
    filled = [name for name, cell in cells.items() if _holds_pictures(cell)]
    targets = [name for name in filled if name in TARGET_COLUMNS]
    shown = [name for name in IMAGE_COLUMNS if name in filled][:1]
    if targets:
        shown += reference_columns(filled)
    return shown, targets


def _wordings(column: str, cell: Any, references: int, targets: int) -> list[str]:
    if targets != 1 or not references:
        raise BadRowError(f"has {references} source images and {targets} targets; an edit has one target and a source")
    wordings = _captions(column, cell)
    if not wordings or not all(map(str.strip, wordings)):
        raise BadRowError(f"has an empty {column}")
    return wordings


def _read_texts(
    column: str, cell: Any, images: int, targets: int, videos: int, remarks: list[str]
) -> tuple[Kind, list[Any]]:
    if images + targets > MAX_IMAGES:
        raise BadRowError(f"has {images + targets:,} images; the limit is {MAX_IMAGES:,}")
    if videos > 1 or (videos and images):
        raise BadRowError("may have images or one video, not more")
    if column == "conversations":
        return "conversations", _turns(cell, images, videos, remarks)
    if column == "messages":
        return "messages", checked_turns(cell, images, videos, remarks)
    if videos:
        raise BadRowError("has a video, which only a conversation can")
    if targets:
        return "instruction", _wordings(column, cell, images, targets)
    if column == "instruction_list":
        return "instruction_list", _instructions(cell, images)
    if images != 1:
        raise BadRowError(f"has a caption and {images} images; give one, in the column `image`")
    captions = _captions(column, cell)
    if not any(map(str.strip, captions)):
        remarks.append("an image with an empty caption is trained without one")
    return "captions", captions


def recognise(origin: str, cells: dict[str, Any], decode: bool = True) -> Checked:
    """Checks a row, and returns its record. Without `decode`, only the headers of its images and videos are read."""
    shown_columns, target_columns = _picture_columns(cells)
    video_columns = [name for name in VIDEO_COLUMNS if _holds_pictures(cells.get(name))]
    shown = _pictures_in(cells, shown_columns)
    targets = _pictures_in(cells, target_columns)
    videos = _pictures_in(cells, video_columns)
    images = shown + targets
    columns = INSTRUCTION_COLUMNS + CAPTION_COLUMNS if targets else TEXT_COLUMNS
    column = next((name for name in columns if cells.get(name) is not None), None)
    if column is None and any(map(cells.get, INSTRUCTION_COLUMNS)):
        raise BadRowError("has an instruction, and no image in a column `target`")
    if column is None:
        raise BadRowError(f"has none of the columns {', '.join(columns)}; it has {some_of(cells) or 'none'}")
    remarks: list[str] = []
    kind, texts = _read_texts(column, cells[column], len(shown), len(targets), len(videos), remarks)
    try:
        described = json.dumps([kind, texts], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadRowError("holds invalid Unicode: stray bytes or half a surrogate pair") from None

    places = [_measured(picture, bool(videos), decode) for picture in images or videos]
    contents = "".join(place["digest"] for place in places)
    used = (column, *shown_columns, *target_columns, *video_columns, *_SHARD_LABELS)
    unused = (name for name, cell in cells.items() if name not in used and cell and cell != images)
    remarks += [f"the column {name:.40} is not used" for name in unused]
    record: Record = {"origin": origin, "kind": kind, "texts": texts, "images": places}
    return Checked(record, hashlib.sha256(described + contents.encode()).digest(), remarks)
