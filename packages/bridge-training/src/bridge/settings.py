"""What every config section shares, and where Bridge keeps its cache."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints


class Section(BaseModel):
    """A group of settings that refuses unknown keys and checks assignments."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, allow_inf_nan=False)


def refuse_changes(section: Section, parent: type[Section], name: str, why: str, honoured: Iterable[str] = ()) -> None:
    """For a validator: the keys that `section` has from `parent` must keep their defaults, unless `honoured`."""
    defaults = parent()
    for key in sorted(parent.model_fields.keys() - set(honoured)):
        if getattr(section, key) != getattr(defaults, key):
            raise ValueError(f"{name}.{key} {why}; leave it unset")


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Location = Annotated[str, StringConstraints(min_length=1), BeforeValidator(_path_as_text)]
"""A path, pattern or Hub name. Also accepts a `Path`."""


def cache_folder() -> Path:
    """Holds data indexes and the tiny recipes' files. Safe to delete between runs."""
    if chosen := os.environ.get("BRIDGE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bridge"
