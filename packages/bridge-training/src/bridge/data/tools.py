"""Tool schemas and tool calls, brought to the form in which an OpenAI-style server gives them to a template."""

from typing import Any

from bridge.data.cells import as_text, list_of_objects, plain_values, with_plain_names
from bridge.data.json_values import unpack_json
from bridge.data.rows import BadRowError

_CALL_KEYS = {"parameters": "arguments", "args": "arguments", "input": "arguments", "tool_call_id": "call_id"}
_BOOKKEEPING = ("type", "index")


def _wrapped(schema: dict[str, Any]) -> dict[str, Any]:
    """A bare schema inside OpenAI's `{"type": "function", "function": ...}`."""
    is_bare = "name" in schema and "function" not in schema and schema.get("type", "function") == "function"
    if not is_bare:
        return schema
    function = {key: value for key, value in schema.items() if key != "type"}
    if "input_schema" in function:  # Anthropic's name
        function.setdefault("parameters", function.pop("input_schema"))
    return {"type": "function", "function": function}


def read_tools(value: Any) -> list[dict[str, Any]]:
    """The tool schemas in a cell, in OpenAI's form."""
    if not value:
        return []
    return [_wrapped(schema) for schema in plain_values(list_of_objects(value, "tools"))]


def read_call(call: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A tool call in OpenAI's form, and those of its keys that were not understood."""
    given = with_plain_names(call, _CALL_KEYS)
    function = unpack_json(given.pop("function", {}))
    if isinstance(function, dict):
        given |= with_plain_names(function, _CALL_KEYS)
    name = given.pop("name", None)
    if not isinstance(name, str) or not name.strip():
        raise BadRowError("a tool call has no function name")
    # OpenAI's format holds arguments as JSON text, which templates would quote a second time.
    arguments = plain_values(unpack_json(given.pop("arguments", None) or {}))
    identifier = given.pop("call_id", given.pop("id", None))

    unknown = {key: value for key, value in given.items() if key not in _BOOKKEEPING}
    holders = [key for key, value in unknown.items() if value]
    if holders and not arguments:
        raise BadRowError(f"the call of {name} has no arguments, but has the key {holders[0]!r}. Name it arguments")
    read = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if identifier is not None:
        read = {"id": as_text(identifier, "a call's id"), **read}
    return read, unknown
