"""What the readers of Energon's YAML files share."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand
from pydantic import BaseModel, ValidationError

from bridge.errors import DataError
from bridge.yaml_values import parse_words, without_words

MAX_DESCRIPTION_BYTES = 64 << 20
MAX_NAMES = 1_000_000


def validated[M: BaseModel](kind: type[M], values: Any, path: Path, problem: str) -> M:
    """`problem` says what it means if `values`, which are from `path`, do not fit."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        reason = f"{place}: {first['msg']}" if place else "it is no mapping"
        raise DataError(f"{path} {problem} ({reason}).") from None


def read_description[M: BaseModel](kind: type[M], path: Path, problem: str) -> M:
    """Of a YAML or JSON file."""
    try:
        if not path.is_file():
            raise DataError(f"{path} {problem} (it is missing, or no regular file).")
        if path.stat().st_size > MAX_DESCRIPTION_BYTES:
            raise DataError(f"{path} is larger than the limit of {MAX_DESCRIPTION_BYTES >> 20} MiB.")
        values = without_words(parse_words(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise DataError(f"{path} {problem} ({error}).") from None
    return validated(kind, values, path, problem)


def expand_braces(patterns: Iterable[str], where: object) -> list[str]:
    """`s{0..2}.tar` is `s0.tar`, `s1.tar` and `s2.tar`."""
    try:
        names = list(islice((name for pattern in patterns for name in braceexpand(pattern)), MAX_NAMES + 1))
    except (ValueError, MemoryError, OverflowError, RecursionError) as error:
        raise DataError(f"{where}: its braces cannot be expanded ({error}).") from None
    if len(names) > MAX_NAMES:
        raise DataError(f"{where} names more than the limit of {MAX_NAMES:,} files.")
    return names
