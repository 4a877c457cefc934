"""Measurements behind `docs/performance.md`. Run them with `nox -s bench`."""
