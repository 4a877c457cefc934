"""What every config section shares, and where Bridge keeps its cache."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo

from bridge.errors import ConfigError

_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 4095


@dataclass(frozen=True)
class LeftOutKey:
    """Stands in for a key that a section does not take from its parent class. Reading it gives the default."""

    field: FieldInfo
    reason: str
    """Follows the key's name in a message, as in "has no effect on a diffusion model"."""

    def __get__(self, section: object, kind: type) -> Any:
        return self.default

    @property
    def default(self) -> Any:
        return self.field.get_default(call_default_factory=True)

    def is_default(self, value: Any) -> bool:
        annotation: Any = self.field.rebuild_annotation()
        try:
            return bool(TypeAdapter(annotation).validate_python(value) == self.default)
        except ValidationError:
            return False


class Section(BaseModel):
    """A group of settings that refuses unknown keys and checks assignments.

    A subclass can take fewer keys than its parent has. It names those to keep with `only`, or those to drop with
    `without`, and gives the `reason` that a user is told who sets one:

        class PictureTrainConfig(TrainConfig, without=["loss"], reason="is for models that write text"): ...

    Such a key is no field, so it is not printed, stored or documented. Code that serves every task can still read it,
    and gets the default. A file may hold it at that default, as the files of earlier releases do.
    """

    model_config = ConfigDict(extra="forbid", validate_assignment=True, allow_inf_nan=False)

    left_out: ClassVar[dict[str, LeftOutKey]] = {}

    def __init_subclass__(
        cls,
        only: Collection[str] | None = None,
        without: Collection[str] = (),
        reason: str = "has no effect on this task",
        **options: Any,
    ) -> None:
        super().__init_subclass__(**options)
        own_keys = cls.__annotations__
        parents = [parent for parent in cls.__bases__ if issubclass(parent, Section)]
        cls.left_out = {
            name: key for parent in parents for name, key in parent.left_out.items() if name not in own_keys
        }
        inherited = {name: field for parent in parents for name, field in parent.model_fields.items()}
        for name, field in inherited.items():
            is_wanted = name not in without and (only is None or name in only)
            if not is_wanted and name not in own_keys:
                cls.left_out[name] = LeftOutKey(field, reason)
        for name, key in cls.left_out.items():
            own_keys[name] = ClassVar[Any]  # pydantic, which collects the fields next, passes over class variables
            setattr(cls, name, key)

    @model_validator(mode="before")
    @classmethod
    def _drop_left_out_defaults(cls, values: Any) -> Any:
        """Any other value stays, and is refused as an unknown key."""
        if not cls.left_out:
            return values
        is_parent_section = isinstance(values, Section) and type(values) in cls.__mro__[1:]
        if is_parent_section:  # such as a TrainConfig that a program gives to a task with fewer keys
            values = {name: getattr(values, name) for name in values.model_fields_set}
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if not cls._is_left_out_default(name, value)}

    @classmethod
    def _is_left_out_default(cls, name: str, value: Any) -> bool:
        return name in cls.left_out and cls.left_out[name].is_default(value)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        changes = {name: value for name, value in (update or {}).items() if self._takes(name, value)}
        return super().model_copy(update=changes, deep=deep)

    if not TYPE_CHECKING:  # or mypy would allow assignment to any name

        def __setattr__(self, name: str, value: Any) -> None:
            if self._takes(name, value):
                super().__setattr__(name, value)

    def _takes(self, name: str, value: Any) -> bool:
        """False for a left-out key at its default. Any other value of such a key is refused."""
        key = self.left_out.get(name)
        if key is not None and not key.is_default(value):
            raise ConfigError(f"{name} {key.reason}.")
        return key is None


def left_out_keys(section: type[BaseModel]) -> dict[str, LeftOutKey]:
    return section.left_out if issubclass(section, Section) else {}


def accepted_fields(section: type[BaseModel]) -> dict[str, FieldInfo]:
    """The keys that a file may hold: the section's own, and those that it has left out."""
    return section.model_fields | {name: key.field for name, key in left_out_keys(section).items()}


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
    problem = _path_problem(text)
    if problem:
        raise ConfigError(f"The path {text[:80]!r} {problem}.")
    return Path(text)


def _path_as_text(value: Any) -> Any:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    problem = _path_problem(text) if isinstance(text, str) else None
    if problem:
        raise ValueError(problem)
    return text


Location = Annotated[str, StringConstraints(min_length=1), BeforeValidator(_path_as_text)]
"""A path, pattern or Hub name. Also accepts a `Path`."""


def cache_folder() -> Path:
    """Holds data indexes and the tiny recipes' files. Safe to delete between runs."""
    chosen = os.environ.get("BRIDGE_CACHE")
    if chosen:
        return user_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bridge"
