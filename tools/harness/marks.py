"""Marks for single cases of a parametrised test."""

from typing import Any

import pytest


def slow(*values: Any) -> Any:
    """A case that is left to `nox -s slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)
