"""The model in plain transformers, one row at a time: to sample from it, and as the reference for `bridge verify`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.data.attachments import Kind, Media
from bridge.data.encoder import Sequence
from bridge.errors import ModelError, some_of
from bridge.models.nemotron_omni.frontend import Features, Frontend
from bridge.models.nemotron_omni.geometry import pixel_shuffle, stack_frames
from bridge.models.nemotron_omni.sources import NemotronSource, OmniSource
from bridge.models.nemotron_omni.towers import PROJECTOR_EPS, WHISPER, Tower
from bridge.nn.pieces import whole


def _with_empty_frame(mel: Tensor) -> tuple[Tensor, Tensor]:
    """A batch of one clip and its mask, with the empty last frame that Parakeet's feature extractor would add."""
    padded = F.pad(mel, (0, 0, 0, 1))
    is_real = torch.arange(len(padded), device=mel.device) < len(mel)
    return padded[None], is_real[None]


class PlainModel(ABC):
    """transformers' language model, with towers that turn media into its input embeddings."""

    language_model: Any

    def __init__(self, source: OmniSource, frontend: Frontend) -> None:
        self._towers = source.towers
        self._frontend = frontend

    @abstractmethod
    def _pictures(self, kind: Kind, features: Features) -> Tensor:
        """The embeddings of an image or a video, as [tokens, width]."""

    @abstractmethod
    def _clip(self, mel: Tensor) -> Tensor:
        """The embeddings of one chunk of a recording, as [tokens, width]."""

    @torch.no_grad()
    def _features(self, item: Media) -> Tensor:
        features = self._frontend.features(item)
        model = self.language_model
        clips = [self._clip(mel.to(model.device, model.dtype)) for mel in features.mels]
        pictures = [] if features.patches is None else [self._pictures(item.kind, features)]
        return torch.cat(pictures + clips)

    @contextmanager
    def perceiving(self, sequence: Sequence) -> Iterator[Sequence]:
        """Yields the sequence with 0 for each placeholder. Meanwhile the language model embeds those as the media.

        It works through a hook, since not every model's `generate` takes embeddings.
        """
        is_feature = np.isin(sequence.tokens, [tower.token for tower in self._towers.values()])
        places = torch.from_numpy(np.flatnonzero(is_feature)).to(self.language_model.device)
        features = [self._features(span.media) for span in sequence.media]

        def insert(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
            is_prompt = embedded.shape[1] >= len(sequence)  # and not a later step of generation
            if not (features and is_prompt):
                return embedded
            return embedded.index_copy(1, places, torch.cat(features)[None])

        with self.language_model.get_input_embeddings().register_forward_hook(insert):
            yield replace(sequence, tokens=np.where(is_feature, 0, sequence.tokens))


class _PlainNemotron(PlainModel):
    """Nemotron Omni. Features are inserted here, as its own forward cannot take an image and a video together."""

    def __init__(self, source: NemotronSource, frontend: Frontend, dtype: torch.dtype, device: str) -> None:
        super().__init__(source, frontend)
        self._model = source.whole.load_in_transformers(dtype).to(device).eval()
        self.language_model = self._model.language_model
        self.language_model.generation_config = self._model.generation_config

    def _pictures(self, kind: Kind, features: Features) -> Tensor:
        processed = features.processed
        model = self._model
        if kind == "video":
            pixels = processed.pixel_values_videos.to(model.device, model.dtype)
            return model.get_video_features(pixels).pooler_output[0]
        patches = processed.pixel_values.to(model.device, model.dtype)
        return model.get_image_features(patches, processed.image_grid_hw.to(model.device)).pooler_output[0]

    def _clip(self, mel: Tensor) -> Tensor:
        return self._model.get_audio_features(*_with_empty_frame(mel)).pooler_output


def _load_tower(tower: Tower, dtype: torch.dtype) -> Any:
    model = tower.model_class._from_config(tower.config, dtype=dtype)
    report = model.load_state_dict({name: tower.weights.tensor(name) for name in tower.weights.shapes}, strict=False)
    if report.missing_keys:
        raise ModelError(
            f"{tower.weights.name} lacks weights that its config calls for: {some_of(report.missing_keys)}."
        )
    return model.eval()


class _PlainComposition(PlainModel):
    """A decoder and towers from several places, each in its own class."""

    def __init__(self, source: OmniSource, frontend: Frontend, dtype: torch.dtype, device: str, seed: int) -> None:
        super().__init__(source, frontend)
        self.language_model = source.decoder.load_in_transformers(dtype, seed).to(device).eval()
        self._encoders = {sense: _load_tower(tower, dtype).to(device) for sense, tower in source.towers.items()}
        self._projectors: dict[int, list[Tensor]] = {}
        for tower in source.towers.values():
            weights = tower.projector_weights(seed)
            pieces = [whole(name, shape) for name, shape in tower.projector_shapes.items()]
            self._projectors[tower.token] = [weights.read(piece).to(device, dtype) for piece in pieces]

    def _project(self, tower: Tower, features: Tensor) -> Tensor:
        scale, first, second = self._projectors[tower.token]
        normed = F.rms_norm(features, scale.shape, scale, PROJECTOR_EPS)
        hidden = F.relu(normed @ first.T).square()
        return hidden @ second.T

    def _pictures(self, kind: Kind, features: Features) -> Tensor:
        tower = self._towers["vision"]
        encoder = self._encoders["vision"]
        frames = encoder(pixel_values=features.processed.to(encoder.device, encoder.dtype)).last_hidden_state
        side = tower.config.image_size // tower.config.patch_size
        without_class_tokens = frames[:, -(side**2) :]
        merged = [pixel_shuffle(frame, (side, side), tower.merge) for frame in without_class_tokens]
        return self._project(tower, torch.cat(merged))

    def _clip(self, mel: Tensor) -> Tensor:
        tower = self._towers["audio"]
        encoder = self._encoders["audio"]
        if tower.model_type == WHISPER:  # through its layers, since its forward takes 30 seconds and nothing else
            hidden = F.gelu(encoder.conv1(mel.T[None]))
            hidden = F.gelu(encoder.conv2(hidden)).mT
            hidden = hidden + encoder.embed_positions.weight[: hidden.shape[1]]
            for layer in encoder.layers:
                hidden = layer(hidden, None)
            hidden = encoder.layer_norm(hidden)
        else:
            hidden = encoder(*_with_empty_frame(mel)).last_hidden_state
        return self._project(tower, stack_frames(hidden[0], tower.merge))


def load_plainly(source: OmniSource, frontend: Frontend, dtype: torch.dtype, device: str, seed: int) -> PlainModel:
    """Loads the whole model in transformers' classes. `seed` decides the weights of a new projector."""
    if isinstance(source, NemotronSource):
        return _PlainNemotron(source, frontend, dtype, device)
    return _PlainComposition(source, frontend, dtype, device, seed)
