"""Chat messages in the many spellings people use, brought to the one that chat templates expect."""

import datetime
import decimal
import math
from typing import Any

from bridge.data.json_values import Number, unpack_json
from bridge.data.rows import BadRowError, plain_name

type Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
}
_KEYS = {
    "from": "role",
    "value": "content",
    "reasoning": "reasoning_content",
    "thinking": "reasoning_content",
    "train": "weight",
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def with_plain_names(members: dict[str, Any], aliases: dict[str, str] | None = None) -> dict[str, Any]:
    """Drops nulls too, since columnar formats give every row every other row's keys."""
    renamed: dict[str, Any] = {}
    for key, value in members.items():
        if value is not None:
            name = plain_name(key)
            name = aliases.get(name, name) if aliases else name
            if name in renamed:
                raise BadRowError(f"has two keys that both mean {name!r}")
            renamed[name] = value
    return renamed


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, Number):
        return value.spelling
    if isinstance(value, float) and not math.isfinite(value):
        raise BadRowError(f"{what} is {value}, which usually marks a missing value")
    if isinstance(value, int | float | decimal.Decimal | datetime.date):
        return str(value)
    kind = {"dict": "an object", "list": "a list"}.get(type(value).__name__, type(value).__name__)
    raise BadRowError(f"{what} should be text but is {kind}")


def _plain_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain_values(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_values(item) for item in value]
    if isinstance(value, float):
        return float(value)
    return value if value is None or isinstance(value, int) else as_text(value, "a tool's value")


def list_of_objects(value: Any, what: str) -> list[dict[str, Any]]:
    items = unpack_json(value)
    items = [unpack_json(item) for item in (items if isinstance(items, list) else [items])]
    if not all(isinstance(item, dict) for item in items):
        raise BadRowError(f"{what} should be a list of objects")
    return items


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    return _plain_values(list_of_objects(value, "tools")) if value else None


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError("a tool call has no function name")
    # OpenAI's format holds arguments as JSON text, which templates would quote a second time.
    arguments = _plain_values(unpack_json(function.get("arguments") or {}))
    identifier = {"id": as_text(call["id"], "a call's id")} if call.get("id") is not None else {}
    return {**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _content(value: Any, what: str, media: bool) -> str | list[Any]:
    """With `media`, a list stays one, of words and of the parts that `Attachments` reads."""
    if not isinstance(value, list):
        return as_text(value, what)
    texts: list[Any] = []
    for item in value:
        part = with_plain_names(item) if isinstance(item, dict) else {"text": item}
        if (kind := part.get("type", "text")) not in _TEXT_PARTS:
            if not media:
                raise BadRowError(f"{what} has a part of type {kind!r}, and this recipe trains on text alone")
            texts.append(part)
            continue
        if (text := part.get("text", part.get("content"))) is None:
            raise BadRowError(f"{what} has a part without text")
        texts.append(as_text(text, what))
    return texts if media else "".join(texts)


def _message(item: dict[str, Any], what: str, media: bool) -> Message:
    given = with_plain_names(item, _KEYS)
    if "role" not in given:
        raise BadRowError(f"{what} has no role, only {', '.join(given) or 'nulls'}")
    role = plain_name(as_text(given["role"], f"the role of {what}"))
    if role == "function_call":  # ShareGPT gives a call a role of its own
        role, given = "assistant", {"tool_calls": given.get("content")}
    if role not in ROLES:
        raise BadRowError(f"{what} has the unknown role {role!r}; use system, user, assistant or tool")
    calls = given.get("tool_calls") or given.get("function_call")
    if "content" not in given and not calls:
        raise BadRowError(f"{what} has no content, only {', '.join(given)}")

    content = given.get("content", "")
    is_structured_result = ROLES[role] == "tool" and isinstance(content, dict)
    message = {
        "role": ROLES[role],
        "content": _plain_values(content) if is_structured_result else _content(content, what, media),
    }
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in list_of_objects(calls, "tool_calls")]
    for key in ("reasoning_content", "name", "tool_call_id"):
        if given.get(key):
            message[key] = as_text(given[key], f"{key} of {what}")
    if (weight := given.get("weight", 1)) not in (0, 1):
        raise BadRowError(f"{what} has the weight {weight!r}; only 0 (not trained) and 1 are supported")
    if weight == 0:
        message["weight"] = 0
    if given.get("tool_responses"):
        raise BadRowError(f"{what} has tool_responses; give each result as a message with the role tool")
    return message


def read_messages(value: Any, column: str, media: bool = False) -> list[Message]:
    items = list_of_objects(value, f"the column {column!r}")
    return [_message(item, f"message {number}", media) for number, item in enumerate(items, 1)]
