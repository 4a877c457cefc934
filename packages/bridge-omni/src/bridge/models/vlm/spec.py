"""Describes an image-text model, whose towers are used and may be trained."""

from __future__ import annotations

import io
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.spec import Network
from bridge.data.attachments import Media
from bridge.errors import ConfigError
from bridge.models.language.as_is.probe import Abilities, Examples, probe_with_media, text_examples
from bridge.models.language.as_is.spec import AsIsSpec
from bridge.models.vlm.processing import ProcessorFrontend
from bridge.models.vlm.source import ImageTextSource, find_modules
from bridge.training.config import ConfigContainer

if TYPE_CHECKING:
    from bridge.models.language.wrapped import WrappedModel

# The width and height of the image in each of the probe's rows.
_PROBE_IMAGES = ((112, 84), None, (56, 112))


def _noise(width: int, height: int) -> Media:
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return Media("image", file.getvalue())


class ImageTextSpec(AsIsSpec):
    overlap_problem = "a rank's rows may leave a tower unused"

    def __init__(
        self, source: ImageTextSource, adapters: AdapterPlan | None, frontend: ProcessorFrontend, freeze: list[str]
    ) -> None:
        super().__init__(source, adapters)
        self._frontend = frontend
        self._freeze = freeze

    @cached_property
    def abilities(self) -> Abilities:
        return probe_with_media(self.source.skeleton, super().abilities, self._examples)

    def _examples(self) -> Examples:
        media = [[_noise(*size)] if size else [] for size in _PROBE_IMAGES]
        rows = []
        for words, items in zip(text_examples(self.source.skeleton).tokens, media, strict=True):
            expansion = "".join(self._frontend.expand(items)) if items else ""
            placeholders = self.source.tokenizer(expansion, add_special_tokens=False)["input_ids"]
            rows.append(torch.cat([words[:2], torch.tensor(placeholders, dtype=torch.long), words[2:]]))

        def further(numbers: list[int], joined: Tensor) -> dict[str, Tensor]:
            return self._frontend.model_inputs([media[number] for number in numbers], joined)

        return Examples(rows, further)

    @cached_property
    def _frozen_modules(self) -> set[str]:
        model = self.source.skeleton
        frozen = {inner for module in find_modules(model, self._freeze) for inner in module.modules()}
        return {path for path, module in model.named_modules(remove_duplicate=False) if module in frozen}

    def _is_in_frozen_part(self, name: str) -> bool:
        return self.module_of(name) in self._frozen_modules

    def check(self, config: ConfigContainer) -> list[str]:
        if all(map(self.is_frozen, self.shapes)):
            raise ConfigError("model.freeze leaves nothing to train.")
        return super().check(config)

    def _wrapper(self) -> type[WrappedModel]:
        from bridge.models.vlm.model import ImageTextModel

        return ImageTextModel

    def finish(self, network: Network, config: ConfigContainer) -> None:
        super().finish(network, config)
        wrapped: Any = network.module
        wrapped.frozen = tuple(find_modules(wrapped.model, self._freeze))
