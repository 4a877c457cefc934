"""BAGEL's test vectors, as objects."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bridge.models.bagel.data.energon import BagelSample

GOLDEN = Path(__file__).parents[2] / "packages/bridge-bagel/tests/golden"


def _decoded(value: dict[str, Any]) -> Any:
    if value.keys() != {"dtype", "shape", "data"}:
        return value
    data = [float(item) if isinstance(item, str) else item for item in value["data"]]
    return torch.tensor(data, dtype=getattr(torch, value["dtype"])).view(value["shape"])


def _mask(rows: list[str]) -> Tensor:
    return torch.tensor([[0.0 if cell == "1" else -torch.inf for cell in row] for row in rows]).view(len(rows), len(rows))


def packing_case(name: str) -> dict[str, Any]:
    case: dict[str, Any] = json.loads((GOLDEN / "bagel-packing" / f"{name}.json").read_text(), object_hook=_decoded)
    for group in case["groups"]:
        group["samples"] = [BagelSample(**fields) for fields in group["samples"]]
    for expected in (batch["expected"] for batch in case["batches"]):
        expected["nested_attention_masks"] = list(map(_mask, expected["nested_attention_masks"]))
        if shapes := expected.get("patchified_vae_latent_shapes"):
            shapes[:] = map(tuple, shapes)
    return case
