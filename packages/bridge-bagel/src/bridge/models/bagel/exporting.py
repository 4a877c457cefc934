"""Writes a run as an official checkpoint, or as a PEFT adapter, a tensor at a time."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from bridge.models.bagel import vae
from bridge.models.bagel.architecture import LATENT_TABLE, VIT_TABLE
from bridge.models.bagel.config import BagelDataConfig
from bridge.models.bagel.data.images import SIZE_KEYS
from bridge.models.bagel.source import LLM_CONFIG, VIT_CONFIG, WEIGHTS_FILE, BagelSource
from bridge.models.bagel.weights import position_table
from bridge.nn.pieces import Shape
from bridge.nn.weights import METADATA
from bridge.training.overrides import validated
from bridge.training.versioned import read_versioned

SIZES_FILE = "image_sizes.json"
"""In an export: the image sizes that the model was trained at."""
TENSORS_FILE = "tensors.json"
"""In a run's assets: the shape of each tensor of an export, and its type in the source."""
FORMAT = 1

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_COPIED = ("config.json", "generation_config.json")


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def _stored_dtypes(source: BagelSource) -> dict[str, str]:
    if source.stored is None:
        return {}
    dtypes: dict[str, str] = {}
    for path in source.weight_files:
        with safe_open(path, "pt") as file:
            dtypes |= {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return dtypes


def save_assets(source: BagelSource, data: BagelDataConfig, folder: Path) -> None:
    """Writes all of an export but its weights, so that a fully trained run does not need its source again."""
    copied = list(source.files.tokenizer_files)
    if source.is_checkpoint:
        copied += [path for path in map(source.files.file, _COPIED) if path is not None]
    for path in copied:
        shutil.copyfile(path, folder / path.name)
    source.tokens.save(folder)
    _write_json(folder / LLM_CONFIG, source.llm_config)
    _write_json(folder / VIT_CONFIG, source.vit_config)
    _write_json(folder / SIZES_FILE, {"format": FORMAT, **data.model_dump(include=SIZE_KEYS)})
    dtypes = _stored_dtypes(source)
    tensors = {name: {"shape": shape, "dtype": dtypes.get(name)} for name, shape in source.shapes.items()}
    (folder / TENSORS_FILE).write_text(json.dumps({"format": FORMAT, "tensors": tensors}))
    if isinstance(source.vae_files, vae.OfficialFile):
        shutil.copyfile(source.vae_files.weight_files[0], folder / vae.OFFICIAL_FILE)
        return
    (folder / vae.FOLDER).mkdir()
    for path in source.vae_files.model_files:
        shutil.copyfile(path, folder / vae.FOLDER / path.name)


def trained_sizes(source: BagelSource) -> BagelDataConfig:
    """The image sizes that a model was trained at: those in its export, or else the official ones."""
    path = source.files.file(SIZES_FILE)
    stored = read_versioned(path, FORMAT) if path else {}
    sizes = {key: stored[key] for key in SIZE_KEYS & stored.keys()}
    return validated(BagelDataConfig, sizes, f"{path}: ")


def _safetensors_header(specs: dict[str, tuple[Shape, torch.dtype]]) -> bytes:
    """The start of a file whose tensors follow in the order of `specs`."""
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": METADATA}
    start = 0
    for name, (shape, dtype) in specs.items():
        end = start + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_weights(path: Path, specs: dict[str, tuple[Shape, torch.dtype]], tensor: Callable[[str], Tensor]) -> None:
    """Writes one safetensors file, as the official loader expects, a tensor at a time.

    `specs` gives each tensor's shape and type. The library would hold all 29 GB in memory to write the file.
    """
    widest_first = sorted(specs, key=lambda name: (-specs[name][1].itemsize, name))  # so that each is aligned
    ordered = {name: specs[name] for name in widest_first}
    with path.open("wb") as file:
        file.write(_safetensors_header(ordered))
        for name, (shape, dtype) in ordered.items():
            values = tensor(name).detach().to(dtype).reshape(math.prod(shape))
            file.write(values.view(torch.uint8).numpy().data)


def export_model(
    weight: Callable[[str], Tensor], assets: Path, output: Path, chosen: torch.dtype | None, trained: torch.dtype
) -> None:
    """Writes an official checkpoint from a run's assets and its weights.

    Each tensor gets the `chosen` type, or else the one it had in the source, or else the one it was `trained` in.
    """
    specs = {}
    for name, described in read_versioned(assets / TENSORS_FILE, FORMAT)["tensors"].items():
        dtype = chosen or _DTYPES.get(described["dtype"], trained)
        specs[name] = (tuple(described["shape"]), dtype)

    def tensor(name: str) -> Tensor:
        if name not in (LATENT_TABLE, VIT_TABLE):
            return weight(name)
        cells, width = specs[name][0]
        return position_table(math.isqrt(cells), width)

    shutil.copytree(assets, output, ignore=shutil.ignore_patterns(TENSORS_FILE), dirs_exist_ok=True)
    write_weights(output / WEIGHTS_FILE, specs, tensor)
