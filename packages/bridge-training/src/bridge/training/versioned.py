"""JSON objects that state their `format`, so that an older Bridge refuses what a newer one wrote."""

import json
from pathlib import Path
from typing import Any

from bridge.errors import CheckpointError, UserError


def require_format(place: object, found: object, supported: int, kind: type[UserError] = CheckpointError) -> None:
    if found != supported:
        raise kind(f"{place} has format {found}; this Bridge reads format {supported}. Upgrade Bridge.")


def read_versioned(path: Path, supported: int, kind: type[UserError] = CheckpointError) -> dict[str, Any]:
    """Everything but the `format`."""
    try:
        content = {**json.loads(path.read_bytes())}
        found = content.pop("format")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise kind(f"{path} is missing or damaged ({error}).") from None
    require_format(path, found, supported, kind)
    return content


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    path.write_text(json.dumps({"format": version, **content}, indent=2))
