"""Describes an image-text model, whose towers are used and may be trained."""

from __future__ import annotations

import io
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.spec import Network
from bridge.data.attachments import Media
from bridge.data.media_sound import as_wav
from bridge.errors import ConfigError
from bridge.models.language.as_is.parts import TOWERS, parts_of
from bridge.models.language.as_is.probe import Abilities, Examples, probe_with_media, text_examples
from bridge.models.language.as_is.spec import AsIsSpec
from bridge.models.vlm.config import lr_scales_of
from bridge.models.vlm.feature_cache import FeatureCache
from bridge.models.vlm.processing import ProcessorFrontend
from bridge.models.vlm.source import ImageTextSource
from bridge.training.config import ConfigContainer

if TYPE_CHECKING:
    from bridge.models.language.wrapped import WrappedModel

# The width and height of the image in each of the probe's rows.
_PROBE_IMAGES = ((112, 84), None, (56, 112))
_PROBE_SECONDS = (0.3, None, 0.5)
_PROBE_RATE = 16_000


def _noise(width: int, height: int) -> Media:
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return Media("image", file.getvalue())


def _hiss(seconds: float) -> Media:
    samples = round(_PROBE_RATE * seconds)
    wave = np.random.default_rng(samples).uniform(-0.5, 0.5, samples)
    return Media("audio", as_wav(wave, _PROBE_RATE))


class ImageTextSpec(AsIsSpec):
    """Adds frozen towers, their learning rates and their cache to the description of a transformers model."""

    overlap_problem = "a rank's rows may leave a tower unused"

    def __init__(
        self,
        source: ImageTextSource,
        adapters: AdapterPlan | None,
        frontend: ProcessorFrontend,
        frozen: set[nn.Module],
        cache: FeatureCache | None = None,
    ) -> None:
        """`frozen` are modules of the source's skeleton."""
        super().__init__(source, adapters)
        self._frontend = frontend
        self._cache = cache
        modules = source.skeleton.named_modules(remove_duplicate=False)
        self._frozen_modules = {path for path, module in modules if module in frozen}

    @cached_property
    def abilities(self) -> Abilities:
        return probe_with_media(self.source.skeleton, super().abilities, self._examples)

    def _examples(self) -> Examples:
        """Rows with made-up media, on which the probe finds out whether the model can be packed."""
        kinds = self._frontend.placeholders
        media: list[list[Media]] = [[] for _ in _PROBE_IMAGES]
        for items, size, seconds in zip(media, _PROBE_IMAGES, _PROBE_SECONDS, strict=True):
            if size and "image" in kinds:
                items.append(_noise(*size))
            if seconds and "audio" in kinds:
                items.append(_hiss(seconds))
        rows = []
        for words, items in zip(text_examples(self.source.skeleton).tokens, media, strict=True):
            expansions = self._frontend.expand(items) if items else []
            expansion = "".join(self._frontend.delimited(*pair) for pair in zip(items, expansions, strict=True))
            placeholders = self.source.tokenizer(expansion, add_special_tokens=False)["input_ids"]
            rows.append(torch.cat([words[:2], torch.tensor(placeholders, dtype=torch.long), words[2:]]))

        def media_inputs(numbers: list[int], joined: Tensor) -> dict[str, Tensor]:
            return self._frontend.model_inputs([media[number] for number in numbers], joined)

        return Examples(rows, media_inputs)

    def _is_in_frozen_part(self, name: str) -> bool:
        return self.module_of(name) in self._frozen_modules

    def check(self, config: ConfigContainer) -> list[str]:
        if all(map(self.is_frozen, self.shapes)):
            raise ConfigError("model.freeze leaves nothing to train.")
        idle = sorted(lr_scales_of(config).keys() - self.trainable_parameters.keys())
        if idle:
            raise ConfigError(f"optimizer.lr_scales.{idle[0]} is set, but that part is frozen or absent.")
        return super().check(config)

    def _wrapper(self) -> type[WrappedModel]:
        from bridge.models.vlm.model import ImageTextModel

        return ImageTextModel

    def _is_fixed(self, tower: nn.Module, path: str) -> bool:
        """Whether a tower gives the same features all through a run, and for DPO's reference, so it may be cached."""
        paths = {name for name, _ in tower.named_modules(prefix=path)}
        has_adapters = any(name.startswith(f"{path}.") for name in self.adapter_shapes)
        return paths <= self._frozen_modules and not has_adapters

    def finish(self, network: Network, config: ConfigContainer) -> None:
        from bridge.nn.layers import mark

        super().finish(network, config)
        wrapped: Any = network.module
        model = wrapped.model
        # An adapter goes with its layer.
        wrapped.frozen = tuple(module for path, module in model.named_modules() if self._is_in_frozen_part(path))
        scales = lr_scales_of(config)
        for name, parameter in model.named_parameters():
            mark(parameter, lr_scale=scales.get(self.part_of(name), 1.0))

        skeleton = self.source.skeleton
        towers = {modules[0]: part for part, modules in parts_of(skeleton).items() if part in TOWERS}
        for path, module in skeleton.named_modules():
            if self._cache and module in towers and self._is_fixed(module, path):
                self._cache.watch(towers[module], model.get_submodule(path))
