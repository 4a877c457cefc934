"""`statistics.jsonl`: one line per inspected step, at full precision. The run's other logs are read in the same way."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bridge.errors import CheckpointError

FILE = "statistics.jsonl"
STATISTICS_FORMAT = 1


def _spelled(value: Any) -> Any:
    """JSON has no NaN or infinity, so those are written as text."""
    if isinstance(value, dict):
        return {key: _spelled(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_spelled(member) for member in value]
    return value if math.isfinite(value) else str(value)


def line_of(step: int, layers: dict[str, Any]) -> bytes:
    """One step's statistics as a line of the file."""
    entry = {"format": STATISTICS_FORMAT, "step": step, "layers": _spelled(layers)}
    return f"{json.dumps(entry)}\n".encode()


def damaged_line(path: Path, number: int) -> CheckpointError:
    """The error for a line of a log that cannot be read."""
    return CheckpointError(f"{path}, line {number}, is damaged. Remove that line.")


def _entry_in(line: bytes) -> dict[str, Any] | None:
    """The line as a JSON object with a step, or None if it is no such object."""
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    has_step = isinstance(entry, dict) and type(entry.get("step")) is int and 0 <= entry["step"] < 2**63
    return entry if has_step else None


def read_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and content. A log that the run does not keep has no lines."""
    if not path.exists():
        return
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                entry = _entry_in(line)
                is_unfinished = not line.endswith(b"\n")  # a running or killed job leaves its last line so
                if entry is not None:
                    yield number, entry
                elif line.strip() and not is_unfinished:
                    raise damaged_line(path, number)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from None
