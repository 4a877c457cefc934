"""Spares the tests a search of every installed package each time a config looks up its plugins."""

import functools
import sys
from importlib import metadata


def remember_entry_points() -> None:
    """Call it before Bridge is imported. A change to `sys.path` starts a new search."""
    search = metadata.entry_points

    @functools.cache
    def found_on(path: tuple[str, ...]) -> metadata.EntryPoints:
        return search()

    def entry_points(**selection: str) -> metadata.EntryPoints:
        return found_on(tuple(sys.path)).select(**selection)

    metadata.entry_points = entry_points
