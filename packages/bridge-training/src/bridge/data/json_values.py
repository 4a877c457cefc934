"""Parses JSON without losing anything: a repeated key is refused, and numbers keep their spelling."""

import json
from itertools import chain
from typing import Any, Self

from bridge.data.rows import BadRowError

MAX_DEPTH = 64
TOO_DEEP = f"JSON nested deeper than the limit of {MAX_DEPTH} levels"


class Number(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 is not taught as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        keys = [key for key, _ in pairs]
        repeated = next(key for key, first in zip(keys, [*members, None], strict=False) if key != first)
        raise BadRowError(f"the key {repeated!r} appears twice in one object")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=Number)


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            return
        level = list(chain.from_iterable(containers))
    raise BadRowError(TOO_DEEP)


def parse_json(text: str) -> Any:
    """Parses one value, or raises `BadRowError`."""
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRowError(f"not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})") from None
    except ValueError:
        raise BadRowError("holds an integer with too many digits") from None
    except RecursionError:
        raise BadRowError(TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        _check_depth(value)
    return value


def unpack_json(value: Any) -> Any:
    """Parses a cell that holds a list or an object as JSON text, as flat formats do. Any other stays as it is."""
    if isinstance(value, str) and value.startswith(("[{'", "{'")):
        raise BadRowError("holds Python's spelling of a list or dict. Write that column with json.dumps")
    is_json = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return parse_json(value) if is_json else value
