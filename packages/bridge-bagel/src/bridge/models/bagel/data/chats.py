"""Rows with `messages`, as a run of texts and images. An image in a reply is one that the model learns to draw."""

import re
from dataclasses import dataclass, field
from typing import Any, TypedDict

from bridge.data.messages import LISTED_MEDIA, Message, MessageReader
from bridge.data.rows import BadRowError

_MARKER = re.compile(r"(<image>|<video>)")
_PART_KINDS = {
    **dict.fromkeys(("image", "image_url", "input_image", "image_path"), "image"),
    **dict.fromkeys(("video", "video_url", "input_video", "video_path"), "video"),
}
_LOCATION_KEYS = (*_PART_KINDS, "path", "url", "bytes", "content", "value")


class ChatTurn(TypedDict):
    """A message in its plainest spelling, which is also how prepared shards hold it."""

    role: str
    content: list[dict[str, str]]
    """Parts of the `type` text, image or video. The files are the row's, in order."""
    weight: int


@dataclass
class BagelChat:
    """A row's messages as turns, with the files that they name and remarks on what was not used."""

    turns: list[ChatTurn] = field(default_factory=list)
    named: dict[str, list[Any]] = field(default_factory=dict)
    """The images and videos that the messages name themselves."""
    remarks: list[str] = field(default_factory=list)

    def places(self, kind: str) -> int:
        """How many parts are images, or videos."""
        return sum(part["type"] == kind for turn in self.turns for part in turn["content"])


def _text(words: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": words}] if words else []


def _marked(words: str) -> list[dict[str, str]]:
    """The parts of a text that is cut at its markers, and trimmed around them as a conversation's text is."""
    pieces = _MARKER.split(words)
    if len(pieces) == 1:
        return _text(words)
    parts: list[dict[str, str]] = []
    for place, piece in enumerate(pieces):
        is_marker = place % 2 == 1
        parts += [{"type": piece.strip("<>")}] if is_marker else _text(piece.strip())
    return parts


def _media_part(part: dict[str, Any], chat: BagelChat) -> dict[str, str]:
    kind = _PART_KINDS.get(str(part["type"]))
    if kind is None:
        raise BadRowError(f"has a part of the type {part['type']!r:.40}; BAGEL takes text, images and video")
    if part.get("index") not in (None, chat.places(kind)):
        raise BadRowError(
            f"has a part with the index {part['index']!r:.40}; list the files in the order of their parts"
        )
    location = next((part[key] for key in _LOCATION_KEYS if part.get(key)), None)
    if isinstance(location, dict):
        location = location.get("url", location)
    if location is not None:
        chat.named.setdefault(kind, []).append(location)
    return {"type": kind}


def _add_turn(message: Message, chat: BagelChat, has_typed_media: bool) -> None:
    if message["role"] == "tool" or "tool_calls" in message:
        raise BadRowError("has tool calls, for which BAGEL has no format")
    parts: list[dict[str, str]] = []
    is_trained = message["role"] == "assistant" and "weight" not in message
    chat.turns.append({"role": message["role"], "content": parts, "weight": int(is_trained)})
    content = message["content"]
    for piece in content if isinstance(content, list) else [content]:
        if isinstance(piece, str):
            parts += _text(piece) if has_typed_media else _marked(piece)
        else:
            parts.append(_media_part(piece, chat))
    if "reasoning_content" in message:
        opening = parts.pop(0)["text"] if parts and parts[0]["type"] == "text" else ""
        parts[:0] = _text(f"<think>{message['reasoning_content']}</think>{opening}")
    for key, value in message.get(LISTED_MEDIA, {}).items():
        kind = key.removesuffix("s")
        if kind not in _PART_KINDS:
            raise BadRowError("has sound, which BAGEL cannot hear")
        files = value if isinstance(value, list) else [value]
        chat.named.setdefault(kind, []).extend(files)
        if not any(part["type"] == kind for part in parts):
            place = len(parts) if message["role"] == "assistant" else 0
            parts[place:place] = [{"type": kind} for _ in files]


def read_chat(cell: Any) -> BagelChat:
    """Reads a `messages` cell. Where a chat has parts for its media, `<image>` in a text is only text."""
    reader = MessageReader(takes_media=True)
    messages = reader.read(cell, "messages")
    contents = [message["content"] for message in messages if isinstance(message["content"], list)]
    has_typed_media = any(isinstance(part, dict) for content in contents for part in content)
    chat = BagelChat(remarks=[f"the key {key:.40} of a message is not used" for key in reader.unused_keys])
    for message in messages:
        _add_turn(message, chat, has_typed_media)
    return chat


def checked_turns(cell: Any, images: int, videos: int, remarks: list[str]) -> list[ChatTurn]:
    """A chat's turns, with a place for each of the row's files. Those without one go before the first question."""
    chat = read_chat(cell)
    remarks += chat.remarks
    first_question = next((turn for turn in chat.turns if turn["role"] == "user"), None)
    for kind, held in (("image", images), ("video", videos)):
        if first_question is not None and not chat.places(kind):
            first_question["content"][:0] = [{"type": kind} for _ in range(held)]
        if chat.places(kind) != held:
            raise BadRowError(f"has {chat.places(kind)} places for {kind}s in its messages, and {held} files")
    replies = [turn for turn in chat.turns if turn["role"] == "assistant"]
    if any(part["type"] == "video" for turn in replies for part in turn["content"]):
        raise BadRowError("has a video in a reply, and BAGEL draws single images")
    if not any(turn["weight"] and turn["content"] for turn in replies):
        raise BadRowError("has no reply from the assistant to train on")
    return chat.turns


def drawn_images(turns: list[ChatTurn]) -> int:
    """How many images the model learns to draw in these turns."""
    return sum(part["type"] == "image" for turn in turns if turn["weight"] for part in turn["content"])
