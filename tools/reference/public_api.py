"""Records what users' programs may rely on, one fact a line. Running this only ever adds lines.

A fact stays true when something is added, such as an argument with a default, and turns false when
something is removed, renamed, moved, given another default or made required.
"""

import ast
import importlib
import inspect
import re
from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel

from bridge.training.cli import app
from bridge.training.config import ConfigContainer
from reference.configuration import keys
from reference.modules import MODULES

RECORD = Path(__file__).parents[2] / "tests-integration/public-api.txt"
GROUPS = ("bridge.recipes", "bridge.tasks", "bridge.families")


def signature_facts(name: str, function: Any) -> Iterator[str]:
    parameters = list(inspect.signature(function).parameters.values())
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name} requires ({', '.join(required)})"
    for place, parameter in enumerate(parameters):
        where = f" at {place}" if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else ""
        default = "" if parameter.default is parameter.empty else re.sub(r" at 0x\w+", "", f" = {parameter.default!r}")
        if not parameter.name.startswith("_") and parameter.name != "self":
            yield f"{name} takes {parameter.name}{where}{default}"


def _class_facts(name: str, kind: type) -> Iterator[str]:
    yield from (f"{name} is a {base.__name__}" for base in kind.__bases__)
    if issubclass(kind, BaseModel):
        yield from (f"{name} has {field}" for field in kind.model_fields)
        return
    if inspect.isabstract(kind):
        yield f"{name} leaves to subclasses ({', '.join(sorted(kind.__abstractmethods__))})"  # type: ignore[attr-defined]
    for member, value in inspect.getmembers_static(kind):
        is_ours = any(member in vars(base) for base in kind.__mro__ if base.__module__.startswith("bridge"))
        if not is_ours or (member.startswith("_") and member not in ("__init__", "__call__")):
            continue
        if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
            yield from signature_facts(f"{name}.{member}", getattr(kind, member))
        else:
            yield f"{name} has {member}"


def _defined_names(module: Any) -> Iterator[str]:
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (target.id for target in targets if isinstance(target, ast.Name))
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names if alias.asname == alias.name)  # re-exported


def _module_facts(entry: str) -> Iterator[str]:
    """`module:name` makes only that name public."""
    path, _, only = entry.partition(":")
    module = importlib.import_module(path)
    defined = [name for name in _defined_names(module) if not name.startswith("_")]
    for name in [only] if only else getattr(module, "__all__", defined):
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from _class_facts(f"{path}.{name}", value)
        elif inspect.isfunction(value):
            yield from signature_facts(f"{path}.{name}", value)
        else:
            yield f"{path} has {name}"


def _command_facts() -> Iterator[str]:
    for name, command in typer.main.get_command(app).commands.items():  # type: ignore[attr-defined]
        yield f"bridge {name} requires ({', '.join(p.name for p in command.params if p.required)})"
        for place, argument in enumerate(p for p in command.params if p.param_type_name == "argument"):
            yield f"bridge {name} takes {argument.name} at {place}"
        for option in (p for p in command.params if p.param_type_name == "option"):
            yield from (
                f"bridge {name} takes {flag} = {option.default}" for flag in option.opts + option.secondary_opts
            )


def _key_facts(label: str, section: type[BaseModel]) -> Iterator[str]:
    for key in keys(section):
        yield f"{label} {key.name} = {key.default.strip('`') or 'unset'}"
        kinds = set(re.findall(r"`[^`]+`|[\w.]+", key.kind)) - {"of", "or"}
        yield from (f"{label} {key.name} takes {kind}" for kind in kinds)


def facts() -> set[str]:
    found = {*_command_facts(), *(fact for path in MODULES for fact in _module_facts(path))}
    found |= {f"{group} has {name}" for group in GROUPS for name in entry_points(group=group).names}
    common = set(_key_facts("config:", ConfigContainer))
    found |= common
    for point in entry_points(group="bridge.configs"):
        found |= {f"{point.name} {fact}" for fact in set(_key_facts("config:", point.load())) - common}
    for point in entry_points(group="bridge.tasks"):
        found.update(_key_facts(f"{point.name} generate:", point.load().sampling_options))
    return found


def broken(earlier: set[str], current: set[str]) -> list[str]:
    """The earlier facts that no longer hold. To require fewer arguments breaks nothing."""

    def required(fact: str) -> tuple[str, set[str]]:
        name, _, listed = fact.partition(" requires (")
        return name, set(re.findall(r"\w+", listed))

    now_required = dict(required(fact) for fact in current if " requires (" in fact)

    def is_loosened(fact: str) -> bool:
        name, arguments = required(fact)
        return name in now_required and now_required[name] <= arguments

    return sorted(fact for fact in earlier - current if not (" requires (" in fact and is_loosened(fact)))


def recorded() -> set[str]:
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(recorded() | facts())))
