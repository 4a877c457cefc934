"""Gives the words of a YAML file the meaning that they have on the command line, where each key's type reads them."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeGuard, get_args, get_origin

from pydantic import BaseModel

from bridge.errors import ConfigError
from bridge.settings import accepted_fields
from bridge.yaml_values import NULL_WORDS, Word, without_words

_EXPONENT = re.compile(r"\d+(\.\d*)?[eE]\+?\d{1,2}")


def kinds_in(annotation: Any) -> Iterator[Any]:
    """The classes that a type is made of, and the values of its `Literal`s."""
    annotation = getattr(annotation, "__value__", annotation)
    members = get_args(annotation)
    if get_origin(annotation) is Literal:
        yield from members
    elif not members:
        yield annotation
    elif get_origin(annotation) is Annotated:
        yield from kinds_in(members[0])
    else:
        for member in members:
            yield from kinds_in(member)


def is_section(annotation: Any) -> TypeGuard[type[BaseModel]]:
    """Whether a type is a group of settings, and not a single value."""
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _section_values(section: type[BaseModel], values: dict[Any, Any]) -> dict[str, Any]:
    fields = accepted_fields(section)
    read = {}
    for name, value in values.items():
        annotation = fields[name].annotation if name in fields else str
        member = read_as(annotation, value)
        is_empty_section = member is None and is_section(annotation)
        if not is_empty_section:
            read[str(name)] = member
    return read


def _scalar(kinds: list[Any], text: str) -> Any:
    if isinstance(text, Word) and text in NULL_WORDS:
        return None
    if text.lower() in kinds:  # a choice, in any case
        return text.lower()
    if int in kinds and str not in kinds:
        if _EXPONENT.fullmatch(text):
            return float(text)
        if isinstance(text, Word) and type(text.value) is int:
            return text.value
    return str(text)


def read_as(annotation: Any, value: Any) -> Any:
    """`value`, ready for pydantic to check. So `007` is 7 for a count, and stays `007` for a folder."""
    kinds = list(kinds_in(annotation))
    if isinstance(value, dict):
        section = next(filter(is_section, kinds), None)
        return without_words(value) if section is None else _section_values(section, value)
    if isinstance(value, list):
        return [read_as(annotation, item) for item in value]
    return _scalar(kinds, value) if isinstance(value, str) else value


def _merge(values: dict[Any, Any], name: Any, value: Any, prefix: str) -> None:
    held = values.get(name)
    if isinstance(held, dict) and isinstance(value, dict | None):
        values[name] = dict(held)  # an anchor may share it with another place
        for inner_name, member in (value or {}).items():
            _merge(values[name], inner_name, member, f"{prefix}{name}.")
    elif name not in values or (held is None and isinstance(value, dict)):
        values[name] = value
    else:
        raise ConfigError(f"the key {prefix}{name} appears twice.")


def nested(section: type[BaseModel], values: dict[Any, Any], prefix: str = "") -> dict[Any, Any]:
    """Turns dotted keys, such as `train.steps`, into sections."""
    fields = accepted_fields(section)
    merged: dict[Any, Any] = {}
    for key, value in values.items():
        name, dot, rest = str(key).partition(".")
        if name not in fields:
            merged[key] = value
            continue
        annotation: Any = fields[name].annotation
        member = {rest: value} if dot else value
        if is_section(annotation) and isinstance(member, dict):
            member = nested(annotation, member, f"{prefix}{name}.")
        _merge(merged, name, member, prefix)
    return merged
