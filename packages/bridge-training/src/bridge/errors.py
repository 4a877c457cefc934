"""Mistakes a user can fix. The command line prints these as one message and exits with status 2."""

from collections.abc import Iterable
from difflib import SequenceMatcher

_CLOSE = 0.75  # two swapped letters in a word of four
_LONGEST_NAME = 200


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


def _likeness(name: str, other: str) -> float:
    """How alike two names are, from 0 to 1. For dotted keys the least alike part counts, not the shared section."""
    parts = name.lower().split(".")
    other_parts = other.lower().split(".")
    pairs = zip(parts, other_parts, strict=True) if len(parts) == len(other_parts) else [(name, other)]
    return min(SequenceMatcher(None, *pair).ratio() for pair in pairs)


def _nearest(name: str, known: Iterable[str]) -> str | None:
    """The one of `known` that `name` may be a misspelling of."""
    likeness = {other: _likeness(name[:_LONGEST_NAME], other) for other in sorted(known) if other != name}
    best = max(likeness, key=likeness.__getitem__, default=None)
    return best if best is not None and likeness[best] >= _CLOSE else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest of `known`, or all of them when none is near."""
    choices = sorted(known)
    meant = _nearest(name, choices)
    if meant:
        return f"Did you mean {meant}?"
    return f"Choose from: {', '.join(choices)}."


def some_of(names: Iterable[object], shown: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - shown:,} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + rest
