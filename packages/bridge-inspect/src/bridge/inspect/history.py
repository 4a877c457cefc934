"""`statistics.jsonl`: one line per inspected step, at full precision."""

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
        return list(map(_spelled, value))
    return value if math.isfinite(value) else str(value)


def line_of(step: int, layers: dict[str, Any]) -> bytes:
    entry = {"format": STATISTICS_FORMAT, "step": step, "layers": _spelled(layers)}
    return f"{json.dumps(entry)}\n".encode()


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Of this file or of `metrics.jsonl`. A last line that a running or killed job left unfinished is skipped."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                entry = json.loads(line)
                version, _ = entry.get("format", STATISTICS_FORMAT), int(entry["step"])
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                if not line.endswith(b"\n") or not line.strip():
                    continue
                raise CheckpointError(f"{path}, line {number}, is damaged. Remove that line.") from None
            if version != STATISTICS_FORMAT:
                raise CheckpointError(
                    f"{path} has format {version}; this Bridge reads {STATISTICS_FORMAT}. Upgrade it."
                )
            yield entry
