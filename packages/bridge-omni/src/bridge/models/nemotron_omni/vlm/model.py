"""The transformers model inside Megatron's loop, with each batch's pixels."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Self

from torch import Tensor, nn

from bridge.data.encoder import Sequence
from bridge.models.language.pack import Pack
from bridge.models.language.wrapped import WrappedModel, similar_lengths
from bridge.models.nemotron_omni.vlm.processing import ProcessorFrontend
from bridge.nn.segments import send


@dataclass(kw_only=True)
class ImageTextPack(Pack):
    batches: list[tuple[list[int], dict[str, Tensor]]] = field(default_factory=list)
    """Segments that go through the model together, and what the processor made of their media."""


def with_media(pack: Pack, sequences: list[Sequence], frontend: ProcessorFrontend, share: float) -> ImageTextPack:
    """Batches rows of like length and like media. Many processors cannot stack videos, so each goes alone."""
    lengths, tokens = pack.segments.lengths, pack.tokens.split(pack.segments.lengths)
    media = [[span.media for span in sequence.media] for sequence in sequences] or [[]]

    def company(row: int) -> tuple[int, bool]:
        return row if any(item.kind == "video" for item in media[row]) else -1, bool(media[row])

    batches = []
    for _, group in groupby(sorted(range(len(lengths)), key=company), key=company):
        alike = list(group)
        for places in similar_lengths([lengths[row] for row in alike], share):
            rows = [alike[place] for place in places]
            padded = nn.utils.rnn.pad_sequence([tokens[row] for row in rows], batch_first=True)
            batches.append((rows, frontend.model_inputs([media[row] for row in rows], padded)))
    return ImageTextPack(**vars(pack), batches=batches)


class ImageTextModel(WrappedModel):
    frozen: tuple[nn.Module, ...] = ()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        language = self.model.get_decoder()  # gradients may pass through it, and eval mode would stop recomputation
        for module in self.frozen:
            module.train(mode and module is language and self.model.is_gradient_checkpointing)
        return self

    def batches(self, pack: Pack) -> Iterator[tuple[list[int], dict[str, Any]]]:
        assert isinstance(pack, ImageTextPack)
        for rows, inputs in pack.batches:
            sent = {name: send(value, pack.tokens.device) for name, value in inputs.items()}
            yield rows, {name: t.to(self.model.dtype) if t.is_floating_point() else t for name, t in sent.items()}
