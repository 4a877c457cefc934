"""One micro-batch with its media."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from bridge.data.order import Integers
from bridge.models.language.pack import Pack
from bridge.nn.segments import Segments, send

type MediaInputs = dict[str, tuple[Tensor | None, ...]]
"""For each sense, the arguments of its encoder's `items`: the values, and then their sizes."""


@dataclass(kw_only=True)
class OmniPack(Pack):
    host_tokens: Integers
    """Of every context-parallel rank. They tell the host where each item's features go, without asking the device."""
    media: dict[str, Tensor | None]
    """By sense."""
    host_sizes: MediaInputs
    """The sizes that go with those values, which only the host reads."""

    @classmethod
    def of(
        cls,
        edges: list[int],
        input_ids: Tensor | None,
        labels: Tensor | None,
        is_scored: Tensor | bool,
        row_weights: list[float] | None,
        media: MediaInputs,
        multiple: int,
        context: dist.ProcessGroup,
        device: torch.device,
    ) -> Self:
        """This context-parallel rank's pack, padded to a `multiple`. `device` is that of the tensors given."""
        total = edges[-1]
        lengths = [stop - start for start, stop in pairwise(edges)]
        padding = -total % multiple
        segments = Segments.of([*lengths, padding] if padding else lengths).to(device)
        size = (total + padding) // context.size()
        own = slice(context.rank() * size, (context.rank() + 1) * size)

        def fitted(values: Tensor | bool | None) -> Tensor:
            if isinstance(values, Tensor):
                return F.pad(values.flatten()[:total].long(), (0, padding))
            return F.pad(segments.ids.new_full((total,), int(bool(values))), (0, padding))

        if isinstance(is_scored, Tensor) and is_scored.numel() > total and is_scored.flatten()[total:].any():
            raise ValueError(f"there are labels past the last of cu_seqlens, {total}")
        all_tokens = fitted(input_ids)
        places = fitted(is_scored)[own].nonzero()[:, 0]
        padding_weights = [0.0] if padding else []
        weights = torch.tensor([*(row_weights or lengths), *padding_weights], dtype=torch.float32)
        return cls(
            segments=segments,
            sequences=len(lengths) if any(row_weights or lengths) else 0,
            tokens=all_tokens[own],
            label_places=places,
            labels=fitted(labels)[own][places],
            label_segments=segments.ids[own][places],
            segment_weights=send(weights, device),
            host_tokens=all_tokens.cpu().numpy(),
            media={sense: inputs[0] for sense, inputs in media.items()},
            host_sizes={sense: inputs[1:] for sense, inputs in media.items()},
        )

    @classmethod
    def of_batch(cls, batch: dict[str, Any], multiple: int, context: dist.ProcessGroup) -> Self:
        """From what `batches.collate` gives, on the host."""
        pixels = batch["visual_inputs"].pixel_values if "visual_inputs" in batch else None
        media: MediaInputs = {
            "vision": (pixels, batch.get("imgs_sizes"), batch.get("num_frames")),
            "audio": (batch.get("sound_clips"), batch.get("sound_length")),
        }
        edges = batch["cu_seqlens"].flatten().tolist()
        text = batch["tokens"], batch["labels"], batch["loss_mask"] != 0, batch["row_weights"]
        return cls.of(edges, *text, media, multiple, context, torch.device("cpu"))

    def to(self, device: torch.device) -> Self:
        media = {sense: None if values is None else send(values, device) for sense, values in self.media.items()}
        return replace(super().to(device), media=media)
