"""Whether a reply makes the expected calls, however its chat template spells them."""

import json
import re
from collections.abc import Iterator
from typing import Any

_OPENS_JSON = re.compile(r"""\{\s*["}]|\[\s*\{""")
_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_OPENS_A_CALL = re.compile(
    r"<[^<>\s]*(?:tool.?call|function|python_tag|START_ACTION|DSML|invoke)|\[TOOL_CALLS\]|to=functions\."
)


def _canonical(value: Any) -> str:
    """JSON text that is the same for equal values: the order of keys does not count, and 2.0 is 2."""

    def whole_if_possible(text: str) -> float | int:
        number = float(text)
        return int(number) if number.is_integer() else number

    return json.dumps(json.loads(json.dumps(value), parse_float=whole_if_possible), sort_keys=True)


def _pieces(text: str) -> Iterator[Any]:
    """The JSON objects and lists in a text, and the runs of text between them."""
    decoder = json.JSONDecoder()
    end = 0
    for opening in _OPENS_JSON.finditer(text):
        if opening.start() < end:
            continue
        try:
            value, stop = decoder.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            continue
        yield text[end : opening.start()]
        yield value
        end = stop
    yield text[end:]


def _as_call(value: Any) -> str | None:
    """The canonical text of a JSON value's name and arguments, if it is a tool call."""
    if not isinstance(value, dict):
        return None
    call = value["function"] if isinstance(value.get("function"), dict) else value
    name = next((call[key] for key in _NAME_KEYS if key in call), None)
    arguments = next((call[key] for key in _ARGUMENT_KEYS if key in call), None)
    if name is None or arguments is None:
        return None
    if isinstance(arguments, str):  # OpenAI's spelling: JSON inside a string
        arguments = next((piece for piece in _pieces(arguments) if not isinstance(piece, str)), arguments)
    return _canonical([name, arguments])


def _calls_among(values: list[Any]) -> list[str]:
    members = []
    for value in values:
        members += value if isinstance(value, list) else [value]
    return sorted(filter(None, map(_as_call, members)))


def _spelling(text: str) -> list[str]:
    """A text's pieces from its first call on, in a form that ignores the spacing around words."""
    opening = _OPENS_A_CALL.search(text)
    pieces = _pieces(text[opening.start() :] if opening else text)
    return [" ".join(piece.split()) if isinstance(piece, str) else _canonical(piece) for piece in pieces]


def makes_the_calls(text: str, expected_text: str, expected_calls: list[dict[str, Any]]) -> bool:
    """Whether `text` makes the expected calls, or none if none is expected.

    `expected_text` is the right reply as the template writes it.
    """
    made = _calls_among(list(_pieces(text)))
    spelt = _calls_among(list(_pieces(expected_text)))
    wanted = _calls_among(expected_calls) or spelt  # a row may hold its call as the text of its reply
    if not wanted and not _OPENS_A_CALL.search(expected_text):
        return not made and not _OPENS_A_CALL.search(text)
    if wanted and wanted == spelt:
        # Without the template's own mark, no server would take the reply for a call.
        return made == wanted and _OPENS_A_CALL.findall(text) == _OPENS_A_CALL.findall(expected_text)
    return _spelling(text) == _spelling(expected_text)  # the template writes a call's name, or all of it, outside JSON
