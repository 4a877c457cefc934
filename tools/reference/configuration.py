"""Writes the tables of docs/configuration.md from the config types. A field's docstring is its meaning."""

import ast
import datetime
import inspect
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import is_dataclass
from enum import EnumType
from importlib.metadata import entry_points
from itertools import groupby, pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel

from bridge.training.config import ConfigContainer
from bridge.training.overrides import config_keys

PAGE = Path(__file__).parents[2] / "docs/configuration.md"
MARKER = "<!-- From here on, `nox -s reference` writes this page from the config types. -->\n"
_PLAIN = {
    datetime.date: "date",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "text",
    dict: "mapping",
    Any: "anything",
}


class Key(NamedTuple):
    name: str
    kind: str
    default: str
    meaning: str


def _docstrings(section: type) -> dict[str, str]:
    found = {}
    for base in reversed(section.__mro__):
        if base.__module__.startswith("bridge"):
            (definition,) = ast.parse(inspect.getsource(base)).body
            for field, after in pairwise(definition.body):  # type: ignore[attr-defined]
                if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                    found[ast.unparse(field.target)] = " ".join(ast.literal_eval(after.value).split())
    return found


def _kinds(annotation: Any) -> Iterator[str]:
    annotation = getattr(annotation, "__value__", annotation)
    origin = get_origin(annotation)
    members = get_args(annotation)
    if origin is Annotated:
        yield from _kinds(members[0])
    elif origin in (Union, UnionType):
        yield from (kind for member in members if member is not NoneType for kind in _kinds(member))
    elif origin is Literal:
        yield from (f"`{value}`" for value in members)
    elif isinstance(annotation, EnumType):
        yield from (f"`{name}`" for name in annotation.__members__)
    elif origin in (list, tuple):
        yield f"list of {' or '.join(dict.fromkeys(kind for m in members if m is not ... for kind in _kinds(m)))}"
    elif getattr(annotation, "model_fields", None):
        yield f"{{{', '.join(annotation.model_fields)}}}"
    else:
        yield "mapping" if is_dataclass(annotation) else _PLAIN[origin or annotation]


def keys(section: type[BaseModel], values: dict[str, Any] | None = None, prefix: str = "") -> Iterator[Key]:
    if values is None:
        values = section().model_dump(mode="json")
    meanings = _docstrings(section)
    for name, field in section.model_fields.items():
        value = values[name]
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from keys(field.annotation, value, f"{prefix}{name}.")
            continue
        default = "" if value in (None, [], {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"
        yield Key(prefix + name, ", ".join(dict.fromkeys(_kinds(field.annotation))), default, meanings.get(name, ""))


def _table(rows: list[Key]) -> str:
    lines = (f"| `{key.name}` | {key.kind} | {key.default} | {key.meaning} |\n" for key in rows)
    return "| Key | Takes | Default | Meaning |\n|---|---|---|---|\n" + "".join(lines)


def _by_tasks(rows_of: dict[str, list[Key]]) -> Iterator[tuple[str, list[Key]]]:
    """Tasks with the same rows share a table."""
    shared = defaultdict(list)
    for task, rows in sorted(rows_of.items()):
        shared[tuple(rows)].append(f"`{task}`")
    return ((", ".join(tasks), list(rows)) for rows, tasks in shared.items() if rows)


def _section(key: Key) -> str:
    return key.name.partition(".")[0] if "." in key.name else ""


def tables() -> Iterator[tuple[str, list[Key]]]:
    common = list(keys(ConfigContainer))
    for section, rows in groupby(common, _section):
        yield f"`{section}`" if section else "The run", list(rows)
    own = {
        point.name: [key for key in keys(point.load()) if key not in common and key.name != "task"]
        for point in entry_points(group="bridge.configs")
    }
    shared = set(map(_section, common))
    further = {task: [key for key in rows if _section(key) in shared] for task, rows in own.items()}
    yield from ((f"Further keys and other defaults of {tasks}", rows) for tasks, rows in _by_tasks(further))
    for section in sorted({_section(key) for rows in own.values() for key in rows} - shared):
        inside = {task: [key for key in rows if _section(key) == section] for task, rows in own.items()}
        yield from ((f"`{section}`, for {tasks}", rows) for tasks, rows in _by_tasks(inside))
    options = {point.name: list(keys(point.load().sampling_options)) for point in entry_points(group="bridge.tasks")}
    yield from ((f"Options of `bridge generate` for {tasks}", rows) for tasks, rows in _by_tasks(options))


def _lacking(kind: type[ConfigContainer]) -> str:
    """The common keys that a task does not have. A section that it lacks is named once."""
    own = set(config_keys(kind))
    lacking = [key for key in config_keys(ConfigContainer) if key not in own]
    outermost = [key for key in lacking if key.rpartition(".")[0] not in lacking]
    return ", ".join(f"`{key}`" for key in outermost)


def _lacking_table() -> str:
    tasks_of = defaultdict(list)
    for point in sorted(entry_points(group="bridge.configs"), key=lambda point: point.name):
        tasks_of[_lacking(point.load())].append(f"`{point.name}`")
    lines = [f"| {', '.join(tasks)} | {lacking} |\n" for lacking, tasks in tasks_of.items() if lacking]
    return "\n## Keys that a task does not have\n\n| Task | Has none of |\n|---|---|\n" + "".join(lines)


def page() -> str:
    introduction = PAGE.read_text().partition(MARKER)[0]
    sections = [f"\n## {title}\n\n{_table(rows)}" for title, rows in tables()]
    return introduction + MARKER + "".join(sections) + _lacking_table()


if __name__ == "__main__":
    PAGE.write_text(page())
