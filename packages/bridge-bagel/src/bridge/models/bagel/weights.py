"""The weights that a new BAGEL starts with: a decoder's for both experts, SigLIP's, and fresh ones between them."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from bridge.models.bagel.architecture import GENERATION, VIT, Architecture
from bridge.models.bagel.nn.model import Bagel, GridEmbedding
from bridge.models.bagel.nn.parts import Parts
from bridge.nn.pieces import Piece, Shape
from bridge.nn.seeding import generator_for
from bridge.nn.weights import RandomWeights, StoredWeights

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_PATCH_KERNEL = "embeddings.patch_embedding.weight"
_MAY_LACK = re.compile(r"[qkv]_proj\.bias$|[qk]_norm\.weight$|^lm_head")


def parameter_shapes(shape: Architecture) -> dict[str, Shape]:
    """By official name."""
    Bagel(parts := Parts(torch.float32, torch.device("meta")), shape)
    return {piece.name: piece.full_shape for pieces in parts.layout.values() for piece in pieces}


def position_table(side: int, width: int) -> Tensor:
    return GridEmbedding(side, width, torch.float32)(torch.arange(side**2))


def past_layers(weights: StoredWeights, layers: int | None) -> list[str]:
    """The decoder's tensors that `model.layers` leaves out."""
    found = (re.match(r"(language_model\.)?model\.layers\.(\d+)\..*", name) for name in weights.shapes)
    return [match[0] for match in found if match and layers and int(match[2]) >= layers]


class FreshWeights:
    """Each tensor follows from the seed and its name."""

    def __init__(self, shape: Architecture, seed: int) -> None:
        self._seed, self._random = seed, RandomWeights(seed, shape.decoder)

    def read(self, piece: Piece) -> Tensor:
        if piece.name.startswith("llm2vae"):  # so that the first velocity is 0
            return torch.zeros(piece.shape)
        if len(piece.shape) == 1 or piece.name.startswith(("language_model", VIT)):
            return self._random.read(piece)
        bound = piece.full_shape[1] ** -0.5  # as torch's linear layers start
        generator = generator_for(self._seed, piece.name)
        return torch.empty(piece.full_shape).uniform_(-bound, bound, generator=generator)[piece.box]


class AssembledWeights(FreshWeights):
    def __init__(
        self, shape: Architecture, seed: int, decoder: StoredWeights, vit: StoredWeights, layers: int | None
    ) -> None:
        super().__init__(shape, seed)
        self._decoder, self._vit = decoder, vit
        self._vit_prefix = "vision_model." * any(name.startswith("vision_model.") for name in vit.shapes)
        for_decoder, for_vit = {}, {}
        for name, size in parameter_shapes(shape).items():
            if (own := self._decoder_name(name)) and (own in decoder.shapes or not _MAY_LACK.search(own)):
                is_grown = own in (_EMBEDDING, _HEAD) and own in decoder.shapes
                for_decoder[own] = (min(decoder.shapes[own][0], size[0]), size[1]) if is_grown else size
            elif own := self._vit_name(name):
                for_vit[own] = (size[0], 3, *[shape.vit.patch_size] * 2) if own.endswith(_PATCH_KERNEL) else size
        buffers = [name for name in decoder.shapes if name.endswith("inv_freq")]
        decoder.require_exactly(for_decoder, past_layers(decoder, layers) + buffers)
        vit.require_exactly(for_vit, vit.shapes)  # BAGEL uses neither the text tower, the head nor the last layer

    @staticmethod
    def _decoder_name(name: str) -> str | None:
        own = name.removeprefix("language_model.")
        return own.replace(GENERATION, "") if own != name else None

    def _vit_name(self, name: str) -> str | None:
        return self._vit_prefix + name.removeprefix(f"{VIT}.") if name.startswith(VIT) else None

    def read(self, piece: Piece) -> Tensor:
        if own := self._vit_name(piece.name):
            tensor = self._vit.tensor(own)
            return (tensor.permute(0, 2, 3, 1).flatten(1) if own.endswith(_PATCH_KERNEL) else tensor)[piece.box]
        own = self._decoder_name(piece.name)
        own = _EMBEDDING if own == _HEAD and own not in self._decoder.shapes else own
        if own is None or own not in self._decoder.shapes:
            return super().read(piece)
        if self._decoder.shapes[own] == piece.full_shape:
            return self._decoder.read(replace(piece, name=own))
        # Added tokens start near the mean, where they disturb the other tokens' probabilities least.
        known = self._decoder.tensor(own).float()
        added = (piece.full_shape[0] - len(known), known.shape[1])
        spread = torch.randn(added, generator=generator_for(self._seed, piece.name)) * known.std() / 10
        return torch.cat([known, known.mean(0) + spread])[piece.box]
