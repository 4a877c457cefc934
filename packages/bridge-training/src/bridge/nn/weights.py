"""Weights in safetensors files, or from a seed."""

import functools
import hashlib
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from bridge.errors import ModelError, some_of
from bridge.nn.pieces import A, B, Piece, Shape, whole
from bridge.nn.seeding import generator_for

SHARD_BYTES = 2 << 30
METADATA = {"format": "pt"}
# Checkpoints record the fingerprint, so these are part of their format.
_FULLY_HASHED_VALUES = 1 << 28
_HASHED_END_BYTES = 1 << 14


class StoredWeights:
    """Reads any box of any tensor, and touches no more of the files than that."""

    def __init__(self, name: str, files: Iterable[Path]) -> None:
        self.name = name
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, Shape] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise ModelError(f"{path} cannot be read: {error}. Download or copy it again.") from None
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, path)

    def read(self, piece: Piece) -> Tensor:
        # Opened for each read, so that the mapped pages do not add up to a second copy of the model.
        with safe_open(self._files[piece.name], "pt") as file:
            tensor: Tensor = file.get_slice(piece.name)[piece.box] if piece.shape else file.get_tensor(piece.name)
        return tensor

    def tensor(self, name: str) -> Tensor:
        return self.read(whole(name, self.shapes[name]))

    def require_exactly(self, expected: dict[str, Shape], ignored: Iterable[str] = ()) -> None:
        missing = sorted(expected.keys() - self.shapes.keys())
        if missing:
            raise ModelError(f"{self.name} lacks weights that its config calls for: {some_of(missing)}.")
        unexpected = sorted(self.shapes.keys() - expected.keys() - set(ignored))
        if unexpected:
            raise ModelError(f"{self.name} has weights that its config does not explain: {some_of(unexpected)}.")
        for name, shape in expected.items():
            if self.shapes[name] != shape:
                raise ModelError(
                    f"{self.name}: {name} has shape {self.shapes[name]}, but its config calls for {shape}."
                )

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of every byte of a small model. A large one would take minutes, so only its tensors' ends are read."""
        paths = set(self._files.values())
        digests = []
        is_small = sum(map(math.prod, self.shapes.values())) <= _FULLY_HASHED_VALUES
        for path in paths:
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                origin = file.tell()
                for name in header.keys() & self.shapes.keys():
                    start, stop = header[name]["data_offsets"]
                    size = stop - start if is_small else min(stop - start, _HASHED_END_BYTES)
                    digest = hashlib.sha256(f"{name}{self.shapes[name]}".encode())
                    for place in sorted({start, stop - size}):
                        file.seek(origin + place)
                        digest.update(file.read(size))
                    digests.append(digest.digest())
        return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


class Renamed(StoredWeights):
    """`names` gives the equal runs of rows that each stored tensor is seen as; none hides it."""

    def __init__(self, stored: StoredWeights, names: Callable[[str], list[str]]) -> None:
        self.name = stored.name
        self.shapes = {}
        self._stored = stored
        self._places: dict[str, tuple[str, int]] = {}
        for original, shape in stored.shapes.items():
            parts = names(original)
            for place, name in enumerate(parts):
                self.shapes[name] = shape if len(parts) == 1 else (shape[0] // len(parts), *shape[1:])
                self._places[name] = original, place * self.shapes[name][0] if place else 0

    def read(self, piece: Piece) -> Tensor:
        name, first_row = self._places[piece.name]
        offset = (piece.offset[0] + first_row, *piece.offset[1:]) if first_row else piece.offset
        return self._stored.read(replace(piece, name=name, offset=offset))

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._stored.fingerprint


class Repeated(StoredWeights):
    """`stored`, with one of its tensors under a second name as well."""

    def __init__(self, stored: StoredWeights, name: str, second_name: str) -> None:
        self.name = stored.name
        self.shapes = dict(stored.shapes)
        self._stored = stored
        self._origins: dict[str, str] = {}
        if name in self.shapes and second_name not in self.shapes:
            self.shapes[second_name] = self.shapes[name]
            self._origins[second_name] = name

    def read(self, piece: Piece) -> Tensor:
        return self._stored.read(replace(piece, name=self._origins.get(piece.name, piece.name)))

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._stored.fingerprint


def under(stored: StoredWeights, prefix: str) -> StoredWeights:
    return Renamed(stored, lambda name: [name.removeprefix(prefix)] if name.startswith(prefix) else [])


class RandomWeights:
    """Each tensor follows from the seed and its name, so every layout starts from the same model."""

    def __init__(self, seed: int, config: Any) -> None:
        self._seed = seed
        self._config = config

    def read(self, piece: Piece) -> Tensor:
        generator = generator_for(self._seed, piece.name)
        return self._draw(piece.name, torch.empty(piece.full_shape), generator)[piece.box]

    def _draw(self, name: str, tensor: Tensor, generator: torch.Generator) -> Tensor:
        if name.endswith((A, "conv1d.weight")):
            bound = tensor.shape[-1] ** -0.5
            return tensor.uniform_(-bound, bound, generator=generator)
        if name.endswith("A_log"):
            return torch.arange(1, len(tensor) + 1).log()
        if name.endswith("dt_bias"):
            limits = math.log(self._config.time_step_min), math.log(self._config.time_step_max)
            steps = tensor.uniform_(*limits, generator=generator).exp().clamp(min=self._config.time_step_floor)
            return steps.expm1().log()  # softplus gives them back
        if name.endswith((B, "bias")):
            return tensor.zero_()
        if tensor.ndim == 1:
            return tensor.fill_(1)
        return tensor.normal_(0, self._config.initializer_range, generator=generator)


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, stem: str = "model") -> None:
    """Writes safetensors files, with an index if there are several. Only one file's tensors are held at a time."""
    written: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    total = 0
    held = 0

    def flush() -> None:
        save_file(shard, folder / f"{len(written)}.part", METADATA)
        written.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and held + tensor.nbytes > SHARD_BYTES:
            flush()
            held = 0
        shard[name] = tensor.contiguous()
        total += tensor.nbytes
        held += tensor.nbytes
    flush()

    files = [f"{stem}-{n:05d}-of-{len(written):05d}.safetensors" for n in range(1, len(written) + 1)]
    for number, file in enumerate(files if len(files) > 1 else [f"{stem}.safetensors"]):
        (folder / f"{number}.part").rename(folder / file)
    if len(files) > 1:
        places = {name: file for file, names in zip(files, written, strict=True) for name in names}
        (folder / f"{stem}.safetensors.index.json").write_text(
            json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
        )
