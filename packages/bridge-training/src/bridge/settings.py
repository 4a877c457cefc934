"""What every config section shares, and where Bridge keeps its cache."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints

from bridge.errors import ConfigError

_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 4095


class Section(BaseModel):
    """A group of settings that refuses unknown keys and checks assignments."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, allow_inf_nan=False)


def refuse_changes(section: Section, parent: type[Section], name: str, why: str, honoured: Iterable[str] = ()) -> None:
    """For a validator: the keys that `section` has from `parent` must keep their defaults, unless `honoured`."""
    defaults = parent()
    for key in sorted(parent.model_fields.keys() - set(honoured)):
        if getattr(section, key) != getattr(defaults, key):
            raise ValueError(f"{name}.{key} {why}; leave it unset")


def _path_problem(text: str) -> str | None:
    if "\0" in text:
        return "cannot hold a NUL character"
    encoded = text.encode(errors="replace")
    if len(encoded) > _MAX_PATH_BYTES:
        return f"is longer than the {_MAX_PATH_BYTES:,} bytes that a path can have"
    if max(map(len, encoded.split(b"/"))) > _MAX_NAME_BYTES:
        return f"has a name longer than the {_MAX_NAME_BYTES} bytes that a file's can have"
    return None


def user_path(path: str | os.PathLike[str]) -> Path:
    """A path that a user gave. As in a shell, `~` is the home folder, and `~x` stays as it is unless x is a user."""
    text = os.path.expanduser(path)  # noqa: PTH111  (Path.expanduser raises for `~x`)
    if problem := _path_problem(text):
        raise ConfigError(f"The path {text[:80]!r} {problem}.")
    return Path(text)


def _path_as_text(value: Any) -> Any:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(text, str) and (problem := _path_problem(text)):
        raise ValueError(problem)
    return text


Location = Annotated[str, StringConstraints(min_length=1), BeforeValidator(_path_as_text)]
"""A path, pattern or Hub name. Also accepts a `Path`."""


def cache_folder() -> Path:
    """Holds data indexes and the tiny recipes' files. Safe to delete between runs."""
    if chosen := os.environ.get("BRIDGE_CACHE"):
        return user_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bridge"
