"""Recognises a row as a captioned image, an edit or a conversation, and checks all of it."""

import hashlib
import json
from typing import Any, Literal, NamedTuple, TypedDict

from bridge.data import media
from bridge.data.json_values import unpack_json
from bridge.data.rows import BadRowError
from bridge.errors import some_of
from bridge.models.bagel.data.files import IMAGE_COLUMNS, Picture, Place

IMAGE_MARKER, VIDEO_MARKER = "<image>", "<video>"
CAPTION_COLUMNS = ("captions", "caption", "text", "prompt")
MAX_IMAGES = 1024
_SPEAKERS = {"human": "human", "user": "human", "gpt": "gpt", "assistant": "gpt"}
_SHARD_LABELS = ("dataset_group", "source")

type Kind = Literal["captions", "instruction_list", "conversations"]


class Record(TypedDict):
    origin: str
    kind: Kind
    """The official name of the column that `texts` comes from."""
    texts: list[Any]
    """Captions; or the wordings of each step; or turns with `from` and `value`."""
    images: list[Place]
    """Each also has its `digest`, `width` and `height`, and a video its number of `frames`."""


class Checked(NamedTuple):
    record: Record
    digest: bytes
    """Of the content, wherever it is stored."""
    remarks: list[str]


def _texts(values: Any, what: str) -> list[str]:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise BadRowError(f"has {values!r:.60} for its {what}, which should be text")
    return values


def _captions(column: str, cell: Any) -> list[str]:
    value = unpack_json(cell) if column == "captions" else cell
    values = list(value.values()) if isinstance(value, dict) else [value] if isinstance(value, str) else value
    return _texts(values, column)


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
        if known := _SPEAKERS.get(speaker.strip().lower()):
            turns.append({"from": known, "value": text})
        else:
            remarks.append(f"turns from {speaker:.30} are left out, as BAGEL has no such role")
    if not any(turn["from"] == "gpt" and turn["value"] for turn in turns):
        raise BadRowError("has no reply from gpt to train on")
    if videos > 1 or (videos and images):
        raise BadRowError("may have images or one video, not more")
    marker, held = (VIDEO_MARKER, videos) if videos else (IMAGE_MARKER, images)
    marked = sum(turn["value"].count(marker) for turn in turns if turn["from"] == "human")
    if marked != held:
        raise BadRowError(f"has {marked} {marker} markers in its human turns, for {held} files")
    return turns


def _measured(picture: Picture, is_video: bool) -> Place:
    """Decodes it whole, so that no damage is left for the middle of a run."""
    if not is_video:
        width, height = media.read_image(picture.source).size
        return picture.place | {"width": width, "height": height}
    video = media.probe_video(picture.source)
    media.read_frames(picture.source, [video.frames - 1])
    return picture.place | {"width": video.width, "height": video.height, "frames": video.frames}


def pictures_of(cells: dict[str, Any]) -> tuple[list[Picture], list[Picture]]:
    """The images, and the videos."""
    return next(filter(None, map(cells.get, IMAGE_COLUMNS)), []), cells.get("video", [])


def recognise(origin: str, cells: dict[str, Any]) -> Checked:
    images, videos = pictures_of(cells)
    remarks: list[str] = []
    columns = ("conversations", "instruction_list", *CAPTION_COLUMNS)
    column = next((name for name in columns if cells.get(name) is not None), None)
    if column is None:
        raise BadRowError(f"has none of the columns {', '.join(columns)}; it has {some_of(cells) or 'none'}")
    if len(images) > MAX_IMAGES:
        raise BadRowError(f"has {len(images):,} images; the limit is {MAX_IMAGES:,}")
    if videos and column != "conversations":
        raise BadRowError("has a video, which only a conversation can")
    texts: list[Any]
    kind: Kind
    if column == "conversations":
        kind, texts = "conversations", _turns(cells[column], len(images), len(videos), remarks)
    elif column == "instruction_list":
        kind, texts = "instruction_list", _instructions(cells[column], len(images))
    elif len(images) == 1:
        kind, texts = "captions", _captions(column, cells[column])
        remarks += [] if any(map(str.strip, texts)) else ["an image with an empty caption is trained without one"]
    else:
        raise BadRowError(f"has a caption and {len(images)} images; give one, in the column `image`")
    try:
        described = json.dumps([kind, texts], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadRowError("holds invalid Unicode: stray bytes or half a surrogate pair") from None

    places = [_measured(picture, bool(videos)) for picture in images or videos]
    for place, picture in zip(places, images or videos, strict=True):
        place["digest"] = media.digest(picture.source).hex()
    contents = "".join(place["digest"] for place in places)
    used = (column, *_SHARD_LABELS)
    unused = (name for name, cell in cells.items() if name not in used and cell and cell not in (images, videos))
    remarks += [f"the column {name:.40} is not used" for name in unused]
    record: Record = {"origin": origin, "kind": kind, "texts": texts, "images": places}
    return Checked(record, hashlib.sha256(described + contents.encode()).digest(), remarks)
