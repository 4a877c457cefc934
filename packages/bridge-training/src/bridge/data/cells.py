"""Reads the values in a row: names in any case, numbers as text, and nested values that were saved as JSON text."""

import datetime
import decimal
import math
from typing import Any

from bridge.data.json_values import Number, unpack_json
from bridge.data.rows import BadRowError, plain_name

_FLAG_WORDS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def is_missing(value: Any) -> bool:
    """Columnar formats give every row every other row's keys, as nulls. pandas writes NaN for them."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def with_plain_names(members: dict[str, Any], aliases: dict[str, str] | None = None) -> dict[str, Any]:
    """Drops missing values too. Two names may give the same value, as vLLM's two names for reasoning do."""
    renamed: dict[str, Any] = {}
    for key, value in members.items():
        if is_missing(value):
            continue
        name = plain_name(key)
        name = aliases.get(name, name) if aliases else name
        if name in renamed and renamed[name] != value:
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


def as_flag(value: Any) -> bool | None:
    """None for anything but true, false, 1 and 0, which a spreadsheet may have turned into text."""
    if isinstance(value, str):
        return _FLAG_WORDS.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def plain_values(value: Any) -> Any:
    """A copy that holds only JSON's own types."""
    if isinstance(value, dict):
        return {key: plain_values(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain_values(item) for item in value]
    if isinstance(value, float):
        return float(value)
    return value if value is None or isinstance(value, int) else as_text(value, "a tool's value")


def list_of_objects(value: Any, what: str) -> list[dict[str, Any]]:
    items = unpack_json(value)
    items = [unpack_json(item) for item in (items if isinstance(items, list) else [items])]
    if not all(isinstance(item, dict) for item in items):
        raise BadRowError(f"{what} should be a list of objects")
    return items
