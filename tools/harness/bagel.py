"""BAGEL's test vectors as objects, and the toy run that its tests share."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from bridge.models.bagel.architecture import BagelArchitecture, DecoderShape, VitShape
from bridge.models.bagel.data.batches import patchify
from bridge.models.bagel.data.energon import BagelSample
from bridge.nn.weights import StoredWeights

GOLDEN = Path(__file__).parents[2] / "packages/bridge-bagel/tests/golden"


def _decoded(value: dict[str, Any]) -> Any:
    if value.keys() != {"dtype", "shape", "data"}:
        return value
    data = [float(item) if isinstance(item, str) else item for item in value["data"]]
    return torch.tensor(data, dtype=getattr(torch, value["dtype"])).view(value["shape"])


def _mask(rows: list[str]) -> Tensor:
    cells = [[0.0 if cell == "1" else -torch.inf for cell in row] for row in rows]
    return torch.tensor(cells).view(len(rows), len(rows))


def packing_case(name: str) -> dict[str, Any]:
    case: dict[str, Any] = json.loads((GOLDEN / "bagel-packing" / f"{name}.json").read_text(), object_hook=_decoded)
    for group in case["groups"]:
        group["samples"] = [BagelSample(**fields) for fields in group["samples"]]
    for expected in (batch["expected"] for batch in case["batches"]):
        expected["nested_attention_masks"] = list(map(_mask, expected["nested_attention_masks"]))
        shapes = expected.get("patchified_vae_latent_shapes")
        if shapes:
            shapes[:] = map(tuple, shapes)
    return case


@dataclass
class ModelCase:
    shape: BagelArchitecture
    shift: float
    weights: StoredWeights
    batch: dict[str, Any]
    """With both the dense masks and the splits."""
    clean: Tensor
    expected: dict[str, Tensor]
    losses: dict[str, float]


def model_case(folder: Path = GOLDEN / "bagel-model") -> ModelCase:
    case = json.loads((folder / "case.json").read_text())
    config = case["config"]
    batch = case["batch"] | load_file(folder / "batch.safetensors")
    shape = BagelArchitecture(
        DecoderShape.model_validate(config["llm_config"]),
        VitShape.model_validate(config["vit_config"]),
        vit_grid=config["vit_max_num_patch_per_side"],
        latent_grid=config["max_latent_size"],
        latent_channels=config["vae_config"]["z_channels"],
        latent_patch_size=config["latent_patch_size"],
        vae_stride=config["vae_config"]["downsample"],
    )
    size = shape.latent_patch_size
    none = torch.zeros(0, shape.slot_size)
    batch["nested_attention_masks"] = [batch[f"nested_attention_masks.{n}"] for n in range(len(batch["sample_lens"]))]
    batch.setdefault("noise", none)
    padded = zip(batch.get("padded_latent", ()), batch.get("patchified_vae_latent_shapes", ()), strict=True)
    slots = [patchify(latent[:, : rows * size, : columns * size], size) for latent, (rows, columns) in padded]
    clean = torch.cat([none, *slots])
    weights = StoredWeights("case", [folder / "model.safetensors"])
    expected = load_file(folder / "expected.safetensors")
    return ModelCase(shape, config["timestep_shift"], weights, batch, clean, expected, case["losses"])


def run_case(case: ModelCase, tensor: int = 1) -> dict[str, Tensor]:
    """Through the Megatron layers that training uses, on this rank."""
    from bridge.models.bagel.nn.model import Bagel
    from bridge.models.bagel.nn.pack import BagelPack, TokenShare
    from bridge.models.bagel.nn.sharded_parts import ShardedParts
    from bridge.nn.layers import Layers
    from bridge.nn.pieces import fill
    from bridge.training.building import megatron_config
    from bridge.training.config import ConfigContainer
    from bridge.training.runtime.distributed import start_runtime

    config = ConfigContainer.model_validate({"model": {"precision": "fp32"}, "parallel": {"tensor": tensor}})
    with start_runtime(config) as runtime, torch.no_grad():
        with runtime.building():
            parts = ShardedParts(Layers(megatron_config(config, runtime), runtime.groups), runtime)
            model = Bagel(parts, case.shape)
        fill(parts.layout, case.weights)
        share = TokenShare(runtime.groups.tp.rank(), tensor)
        pack = BagelPack.of(case.batch, case.batch["noise"], case.shape, case.shift, share).to(runtime.device)
        ce, mse = model(pack, case.clean.to(runtime.device), per_label=True)
        shares = [torch.from_numpy(own) for own in runtime.gather(mse.cpu().numpy())]
        return {"ce": ce.cpu(), "mse": torch.cat(shares)}


def tiny_config(output: Path, changes: dict[str, Any] | None = None) -> Any:
    """Three fp32 steps of `bagel-tiny`."""
    from bridge.training.recipes import load_config

    defaults = {"output": output, "model.precision": "fp32", "model.compile": False, "train.steps": 3}
    return load_config("bagel-tiny", defaults | {"logging.tensorboard": False} | (changes or {}))
