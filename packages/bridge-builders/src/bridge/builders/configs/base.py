"""What the config classes share. They are plain dataclasses, as Oumi's are; pydantic reads them from files."""

import math
import re
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any, Self, get_args

from pydantic import ConfigDict

from bridge.builders.errors import OumiConfigError

_EXPONENT_WITHOUT_DOT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")


class Choice(StrEnum):
    """Recipes write a member by its name or by its value, in any case."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return cls.__members__.get(str(value).upper())


def _choice_in(annotation: Any) -> type[Choice] | None:
    """The enum that a field's type is, or that it allows."""
    kinds = get_args(annotation) or [annotation]
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Choice)), None)


def with_numbers(options: dict[str, Any]) -> dict[str, Any]:
    """YAML 1.1 takes `2e-5` for text, and in a free-form mapping no field's type corrects that."""
    return {
        key: float(value) if isinstance(value, str) and _EXPONENT_WITHOUT_DOT.fullmatch(value) else value
        for key, value in options.items()
    }


@dataclass
class Params:
    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    def __post_init__(self) -> None:
        for field in fields(self):
            choice = _choice_in(field.type)
            value = getattr(self, field.name)
            if choice is not None and value is not None:
                try:
                    setattr(self, field.name, choice(value))
                except ValueError:
                    known = ", ".join(choice.__members__)
                    raise OumiConfigError(f"{field.name} is {value!r}. Choose from: {known}.") from None
        self._check()

    def _check(self) -> None:
        """Raises on values that can never be right."""

    def _check_late(self) -> None:
        """Raises on what a script may still be about to fill in."""

    def _within(self, low: float, high: float = math.inf, *, names: str) -> None:
        for name in names.split():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise OumiConfigError(f"{name} is {value}, but should be {limits}.")

    def finalize_and_validate(self) -> None:
        """Checks everything again, since fields may have been assigned, and then what can wait until training."""
        for field in fields(self):
            value = getattr(self, field.name)
            for part in value if isinstance(value, list) else [value]:
                if isinstance(part, Params):
                    part.finalize_and_validate()
        self.__post_init__()
        self._check_late()


def check_workers(name: str, value: int | str | None) -> int | str | None:
    if isinstance(value, str) and value.isdecimal():  # as the command line gives it
        return int(value)
    if value not in (None, "auto") and (not isinstance(value, int) or value < 0):
        raise OumiConfigError(f"{name} is {value!r}, but should be auto or a count.")
    return value
