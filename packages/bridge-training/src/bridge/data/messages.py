"""Chat messages in the many spellings people use, brought to the one that chat templates expect."""

import difflib
import json
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from bridge.data.cells import as_flag, as_text, list_of_objects, plain_values, with_plain_names
from bridge.data.media_settings import is_setting
from bridge.data.rows import BadRowError, plain_name
from bridge.data.tools import read_call, read_tools

type Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "tool_response", "observation", "ipython"), "tool"),
}
MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
LISTED_MEDIA = "listed_media"
"""Where a message keeps the values of its `MEDIA_KEYS`, until `Attachments` reads them."""

_CALL_ROLES = ("function_call", "tool_call")
_KEYS = {"from": "role", "value": "content", "reasoning": "reasoning_content", "thinking": "reasoning_content"}
_TRAINED_IF_TRUE = ("weight", "train", "training", "loss", "loss_weight", "loss_scale", "loss_mask")
_TRAINED_IF_FALSE = ("masked",)
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "thinking")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_WORDS_OF_A_PART = ("text", "content", "value", "thinking", "reasoning")
_KEY_OF_A_MEDIA_PART = re.compile(
    r"type|index|path|url|bytes|base64|binary|data|content|value|(input_)?(image|video|audio)(_url)?"
    r"|array|sampling_rate"
)

_MEANINGFUL_KEYS = (*_TRAINED_IF_TRUE, *_TRAINED_IF_FALSE, "content", "tool_calls", "reasoning", "thinking")
_ABOUT_THE_LOSS = re.compile(r"loss|train|mask|weight")
_ABOUT_LEAVING_OUT = re.compile(r"ignore|skip|exclude|learn|supervis")
_ABOUT_REASONING = re.compile(r"reasoning|think|thought")
_ABOUT_CALLS = re.compile(r"calls?$|tool_use|recipient")


def is_message(value: Any) -> bool:
    """Whether an object is one message, and no row that happens to have a column called role."""
    if not isinstance(value, dict):
        return False
    given = {_KEYS.get(plain_name(key), plain_name(key)): member for key, member in value.items()}
    return "content" in given and plain_name(str(given.get("role"))) in ROLES


@lru_cache(maxsize=1024)
def _misspelt_key(key: str) -> str | None:
    return next(iter(difflib.get_close_matches(key, _MEANINGFUL_KEYS, n=1, cutoff=0.82)), None)


def _why_it_matters(key: str, value: Any, reply: Message) -> str | None:
    """How a trained reply could be taught wrongly without this key."""
    is_bad_label = key == "label" and as_flag(value) is False
    is_switch = _ABOUT_LEAVING_OUT.search(key) and as_flag(value) is not None
    if is_bad_label or is_switch or _ABOUT_THE_LOSS.search(key):
        return "It may say what is trained. Put weight: 0 on a whole message to leave it out of the loss"
    meant = _misspelt_key(key)
    if meant:
        return f"Did you mean {meant}? Correct or remove it"
    is_words = isinstance(value, str | list | dict)
    is_reasoning = _ABOUT_REASONING.search(key) or (key, value) == ("channel", "analysis")
    if is_words and is_reasoning and "reasoning_content" not in reply:
        return "Give reasoning as the reply's reasoning_content"
    if is_words and _ABOUT_CALLS.search(key) and value != "all" and "tool_calls" not in reply:
        return "Give calls as the reply's tool_calls"
    return None


def _take_flags(given: dict[str, Any], what: str) -> bool | None:
    """Takes keys such as `weight` out of a message. Returns whether they ask for it to be trained, if any says."""
    wishes = {}
    for key in [key for key in given if key in _TRAINED_IF_TRUE or key in _TRAINED_IF_FALSE]:
        value = given.pop(key)
        flag = as_flag(value)
        if flag is None:
            raise BadRowError(f"{what} has the {key} {value!r:.40}; only 0 and 1, or false and true, are supported")
        wishes[key] = flag if key in _TRAINED_IF_TRUE else not flag
    if len(set(wishes.values())) > 1:
        raise BadRowError(f"{what} has {' and '.join(wishes)}, which disagree on whether it is trained")
    return next(iter(wishes.values()), None)


def _is_part(item: Any) -> bool:
    """Whether an item of a tool's result is a piece of a message, and not the tool's own data."""
    if not isinstance(item, dict):
        return False
    keys = with_plain_names(item).keys()
    return "type" in keys or keys == {"text"}


@dataclass
class _Body:
    """What a message says, gathered from its keys and its typed parts."""

    pieces: list[Any] = field(default_factory=list)
    """Words, and the parts that `Attachments` reads."""
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    unknown: list[tuple[str, Any]] = field(default_factory=list)

    def add_calls(self, value: Any) -> None:
        for given in list_of_objects(value, "tool_calls"):
            call, unknown = read_call(given)
            self.calls.append(call)
            self.unknown += unknown.items()

    def add_part(self, item: Any, what: str, takes_media: bool) -> None:
        part = with_plain_names(item) if isinstance(item, dict) else {"text": item}
        kind = part.get("type", "text")
        if kind in _CALL_PARTS:
            self.add_calls(part.get("value", part))
        elif kind in _TEXT_PARTS or kind in _REASONING_PARTS:
            key = next((key for key in _WORDS_OF_A_PART if part.get(key) is not None), None)
            if key is None:
                raise BadRowError(f"{what} has a part without text")
            is_reasoning = kind in _REASONING_PARTS or key in _REASONING_PARTS
            texts = self.reasoning if is_reasoning else self.pieces
            texts.append(as_text(part[key], what))
            self.unknown += [(other, value) for other, value in part.items() if other not in ("type", key)]
        elif takes_media:
            self.pieces.append(part)
            others = [key for key in part if not _KEY_OF_A_MEDIA_PART.fullmatch(key) and not is_setting(key)]
            self.unknown += [(key, part[key]) for key in others]
        elif re.search("image|video|audio", str(kind)):
            raise BadRowError(f"{what} has a part of type {kind!r}, and this recipe trains on text alone")
        else:
            raise BadRowError(f"{what} has a part of the unknown type {kind!r}")


class MessageReader:
    """Reads one row's messages, and keeps what it finds beside them."""

    def __init__(self, takes_media: bool) -> None:
        self._takes_media = takes_media
        self.tools: list[dict[str, Any]] = []
        """Schemas that a message carried."""
        self.unused_keys: list[str] = []
        self.notes: list[str] = []

    def read(self, value: Any, column: str) -> list[Message]:
        """The messages in one cell, with the roles and keys that chat templates expect."""
        messages: list[Message] = []
        for number, item in enumerate(list_of_objects(value, f"the column {column!r}"), 1):
            given = with_plain_names(item, _KEYS)
            what = f"message {number}"
            if "role" not in given:
                raise BadRowError(f"{what} has no role, only {', '.join(given) or 'nulls'}")
            role = plain_name(as_text(given.pop("role"), f"the role of {what}"))
            if role in _CALL_ROLES:  # ShareGPT gives a call a role of its own
                if "tool_calls" not in given:
                    given["tool_calls"] = given.pop("content", None)
                _add_call_turn(messages, self._message("assistant", given, what))
            elif role in ROLES:
                messages.append(self._message(ROLES[role], given, what))
            else:
                raise BadRowError(f"{what} has the unknown role {role!r}; use system, user, assistant or tool")
        return messages

    def _message(self, role: str, given: dict[str, Any], what: str) -> Message:
        if given.get("tool_responses"):
            raise BadRowError(f"{what} has tool_responses; give each result as a message with the role tool")
        message, unknown = self._said(role, given, what)
        for key in ("name", "tool_call_id"):
            value = given.pop(key, None)
            if value:
                message[key] = as_text(value, f"{key} of {what}")
        for key in ("tools", "functions"):
            self.tools += read_tools(given.pop(key, None))
        media = {}
        for key in MEDIA_KEYS:
            value = given.pop(key, None)
            if value:
                media[key] = value
        if media:
            if not self._takes_media:
                raise BadRowError(f"{what} has {min(media)!r}, and this recipe trains on text alone")
            message[LISTED_MEDIA] = media

        is_trained = _take_flags(given, what)
        if role == "assistant" and is_trained is False:
            message["weight"] = 0
        if role != "assistant" and is_trained:
            self.notes.append(f"some {role} messages ask to be trained, which needs data.loss_on=all")
        if role == "user" and message["content"] == "" and not self._takes_media:
            self.notes.append("some user messages are empty")
        self._set_aside([*unknown, *given.items()], message, what)
        return message

    def _said(self, role: str, given: dict[str, Any], what: str) -> tuple[Message, list[tuple[str, Any]]]:
        """Takes the words, the reasoning and the calls out of `given`. Also gives the unknown keys inside them."""
        body = _Body()
        calls = given.pop("tool_calls", None)
        legacy_call = given.pop("function_call", None)
        if calls or legacy_call:
            body.add_calls(calls or legacy_call)
        if calls and legacy_call:
            repeated = [read_call(call)[0]["function"] for call in list_of_objects(legacy_call, "function_call")]
            made = [call["function"] for call in body.calls]
            if any(function not in made for function in repeated):
                raise BadRowError(f"{what} has a function_call that is not among its tool_calls. Move it there")
        if "content" not in given and not body.calls:
            raise BadRowError(f"{what} has no content, only {', '.join(['role', *given])}")
        reasoning = given.pop("reasoning_content", None)
        if reasoning:
            body.reasoning.append(as_text(reasoning, f"reasoning_content of {what}"))

        content = given.pop("content", "")
        if role == "tool" and isinstance(content, list) and not any(map(_is_part, content)):
            content = json.dumps(plain_values(content), ensure_ascii=False)  # templates take any list for parts
        elif isinstance(content, list):
            for part in content:
                body.add_part(part, what, self._takes_media)
            content = body.pieces if self._takes_media else "".join(body.pieces)
        elif role == "tool" and isinstance(content, dict):
            content = plain_values(content)
        else:
            content = as_text(content, what)

        message = {"role": role, "content": content}
        if body.calls:
            message["tool_calls"] = body.calls
        if any(body.reasoning):
            message["reasoning_content"] = "".join(body.reasoning)
        return message, body.unknown

    def _set_aside(self, unknown: list[tuple[str, Any]], message: Message, what: str) -> None:
        """Notes a message's unknown keys. Refuses one without which a trained reply could be taught wrongly."""
        is_taught = message["role"] == "assistant" and "weight" not in message
        for key, value in unknown:
            if isinstance(value, str | list | dict) and not value:
                continue
            reason = _why_it_matters(key, value, message) if is_taught else None
            if reason:
                raise BadRowError(f"{what} has the key {key!r}, which Bridge does not understand there. {reason}")
            self.unused_keys.append(key)


def _add_call_turn(messages: list[Message], turn: Message) -> None:
    """Adds a message of calls. Calls that follow a reply or a call, with no result between, join that turn."""
    previous = messages[-1] if messages else {}
    is_same_turn = previous.get("role") == "assistant" and previous.get("weight") == turn.get("weight")
    if is_same_turn and "reasoning_content" not in turn:
        previous["tool_calls"] = [*previous.get("tool_calls", []), *turn["tool_calls"]]
    else:
        messages.append(turn)
