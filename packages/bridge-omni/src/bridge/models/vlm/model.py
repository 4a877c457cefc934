"""The transformers model inside Megatron's loop, with each batch's pixels."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Self

import torch
from torch import Tensor, nn

from bridge.data.encoder import Sequence
from bridge.models.language.as_is.probe import Abilities
from bridge.models.language.pack import Pack
from bridge.models.language.wrapped import WrappedModel
from bridge.models.vlm.processing import ProcessorFrontend
from bridge.nn.segments import send


@dataclass(kw_only=True)
class ImageTextPack(Pack):
    """A pack whose rows have media."""

    batches: list[tuple[list[int], dict[str, Tensor]]] = field(default_factory=list)
    """Rows that go through the model together, and what the processor made of their media."""


def with_media(
    pack: Pack, sequences: list[Sequence], frontend: ProcessorFrontend, abilities: Abilities
) -> ImageTextPack:
    """Divides a pack's rows into batches for the model, and processes each batch's media."""
    lengths = pack.segments.lengths
    tokens = pack.tokens.split(lengths)
    media = [[span.media for span in sequence.media] for sequence in sequences] or [[]]
    is_packed = abilities.batching == "packed"

    def batch_key(row: int) -> tuple[int, list[str]]:
        """Rows with equal keys may share a batch."""
        kinds = {item.kind for item in media[row]}
        # Many processors cannot stack videos, so a row with one goes alone.
        alone = row if "video" in kinds else -1
        # Padded rows must have the same kinds of media.
        return alone, [] if is_packed else sorted(kinds)

    batches = []
    for _, group in groupby(sorted(range(len(lengths)), key=batch_key), key=batch_key):
        alike = list(group)
        for places in abilities.batches([lengths[row] for row in alike]):
            rows = [alike[place] for place in places]
            own = [tokens[row] for row in rows]
            joined = torch.cat(own)[None] if is_packed else nn.utils.rnn.pad_sequence(own, batch_first=True)
            inputs = frontend.model_inputs([media[row] for row in rows], joined, are_indexed=True)
            batches.append((rows, inputs))
    return ImageTextPack(**vars(pack), batches=batches)


class ImageTextModel(WrappedModel):
    """A wrapped transformers model that is given each batch's media, and keeps frozen modules in eval mode."""

    frozen: tuple[nn.Module, ...] = ()
    """Every frozen module is listed itself, since a frozen tower may hold a projector that is trained."""

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.frozen:
            module.training = False
        return self

    def batches(self, pack: Pack) -> Iterator[tuple[list[int], dict[str, Any]]]:
        assert isinstance(pack, ImageTextPack)
        dtype = self.config.params_dtype
        for rows, inputs in pack.batches:
            sent = {name: send(value, pack.tokens.device) for name, value in inputs.items()}
            yield rows, {name: value.to(dtype) if value.is_floating_point() else value for name, value in sent.items()}
