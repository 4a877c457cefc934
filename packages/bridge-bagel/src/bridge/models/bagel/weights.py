"""The weights that a new BAGEL starts with: a decoder's for both experts, SigLIP's, and fresh ones between them."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from bridge.models.bagel.architecture import GENERATION, VIT, BagelArchitecture
from bridge.models.bagel.nn.model import Bagel, GridEmbedding
from bridge.models.bagel.nn.parts import BagelParts
from bridge.nn.pieces import Piece, Shape
from bridge.nn.seeding import generator_for
from bridge.nn.weights import RandomWeights, StoredWeights

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_PATCH_KERNEL = "embeddings.patch_embedding.weight"
_MAY_LACK = re.compile(r"[qkv]_proj\.bias$|[qk]_norm\.weight$|^lm_head")  # not every decoder has these
_DECODER_LAYER = re.compile(r"(?:language_model\.)?model\.layers\.(\d+)\.")


def parameter_shapes(shape: BagelArchitecture) -> dict[str, Shape]:
    """The shape of every parameter, by its official name."""
    parts = BagelParts(torch.float32, torch.device("meta"))
    Bagel(parts, shape)  # fills in the layout
    return {piece.name: piece.full_shape for pieces in parts.layout.values() for piece in pieces}


def position_table(side: int, width: int) -> Tensor:
    """The fixed sine and cosine embeddings of a square grid, as [side * side, width]."""
    return GridEmbedding(side, width, torch.float32)(torch.arange(side**2))


def past_layers(weights: StoredWeights, layers: int | None) -> list[str]:
    """The decoder's tensors that `model.layers` leaves out."""
    if not layers:
        return []
    matches = {name: _DECODER_LAYER.match(name) for name in weights.shapes}
    return [name for name, match in matches.items() if match and int(match[1]) >= layers]


class FreshWeights:
    """Random starting weights. Each tensor follows from the seed and its name."""

    def __init__(self, shape: BagelArchitecture, seed: int) -> None:
        self._seed = seed
        self._random = RandomWeights(seed, shape.decoder)

    def read(self, piece: Piece) -> Tensor:
        if piece.name.startswith("llm2vae"):  # so that the first velocity is 0
            return torch.zeros(piece.shape)
        if len(piece.shape) == 1 or piece.name.startswith(("language_model", VIT)):
            return self._random.read(piece)
        bound = piece.full_shape[1] ** -0.5  # as torch's linear layers start
        generator = generator_for(self._seed, piece.name)
        return torch.empty(piece.full_shape).uniform_(-bound, bound, generator=generator)[piece.box]


class AssembledWeights(FreshWeights):
    """Both experts start as copies of a plain decoder, and the ViT as a SigLIP. All else is random."""

    def __init__(
        self, shape: BagelArchitecture, seed: int, decoder: StoredWeights, vit: StoredWeights, layers: int | None
    ) -> None:
        super().__init__(shape, seed)
        self._decoder = decoder
        self._vit = vit
        has_prefix = any(name.startswith("vision_model.") for name in vit.shapes)
        self._vit_prefix = "vision_model." if has_prefix else ""
        self._check_decoder(shape, layers)
        self._check_vit(shape)

    def _check_decoder(self, shape: BagelArchitecture, layers: int | None) -> None:
        stored = self._decoder.shapes
        needed = {}
        for name, size in parameter_shapes(shape).items():
            stored_name = self._decoder_name(name)
            if stored_name is None or (stored_name not in stored and _MAY_LACK.search(stored_name)):
                continue
            if stored_name in (_EMBEDDING, _HEAD) and stored_name in stored:  # it may lack rows for added tokens
                rows = min(stored[stored_name][0], size[0])
                size = (rows, size[1])
            needed[stored_name] = size
        buffers = [name for name in stored if name.endswith("inv_freq")]
        self._decoder.require_exactly(needed, past_layers(self._decoder, layers) + buffers)

    def _check_vit(self, shape: BagelArchitecture) -> None:
        needed = {}
        for name, size in parameter_shapes(shape).items():
            stored_name = self._vit_name(name)
            if stored_name is None:
                continue
            if stored_name.endswith(_PATCH_KERNEL):  # SigLIP stores a convolution's kernel
                size = (size[0], 3, shape.vit.patch_size, shape.vit.patch_size)
            needed[stored_name] = size
        # BAGEL uses neither the text tower, the head nor the last layer.
        self._vit.require_exactly(needed, self._vit.shapes)

    @staticmethod
    def _decoder_name(name: str) -> str | None:
        """What the plain decoder calls one of BAGEL's tensors, if it is one of the decoder's."""
        if not name.startswith("language_model."):
            return None
        return name.removeprefix("language_model.").replace(GENERATION, "")

    def _vit_name(self, name: str) -> str | None:
        """What the SigLIP calls one of BAGEL's tensors, if it is one of the ViT's."""
        if not name.startswith(VIT):
            return None
        return self._vit_prefix + name.removeprefix(f"{VIT}.")

    def read(self, piece: Piece) -> Tensor:
        vit_name = self._vit_name(piece.name)
        if vit_name:
            tensor = self._vit.tensor(vit_name)
            if vit_name.endswith(_PATCH_KERNEL):
                tensor = tensor.permute(0, 2, 3, 1).flatten(1)
            return tensor[piece.box]
        name = self._decoder_name(piece.name)
        if name == _HEAD and name not in self._decoder.shapes:  # tied weights
            name = _EMBEDDING
        if name is None or name not in self._decoder.shapes:
            return super().read(piece)
        if self._decoder.shapes[name] == piece.full_shape:
            return self._decoder.read(replace(piece, name=name))
        # Added tokens start near the mean, where they disturb the other tokens' probabilities least.
        known = self._decoder.tensor(name).float()
        added = (piece.full_shape[0] - len(known), known.shape[1])
        spread = torch.randn(added, generator=generator_for(self._seed, piece.name)) * known.std() / 10
        return torch.cat([known, known.mean(0) + spread])[piece.box]
