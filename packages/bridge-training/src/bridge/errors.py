"""Mistakes a user can fix. The command line prints these as one message and exits with status 2."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Names the cause, the place and the remedy."""


class ConfigError(UserError, ValueError):
    """A setting is unknown, out of range or at odds with another."""


class DataError(UserError):
    """A data source cannot be used."""


class ModelError(UserError):
    """A model cannot be found, or is not what its config describes."""


class CheckpointError(UserError):
    """A run folder cannot be written, read or continued."""


class NonFiniteError(UserError, RuntimeError):
    """The loss or the gradient is NaN or infinite. The update was not applied."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest of `known`, or all of them when none is near."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}."


def some_of(names: Iterable[object], shown: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - shown:,} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + rest
