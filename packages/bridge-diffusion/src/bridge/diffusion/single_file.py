"""A transformer in one safetensors file, as ComfyUI loads it, read under diffusers' names."""

from functools import cached_property
from pathlib import Path

from torch import Tensor

from bridge.diffusion.models.family import DiffusionFamily
from bridge.diffusion.models.original_names import by_original_name, reordered
from bridge.errors import ModelError
from bridge.nn.pieces import Piece, whole
from bridge.nn.weights import Renamed, StoredWeights
from bridge.settings import user_path

_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
_INPUT_LAYERS = ("patch_embedding.weight", "img_in.weight", "x_embedder.weight")
_QUANTISATION_KEYS = ("scaled_fp8", "scale_weight", "weight_scale", "comfy_quant", "absmax")


def is_single_file(source: str | None) -> bool:
    """Whether `model.source` names one safetensors file, and not a pipeline."""
    return source is not None and source.lower().endswith(".safetensors") and not user_path(source).is_dir()


def holds_transformer(source: str) -> bool:
    """Whether a safetensors file has the input layer of a diffusion transformer."""
    names = StoredWeights(source, [user_path(source)]).shapes
    return any(name.endswith(_INPUT_LAYERS) for name in names)


def _transformer_prefix(stored: StoredWeights) -> str:
    for prefix in _PREFIXES:
        if any(name.startswith(prefix) for name in stored.shapes):
            return prefix
    return ""


def _transformer_in(stored: StoredWeights) -> StoredWeights:
    """The transformer's tensors, without the encoders that an all-in-one file also holds."""
    prefix = _transformer_prefix(stored)

    def plain_names(name: str) -> list[str]:
        if not name.startswith(prefix):
            return []
        # FLUX's makers call the weight of a norm its scale.
        return [name.removeprefix(prefix).replace("_norm.scale", "_norm.weight")]

    return Renamed(stored, plain_names)


class SingleFile(StoredWeights):
    """A transformer's weights in one file, whose tensors may have the original names or diffusers'."""

    def __init__(self, path: Path, family: DiffusionFamily) -> None:
        if not path.is_file():
            raise ModelError(f"model.source: {path} does not exist.")
        everything = StoredWeights(str(path), [path])
        if any(name.endswith(_QUANTISATION_KEYS) for name in everything.shapes):
            raise ModelError(f"model.source: {path} is quantised. Use the bf16 or fp16 file.")
        self.name = str(path)
        self._stored = _transformer_in(everything)
        self.holds_other_parts = len(self._stored.shapes) < len(everything.shapes)
        self.shapes = dict(self._stored.shapes)
        self._places: dict[str, tuple[str, slice]] = {}
        for original, names in by_original_name(family.shapes, family.original_names).items():
            if original in self._stored.shapes and names != [original]:
                self._split(original, {name: family.shapes[name][0] for name in names})

    def _split(self, original: str, rows: dict[str, int]) -> None:
        """Offers a fused tensor as diffusers' separate ones. `rows` gives the name and the length of each."""
        shape = self.shapes.pop(original)
        if shape[:1] != (sum(rows.values()),):
            raise ModelError(
                f"model.source: {original} in {self.name} has shape {shape}, which does not fit model.pipeline."
            )
        start = 0
        for name, count in rows.items():
            self.shapes[name] = (count, *shape[1:])
            self._places[name] = (original, slice(start, start + count))
            start += count

    def read(self, piece: Piece) -> Tensor:
        if piece.name not in self._places:
            return self._stored.read(piece)
        original, rows = self._places[piece.name]
        fused = self._stored.read(whole(original, self._stored.shapes[original]))
        return reordered(original, fused)[rows][piece.box]

    @cached_property
    def fingerprint(self) -> str:
        return self._stored.fingerprint
