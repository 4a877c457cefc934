"""Turns a file into the tensors that a tower reads, and into the text that stands for it.

One function does both, so the placeholders cannot disagree with the features.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge.data.attachments import Kind, Media
from bridge.data.media import read_audio
from bridge.data.rows import BadRowError
from bridge.errors import ModelError
from bridge.models.nemotron_omni.config import VIDEO_SETTINGS, MediaDataConfig
from bridge.models.nemotron_omni.geometry import parts_of, patchify
from bridge.models.nemotron_omni.sources import FEATURE_TOKENS, NemotronSource, OmniSource
from bridge.models.nemotron_omni.towers import WHISPER
from bridge.models.vlm.by_size import ExpanderBySize, layout_of
from bridge.models.vlm.frames import FrameSampler
from bridge.models.vlm.processors import has_soundtrack, read_picture, recording_seconds, refusing_failures, settings_of

CHUNK_SECONDS = 30
# What the number of tokens depends on, in a tower's config.
_SHAPING_KEYS = ("model_type", "image_size", "patch_size", "max_source_positions", "subsampling_factor")


@dataclass
class Features:
    """One image, video or recording, ready for its tower."""

    text: str
    """What stands for it in the row: a placeholder for each token, with any delimiters and time labels."""
    patches: Tensor | None = None
    """[frames, patches, values]."""
    size: tuple[int, int] = (0, 0)
    """The height and width of each frame, in pixels."""
    mels: list[Tensor] = field(default_factory=list)
    """[frames, bins] for each chunk of a recording."""
    processed: Any = None
    """The pixels as transformers' model takes them."""


class Frontend:
    """Prepares media for a composed model. A video is a series of pictures, each after a label with its time."""

    adds_bos = False
    reserved: tuple[str, ...] = ()
    _sound_delimiters = ("", "")

    def __init__(self, source: OmniSource, data: MediaDataConfig) -> None:
        self._towers = source.towers
        self._data = data
        picture = FEATURE_TOKENS["vision"]
        self.placeholders = self._placeholders(image=picture, video=picture, audio=FEATURE_TOKENS["audio"])
        self.sampler = FrameSampler(data)
        self._by_size = ExpanderBySize(self.expand, self._layout)

    def _placeholders(self, image: str, video: str, audio: str) -> dict[Kind, str]:
        """The placeholder of each kind of media that the model has a tower for."""
        placeholders: dict[Kind, str] = {}
        if "vision" in self._towers:
            placeholders["image"] = image
            placeholders["video"] = video
        if "audio" in self._towers:
            placeholders["audio"] = audio
        return placeholders

    @property
    def identity(self) -> Any:
        """All that the number of a file's tokens depends on."""
        towers = []
        for tower in self._towers.values():
            sizes = [getattr(tower.config, key, None) for key in _SHAPING_KEYS]
            towers.append([sizes, tower.merge, settings_of(tower.processor)])
        return towers, self._data.model_dump(include=VIDEO_SETTINGS)

    def expand(self, media: list[Media]) -> list[str]:
        """The text that stands for each item in a row."""
        return [self.features(item).text for item in media]

    def expand_by_size(self, media: list[Media]) -> list[str]:
        return [text for item in media for text in self._by_size([item])]

    def _layout(self, size: tuple[int, int]) -> Hashable:
        """The tower takes every picture at one size."""
        return None

    def features(self, item: Media) -> Features:
        """Decodes and processes one file. With `data.video_sound`, a soundtrack follows its video's frames."""
        readers = {"image": self._image, "video": self._video, "audio": self._audio}
        with refusing_failures():
            features = readers[item.kind](item)
            if item.kind == "video" and self._data.video_sound and has_soundtrack(item):
                sound = self._audio(item)
                return replace(features, text=features.text + sound.text, mels=sound.mels)
            return features

    def _pictures(self, pictures: Any, labels: list[str]) -> Features:
        tower = self._towers["vision"]
        pixels = tower.processor(images=pictures, input_data_format="channels_first", return_tensors="pt").pixel_values
        side = tower.config.image_size
        if pixels.shape[-2:] != (side, side):
            raise ModelError(
                f"The vision tower takes {side} x {side} pixels; its processor gives {tuple(pixels.shape[-2:])}."
            )
        patch = tower.config.patch_size
        tokens = self.placeholders["image"] * tower.picture_tokens((side // patch, side // patch))
        text = "".join(label + tokens for label in labels)
        return Features(text, patchify(pixels, patch), size=(side, side), processed=pixels)

    def _image(self, item: Media) -> Features:
        channels_first = np.array(read_picture(item)).transpose(2, 0, 1)
        return self._pictures([channels_first], labels=[""])

    def _video(self, item: Media) -> Features:
        frames, metadata = self.sampler(item)
        return self._pictures(list(frames), [f"[{time:.1f} s]" for time in metadata.timestamps])

    def _audio(self, item: Media) -> Features:
        """Cuts a long recording into equal chunks, so that none is a sliver. No chunk is padded."""
        tower = self._towers["audio"]
        seconds = recording_seconds(item)
        extractor = tower.processor
        rate = extractor.sampling_rate
        tokens = tower.sound_tokens(int(seconds * rate) // extractor.hop_length)
        if tokens > self._data.max_length:
            raise BadRowError(
                f"has a recording of {seconds:,.0f} s, whose {tokens:,} tokens are more than "
                f"data.max_length={self._data.max_length} (raise it, or split the recording)"
            )
        wave = read_audio(item.source(), rate, item.excerpt)
        is_whisper = tower.model_type == WHISPER
        longest = 2 * tower.config.max_source_positions * extractor.hop_length if is_whisper else CHUNK_SECONDS * rate
        mels = []
        for chunk in np.array_split(wave, parts_of(len(wave), longest)):
            mel = extractor(chunk, sampling_rate=rate, padding="longest", truncation=False, return_tensors="pt")
            frames = mel.input_features[0].T if is_whisper else mel.input_features[0]
            mels.append(frames[: len(chunk) // extractor.hop_length])
        count = sum(tower.sound_tokens(len(mel)) for mel in mels)
        opening, closing = self._sound_delimiters
        return Features(opening + self.placeholders["audio"] * count + closing, mels=mels)


class NemotronFrontend(Frontend):
    """Prepares media for Nemotron Omni. Sizes, frame labels and delimiters are those of its processor."""

    adds_bos = True

    def __init__(self, source: NemotronSource, data: MediaDataConfig) -> None:
        super().__init__(source, data)
        processor = source.processor
        self._processor = processor
        self.placeholders = self._placeholders(processor.image_token, processor.video_token, processor.audio_token)
        self._sound_delimiters = (processor.audio_start_token, processor.audio_end_token)
        self._patch = processor.image_processor.patch_size
        self.sampler = FrameSampler(data, processor.video_processor)

    @property
    def identity(self) -> Any:
        return super().identity, settings_of(self._processor.video_processor)

    def _layout(self, size: tuple[int, int]) -> Hashable:
        return layout_of(self._processor, size)

    def _image(self, item: Media) -> Features:
        processed = self._processor.image_processor(images=read_picture(item), return_tensors="pt")
        height, width = (processed.image_grid_hw[0] * self._patch).tolist()
        text = self._processor.replace_image_token(processed, 0)
        return Features(text, processed.pixel_values[None], size=(height, width), processed=processed)

    def _video(self, item: Media) -> Features:
        frames, metadata = self.sampler(item)
        processed = self._processor.video_processor(
            videos=[torch.from_numpy(frames)],
            video_metadata=[metadata],
            do_sample_frames=False,
            input_data_format="channels_first",
            return_metadata=True,
        )
        # Back to frames, the last repeated to fill its tubelet. So a one-frame video is not taken for an image.
        pixels = processed.pixel_values_videos[0].unflatten(1, (-1, 3)).flatten(0, 1)
        text = self._processor.replace_video_token(processed, 0)
        return Features(text, patchify(pixels, self._patch), size=pixels.shape[-2:], processed=processed)


def frontend_of(source: OmniSource, data: MediaDataConfig) -> Frontend:
    return NemotronFrontend(source, data) if isinstance(source, NemotronSource) else Frontend(source, data)
