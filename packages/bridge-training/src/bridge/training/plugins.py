"""Finds what installed packages offer through entry points. Each loads only when it is asked for.

| Group | An entry is |
|---|---|
| `bridge.recipes` | a function that returns a config |
| `bridge.tasks`, `bridge.configs` | a `Task`, and the `ConfigContainer` subclass that it takes |
| `bridge.config_readers` | a function that reads another program's config files; see `recipes.py` |
| `bridge.addons` | a function that gives every run further callbacks; see `addons.py` |
| `bridge.commands` | a Typer function, which becomes a subcommand of `bridge` |
"""

import functools
import sys
import tomllib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from bridge.errors import ConfigError

_SUGGESTIONS = Path(__file__).with_name("suggestions.toml")


@functools.cache
def _entry_points(search_path: tuple[str, ...]) -> metadata.EntryPoints:
    """A search opens a file of every installed package, so it is repeated only when `sys.path` changes."""
    return metadata.entry_points()


def installed(group: str) -> metadata.EntryPoints:
    """The entries of a group, not yet loaded."""
    return _entry_points(tuple(sys.path)).select(group=group)


def offered(group: str) -> Iterator[Any]:
    """Loads everything in a group, in the order of the names."""
    points = sorted(installed(group), key=lambda point: point.name)
    return (point.load() for point in points)


def not_installed(group: str) -> dict[str, str]:
    """The entries that a known package would add to a group, each with that package's name. For messages only."""
    suggestions: dict[str, str] = tomllib.loads(_SUGGESTIONS.read_text()).get(group, {})
    present = installed(group).names
    return {name: package for name, package in suggestions.items() if name not in present}


def how_to_install(package: str) -> str:
    return f"needs the package {package}. In a clone of Bridge: pip install packages/{package}"


def refuse_if_not_installed(group: str, name: str, subject: str) -> None:
    """Tells the user which package to install, if a known one has this entry. `subject` starts the message."""
    package = not_installed(group).get(name)
    if package is not None:
        raise ConfigError(f"{subject} {how_to_install(package)}")
