"""JSON objects that state their `format`, so that an older Bridge refuses what a newer one wrote."""

import json
from pathlib import Path
from typing import Any

from bridge.errors import CheckpointError, UserError


def require_format(place: object, found: object, supported: int, kind: type[UserError] = CheckpointError) -> None:
    """Raises `kind` unless the format that was `found` at `place` is the `supported` one."""
    if found != supported:
        raise kind(f"{place} has format {found}; this Bridge reads format {supported}. Upgrade Bridge.")


def read_versioned(path: Path, supported: int, kind: type[UserError] = CheckpointError) -> dict[str, Any]:
    """Reads a JSON object, checks its `format`, and returns its other members."""
    try:
        content = {**json.loads(path.read_bytes())}
        found = content.pop("format")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise kind(f"{path} is missing or damaged ({error}).") from None
    require_format(path, found, supported, kind)
    return content


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    """Writes `content` as a JSON object that states `version` as its `format`."""
    path.write_text(json.dumps({"format": version, **content}, indent=2))
