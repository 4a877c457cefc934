"""Feature configs, and reading what inspection wrote."""

import json
from pathlib import Path
from typing import Any

ROLES = ["activation", "weight", "output", "gradient", "dgrad", "wgrad"]
STATS = ["min", "max", "mean", "std", "l1_norm", "l2_norm", "cur_amax", "dynamic_range", "zeros%", "non_finite%"]


def features(layers: dict[str, Any] | None = None, **options: Any) -> dict[str, Any]:
    """As written for Transformer Engine. By default, everything about every layer."""
    roles = {} if "tensors_struct" in options else {"tensors": ROLES, "stats": STATS}
    feature = {"LogTensorStats": {"enabled": True, **roles, **options}}
    return {"watch": {"enabled": True, "layers": layers or {"layer_types": ["all"]}, "transformer_engine": feature}}


def inspected(config: Any = None) -> dict[str, Any]:
    return {"tensor_inspect": {"enabled": True, "features": config}}


def read_statistics(folder: str | Path) -> dict[int, dict[str, Any]]:
    (path,) = Path(folder).rglob("statistics.jsonl")
    return {entry["step"]: entry["layers"] for entry in map(json.loads, path.read_text().splitlines())}


def flattened(layers: dict[str, Any]) -> dict[str, Any]:
    return {
        f"{layer}_{role}_{name}": value
        for layer, roles in layers.items()
        for role, values in roles.items()
        for name, value in values.items()
    }
