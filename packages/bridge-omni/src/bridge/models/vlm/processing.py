"""Asks a model's own processor what media become, while Bridge keeps the words and their labels.

The processor sees only placeholders with a separator between them. So it cannot mistake a user's text
for a token, and the same way of finding replies serves every model.
"""

import math
import re
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import count, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge.data.attachments import Kind, Media
from bridge.data.chat.sources import chat_template_source
from bridge.data.encoder import Sequence
from bridge.data.media import MAX_DECODED_BYTES, Excerpt, image_size, read_audio
from bridge.data.rows import BadRowError
from bridge.errors import ConfigError, ModelError
from bridge.models.vlm.by_size import ExpanderBySize, layout_of
from bridge.models.vlm.config import VIDEO_SETTINGS, MediaDataConfig
from bridge.models.vlm.frames import FrameSampler
from bridge.models.vlm.processors import (
    MOST_PICTURE_PIXELS,
    has_soundtrack,
    read_picture,
    recording_seconds,
    refusing_failures,
    settings_of,
    side_multiple,
)

_PARTS: dict[Kind, str] = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
_MEDIA_TOKEN = re.compile(r"(image|video|audio|vision|bo[ia]|eo[ia])(_\w+)?_token")
_SECONDS_PER_GRID = "video_second_per_grid"
_TEXT_INPUTS = ("input_ids", "attention_mask")
# A tokenizer keeps its padding as a setting, which may not change while another thread uses it.
_PADDING = threading.Lock()


def _placeholders(processor: Any, template: str) -> dict[Kind, str]:
    """The placeholder of each kind of media that the processor takes."""
    found: dict[Kind, str] = {}
    for kind, part in _PARTS.items():
        token = getattr(processor, f"{kind}_token", None)
        if token and getattr(processor, part, None):
            found[kind] = str(token)
    if "video" in found:
        # Some processors drop the delimiters that their template puts around a video, so they must see them.
        opening = getattr(processor, "vision_start_token", "")
        closing = getattr(processor, "vision_end_token", "")
        delimited = f"{opening}{found['video']}{closing}"
        if delimited in template:
            found["video"] = delimited
    return found


class ProcessorFrontend:
    """Prepares media with a model's own processor: the text that stands for them, and the tensors that go with it."""

    adds_bos = True

    def __init__(self, processor: Any, data: MediaDataConfig) -> None:
        self.processor = processor
        self._tokenizer = processor.tokenizer
        self._data = data
        self.placeholders = _placeholders(processor, chat_template_source(self._tokenizer, data))
        if not self.placeholders or self._tokenizer.eos_token is None:
            raise ModelError(f"{type(processor).__name__} names no media token or no EOS token, so vlm cannot use it.")
        named = vars(processor) | self._tokenizer.special_tokens_map
        media_tokens = {str(text) for name, text in named.items() if _MEDIA_TOKEN.fullmatch(name) and text}
        self.reserved = tuple(sorted(media_tokens))
        if data.video_sound and not hasattr(processor, "load_audio_from_video"):
            raise ConfigError(f"data.video_sound: {type(processor).__name__} does not take a video with its sound.")
        videos = getattr(processor, "video_processor", None)
        self.sampler = FrameSampler(data, videos, side_multiple(videos))
        added = self._tokenizer.get_added_vocab()
        self._added_tokens = torch.tensor(list(added.values()))
        self._image_tokens = [token for text, token in added.items() if text == self.placeholders.get("image")]
        multiple = side_multiple(getattr(processor, "image_processor", None))
        self._by_size = ExpanderBySize(self.expand, partial(layout_of, processor), multiple)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token

    @property
    def identity(self) -> Any:
        """All that the number of a file's tokens depends on."""
        parts = (getattr(self.processor, name, None) for name in _PARTS.values())
        return settings_of(self.processor, *parts), self._data.model_dump(include=VIDEO_SETTINGS)

    def _picture(self, item: Media) -> Any:
        return read_picture(item, side_multiple(self.processor.image_processor))

    def _wave(self, item: Media) -> Any:
        return read_audio(item.source(), self.processor.feature_extractor.sampling_rate, item.excerpt)

    def _heard(self, items: list[Media]) -> list[Media]:
        """The recordings, and the videos whose soundtrack is used."""
        videos = [item for item in items if item.kind == "video"] if self._data.video_sound else []
        sounding = list(filter(has_soundtrack, videos))
        if 0 < len(sounding) < len(videos):
            raise BadRowError("has videos both with and without sound, which this model cannot take together")
        return [item for item in items if item.kind == "audio" or item in sounding]

    def _arguments(self, rows: list[list[Media]]) -> dict[str, Any]:
        """The decoded media of some rows, as the processor's keyword arguments."""
        items = [item for row in rows for item in row]
        arguments: dict[str, Any] = {}
        if any(item.kind == "image" for item in items):
            arguments["images"] = [[self._picture(item) for item in row if item.kind == "image"] for row in rows]
        videos = [self.sampler(item) for item in items if item.kind == "video"]
        if videos:
            frames, metadata = zip(*videos, strict=True)
            arguments |= {"videos": list(frames), "video_metadata": list(metadata), "do_sample_frames": False}
        heard = self._heard(items)
        if heard:
            arguments["audio"] = [self._wave(item) for item in heard]
            arguments["sampling_rate"] = self.processor.feature_extractor.sampling_rate
        if any(item.kind == "video" for item in heard):
            numbers = count()
            arguments["audio_from_video_indices"] = [next(numbers) if item.kind == "video" else None for item in heard]
            # By this one rate, the processor lines the frames of all videos up with their sound.
            rates = [metadata.sampled_fps for _, metadata in videos]
            if not math.isclose(min(rates), max(rates), rel_tol=0.02):
                raise BadRowError(
                    f"has videos with sound that are seen at {min(rates):.3g} and {max(rates):.3g} frames a second, "
                    "and this model takes one rate for a row. Give them one fps, and raise data.video_max_frames"
                )
            arguments |= {"load_audio_from_video": True, "fps": rates[0]}
        return arguments

    def _process(self, rows: list[list[Media]], padding: bool) -> Mapping[str, Any]:
        """Runs the processor on texts that hold only the rows' placeholders, between separators."""
        separator = self._tokenizer.eos_token
        texts = [separator.join(["", *(self.placeholders[item.kind] for item in row), ""]) for row in rows]
        arguments = self._arguments(rows)
        # Given to every part, `padding` would reach the feature extractor too.
        text_options = {"add_special_tokens": False, "padding": padding}
        with refusing_failures():
            outputs = dict(self.processor(text=texts, **arguments, text_kwargs=text_options, return_tensors="pt"))
        if _SECONDS_PER_GRID in outputs and "fps" not in arguments:  # the processor has assumed two frames a second
            frames_per_grid = self.processor.video_processor.temporal_patch_size
            seconds = [frames_per_grid / metadata.sampled_fps for metadata in arguments["video_metadata"]]
            outputs[_SECONDS_PER_GRID] = torch.tensor(seconds)
        if "load_audio_from_video" in arguments:
            outputs["use_audio_in_video"] = True
        return outputs

    def _require_whole(self, item: Media) -> None:
        """Refuses a recording that would be cut to the window of Whisper's feature extractor.

        Some processors divide it first. That shows in its getting more tokens than its opening alone.
        """
        seconds = recording_seconds(item)
        window = getattr(self.processor.feature_extractor, "chunk_length", None)
        if not window or seconds <= window:
            return
        whole = Media("audio", item.location, item.excerpt)
        opening = replace(whole, excerpt=Excerpt(item.excerpt.start, item.excerpt.start + window))
        lengths = {self._process([[part]], padding=False)["input_ids"].numel() for part in (whole, opening)}
        if len(lengths) == 1:
            raise BadRowError(
                f"has a recording of {seconds:,.1f} s, and this model hears {window} s at most. "
                "Give it an offset and a duration"
            )

    def expand(self, media: list[Media]) -> list[str]:
        """The text that stands for each item in a row."""
        sizes = [image_size(item.source()) for item in media if item.kind == "image"]
        pixels = sum(min(math.prod(size), MOST_PICTURE_PIXELS) for size in sizes)
        if 3 * pixels > MAX_DECODED_BYTES:
            raise BadRowError(f"has images that would decode to more than the limit of {MAX_DECODED_BYTES >> 30} GiB")
        for item in self._heard(media):
            self._require_whole(item)
        ids = self._process([media], padding=False)["input_ids"][0].numpy()
        separators = np.flatnonzero(ids == self._tokenizer.eos_token_id)
        if len(separators) != len(media) + 1:
            raise ModelError(f"{type(self.processor).__name__} rewrites the text around media, so vlm cannot use it.")
        decode = self._tokenizer.backend_tokenizer.decode
        between = [ids[start + 1 : end].tolist() for start, end in pairwise(separators)]
        return [decode(expansion, skip_special_tokens=False) for expansion in between]

    def expand_by_size(self, media: list[Media]) -> list[str]:
        return self._by_size(media)

    def delimited(self, item: Media, expansion: str) -> str:
        """An expansion between the tokens that a chat template would put around it. Some models find media by those."""
        sense = "audio" if item.kind == "audio" else "vision"
        opening = getattr(self.processor, f"{sense}_bos_token", "")
        closing = getattr(self.processor, f"{sense}_eos_token", "")
        return f"{opening}{expansion}{closing}"

    def _require_same_tokens(self, processed: Tensor, indexed: Tensor) -> None:
        """The index relies on the processor's count of a picture's tokens, which is other code than its processing."""
        separators = {self._tokenizer.eos_token_id, self._tokenizer.pad_token_id}
        given = Counter(processed[torch.isin(processed, self._added_tokens)].tolist())
        expected = Counter(indexed[torch.isin(indexed, self._added_tokens)].tolist())
        lacking = any(given[token] > expected[token] for token in given.keys() - separators)
        if lacking or any(0 < given[token] < expected[token] for token in self._image_tokens):
            raise BadRowError("has media for which the processor gives other tokens than it did for their size")

    def model_inputs(self, rows: list[list[Media]], tokens: Tensor, are_indexed: bool = False) -> dict[str, Tensor]:
        """The model's arguments other than `tokens`, for the media of `rows`.

        `tokens` has a line for each row, or one line in which all of them are packed.
        """
        is_packed = len(tokens) < len(rows)
        if is_packed:
            rows = [media for media in rows if media] or [[]]
        if not any(rows) and "image" not in self.placeholders:
            return {}
        with _PADDING:
            outputs = self._process(rows, padding=len(rows) > 1)
        ids = outputs["input_ids"]
        if are_indexed:
            self._require_same_tokens(ids, tokens)
        inputs = {}
        for name, value in outputs.items():
            if name.endswith("token_type_ids"):  # they tell features from words, so each follows from its token
                type_of_token = value.new_zeros(max(int(ids.max()), int(tokens.max())) + 1)
                type_of_token[ids] = value
                inputs[name] = type_of_token[tokens]
            elif name == "cross_attention_mask":
                raise ModelError("This model reaches its images by cross attention, which vlm does not support.")
            elif name not in _TEXT_INPUTS:
                inputs[name] = torch.as_tensor(value)
        return inputs

    def row_inputs(self, sequence: Sequence, model: Any) -> dict[str, Tensor]:
        """`model_inputs` for one sequence, on the model's device and in its type."""
        tokens = torch.from_numpy(sequence.tokens).long()[None]
        inputs = self.model_inputs([[span.media for span in sequence.media]], tokens)
        return {
            name: value.to(model.device, model.dtype if value.is_floating_point() else value.dtype)
            for name, value in inputs.items()
        }
