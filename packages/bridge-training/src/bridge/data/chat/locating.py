"""Finds where a template put each passage of a chat.

The chat is rendered once more with a numbered tag on both sides of every passage. If the text is the same without
the tags, they give exact places, however the template moved, quoted or trimmed things. Nothing is searched for, so
nothing that a message says can move a label. A template that reacts to the tags is asked about one passage at a time.

What the template wrote around the words of a plain chat is remembered. A later chat with the same roles needs no tags
if its text is exactly that frame around its own words.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal
from weakref import WeakKeyDictionary

from bridge.data.attachments import ANY_MARK
from bridge.data.chat.template import MARKER, ChatTemplate, is_plain
from bridge.data.messages import Message
from bridge.data.records import Chat

type Span = tuple[int, int]
type PassageKind = Literal["text", "reasoning", "tool call"]

THINK_TAGS = ("<think>", "</think>")
"""How rows write reasoning inside a reply's text. Templates cut a reply at these, so each side is a passage."""

_DIVIDER = re.compile(f"({'|'.join(THINK_TAGS)}|{ANY_MARK.pattern})")
_TAG = re.compile(f"{MARKER}(\\d*)([][()]){MARKER}")
_MOST_FRAMES = 256
_FRAMES: WeakKeyDictionary[ChatTemplate, dict[tuple[str, ...], list[str]]] = WeakKeyDictionary()
"""Each template's last frame for each series of roles."""


@dataclass
class Passage:
    """A stretch of a message's words, or the name in a tool call."""

    turn: int
    kind: PassageKind
    words: str
    """Empty for a tool's result that is not text."""
    spans: list[Span] = field(default_factory=list)
    """Each place where the template wrote it."""
    is_whole: bool = True


class Tagged:
    """A copy of a chat with numbered tags around its passages, or around passage number `only`."""

    def __init__(self, chat: Chat, only: int | None = None) -> None:
        self.passages: list[Passage] = []
        self._only = only
        self.chat = Chat([self._message(turn, message) for turn, message in enumerate(chat.messages)], chat.tools)

    def up_to(self, turn: int) -> Chat:
        """The tagged chat before message number `turn`."""
        return Chat(self.chat.messages[:turn], self.chat.tools)

    def _tag(self, turn: int, kind: PassageKind, text: str) -> str:
        words = text.strip()
        if not words:
            return text
        number = len(self.passages)
        self.passages.append(Passage(turn, kind, words))
        if self._only not in (None, number):
            return text
        # Inside the spaces, which templates trim.
        return text.replace(words, f"{MARKER}{number}({MARKER}{words}{closing_tag(number)}", 1)

    def _content(self, turn: int, message: Message) -> object:
        content = message["content"]
        if not isinstance(content, str):
            stand_in = self._tag(turn, "text", "x")
            self.passages[-1].words = ""
            return stand_in if MARKER in stand_in else content
        pieces = _DIVIDER.split(content)
        for place in range(0, len(pieces), 2):  # the odd places hold the dividers
            is_reasoning = message["role"] == "assistant" and THINK_TAGS[1] in pieces[place + 1 :]
            pieces[place] = self._tag(turn, "reasoning" if is_reasoning else "text", pieces[place])
        return "".join(pieces)

    def _message(self, turn: int, message: Message) -> Message:
        tagged = dict(message)
        if "reasoning_content" in message:
            tagged["reasoning_content"] = self._tag(turn, "reasoning", message["reasoning_content"])
        tagged["content"] = self._content(turn, message)
        if "tool_calls" in message:
            tagged["tool_calls"] = []
            for call in message["tool_calls"]:
                name = self._tag(turn, "tool call", call["function"]["name"])
                tagged["tool_calls"].append(call | {"function": call["function"] | {"name": name}})
        return tagged


def closing_tag(number: int) -> str:
    """The tag that follows passage `number`."""
    return f"{MARKER}{number}){MARKER}"


def without_tags(text: str) -> str:
    """A rendered text with all tags removed."""
    return _TAG.sub("", text)


def shared_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    """How many characters two texts, or how many items two lists, have in common at their start."""
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return place
    return min(len(first), len(second))


def _shared_suffix(first: str, second: str) -> int:
    return shared_prefix(first[::-1], second[::-1])


def _tag_places(tagged_text: str) -> dict[str, list[int]]:
    """Where each tag, such as `3(`, stands in the text without tags."""
    places = defaultdict(list)
    removed = 0
    for tag in _TAG.finditer(tagged_text):
        places[tag[1] + tag[2]].append(tag.start() - removed)
        removed += len(tag[0])
    return places


def _read_tags(passage: Passage, number: int, places: dict[str, list[int]], text: str) -> None:
    """Sets a passage's spans from its tags. A template that cut the passage has kept only one of the two."""
    starts = places[f"{number}("]
    stops = places[f"{number})"]
    length = len(passage.words)
    passage.is_whole = bool(starts and stops)
    if passage.is_whole:
        passage.spans = list(zip(starts, stops, strict=False))
    elif starts:
        passage.spans = [
            (start, start + shared_prefix(text[start : start + length], passage.words)) for start in starts
        ]
    else:
        passage.spans = [(stop - _shared_suffix(text[:stop], passage.words), stop) for stop in stops]


def _locate_by_difference(passage: Passage, text: str, tagged_text: str | None, earliest: int) -> None:
    """Places a passage by where its tags change the text.

    This is for a passage whose tags change more than themselves, or that the template refuses with tags.
    """
    start = earliest
    stop = len(text)
    if tagged_text is not None:
        start = shared_prefix(text, tagged_text)
        stop -= _shared_suffix(text[start:], tagged_text[start:])
    for origin in (max(start, earliest), start):
        found = text.find(passage.words, origin)
        if passage.words and 0 <= found <= stop:
            passage.spans = [(found, found + len(passage.words))]
            return
    passage.spans = [(start, start if tagged_text is None else stop)]


def _roles_of_whole_messages(chat: Chat) -> tuple[str, ...] | None:
    """None unless the chat is plain, and each message is one passage with no space around it."""
    if not is_plain(chat):
        return None
    for message in chat.messages:
        words = message["content"]
        if not words or words[0].isspace() or words[-1].isspace() or "think>" in words:
            return None
        if not words.isascii() and ANY_MARK.search(words):
            return None
    return tuple([message["role"] for message in chat.messages])


def _frame_of(passages: list[Passage], text: str) -> list[str] | None:
    """The text before each passage and after the last, if each is there once, in order and unchanged."""
    frame = []
    position = 0
    for passage in passages:
        if not passage.is_whole or len(passage.spans) != 1:
            return None
        start, stop = passage.spans[0]
        if start < position or text[start:stop] != passage.words:
            return None
        frame.append(text[position:start])
        position = stop
    return [*frame, text[position:]]


def _within_frame(frame: list[str], chat: Chat, text: str) -> list[Passage] | None:
    """None unless `text` is the frame around the chat's words."""
    pieces: list[str] = []
    passages = []
    position = 0
    for turn, message in enumerate(chat.messages):
        words = message["content"]
        start = position + len(frame[turn])
        position = start + len(words)
        pieces += frame[turn], words
        passages.append(Passage(turn, "text", words, [(start, position)]))
    return passages if "".join(pieces) + frame[-1] == text else None


def locate(template: ChatTemplate, chat: Chat, text: str) -> list[Passage]:
    """The chat's passages, each with its places in `text`, which is the rendered chat."""
    roles = _roles_of_whole_messages(chat)
    if roles is None:
        return _locate_by_tags(template, chat, text)
    frames = _FRAMES.setdefault(template, {})
    passages = _within_frame(frames[roles], chat, text) if roles in frames else None
    if passages is None:
        passages = _locate_by_tags(template, chat, text)
        frame = _frame_of(passages, text)
        if frame and (roles in frames or len(frames) < _MOST_FRAMES):
            frames[roles] = frame
    return passages


def _locate_by_tags(template: ChatTemplate, chat: Chat, text: str) -> list[Passage]:
    tagged = Tagged(chat)
    tagged_text = template.try_render(tagged.chat)
    if tagged_text is not None and without_tags(tagged_text) == text:
        places = _tag_places(tagged_text)
        for number, passage in enumerate(tagged.passages):
            _read_tags(passage, number, places, text)
        return tagged.passages

    earliest = 0
    for number, passage in enumerate(tagged.passages):
        tagged_text = template.try_render(Tagged(chat, only=number).chat)
        if tagged_text is not None and without_tags(tagged_text) == text:
            _read_tags(passage, number, _tag_places(tagged_text), text)
        else:
            _locate_by_difference(passage, text, tagged_text, earliest)
        if passage.spans:
            earliest = passage.spans[0][1]
    return tagged.passages


def generation_blocks(template: ChatTemplate, chat: Chat, text: str) -> list[Span] | None:
    """What the template's own `generation` markers enclose, if it has any that can be placed."""
    shown = template.try_render(chat, show_blocks=True) if template.has_blocks else None
    if shown is None or without_tags(shown) != text:
        return None
    places = _tag_places(shown)
    return list(zip(places["["], places["]"], strict=False))
