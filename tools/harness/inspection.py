"""Feature configs, and reading what inspection wrote."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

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


def write_lines(path: Path, entries: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))


def write_run(path: Path, metrics: Iterable[dict[str, Any]], settings: dict[str, Any] | None = None) -> Path:
    """A run's folder with these lines of metrics, for numbers that no toy model would log."""
    path.mkdir(parents=True)
    (path / "run.json").write_text('{"format": 1, "id": "written"}')
    config = {"output": str(path), "model": {"source": "toy"}} | (settings or {})
    (path / "config.yaml").write_text(yaml.safe_dump(config))
    write_lines(path / "metrics.jsonl", metrics)
    return path


def sample(step: int, prompt: str, reply: str, kind: str = "validation", **scores: float) -> dict[str, Any]:
    """A line of `samples.jsonl`."""
    row = {"origin": "rows.jsonl, line 1", "prompt": prompt, "expected": None}
    return {"step": step, "kind": kind, **row, "reply": reply, "scores": scores}
