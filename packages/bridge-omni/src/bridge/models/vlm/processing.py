"""Asks a model's own processor what media become, while Bridge keeps the words and their labels.

The processor sees only placeholders with a separator between them. So it cannot mistake a user's text
for a token, and the same way of finding replies serves every model.
"""

import math
import threading
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge.data.attachments import Kind, Media
from bridge.data.chat.sources import chat_template_source
from bridge.data.encoder import Sequence
from bridge.data.media import MAX_DECODED_BYTES, image_size
from bridge.data.rows import BadRowError
from bridge.errors import ModelError
from bridge.models.vlm.config import VIDEO_SETTINGS, MediaDataConfig
from bridge.models.vlm.processors import read_picture, refusing_failures, sample_video, settings_of

_TEXT_INPUTS = ("input_ids", "attention_mask")
# A tokenizer keeps its padding as a setting, which may not change while another thread uses it.
_PADDING = threading.Lock()


class ProcessorFrontend:
    adds_bos = True

    def __init__(self, processor: Any, data: MediaDataConfig) -> None:
        self._processor, self._tokenizer, self._data = processor, processor.tokenizer, data
        if not getattr(processor, "image_token", None) or self._tokenizer.eos_token is None:
            raise ModelError(f"{type(processor).__name__} names no image_token or no EOS token, so vlm cannot use it.")
        self.placeholders: dict[Kind, str] = {"image": str(processor.image_token)}
        if getattr(processor, "video_processor", None) and getattr(processor, "video_token", None):
            # Some processors drop the delimiters that their template puts around a video, so they must see them.
            opening, closing = (getattr(processor, f"vision_{side}_token", "") for side in ("start", "end"))
            delimited = f"{opening}{processor.video_token}{closing}"
            is_delimited = delimited in chat_template_source(self._tokenizer, data)
            self.placeholders["video"] = delimited if is_delimited else str(processor.video_token)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token

    @property
    def identity(self) -> Any:
        parts = (getattr(self._processor, name, None) for name in ("image_processor", "video_processor"))
        return settings_of(self._processor, *parts), self._data.model_dump(include=VIDEO_SETTINGS)

    def _process(self, rows: list[list[Media]], padding: bool) -> Mapping[str, Any]:
        separator, arguments = self._tokenizer.eos_token, dict[str, Any]()
        texts = [separator.join(["", *(self.placeholders[item.kind] for item in row), ""]) for row in rows]
        if any(images := [[read_picture(item.source()) for item in row if item.kind == "image"] for row in rows]):
            arguments["images"] = images
        if videos := [sample_video(item.source(), self._data) for row in rows for item in row if item.kind == "video"]:
            frames, metadata = zip(*videos, strict=True)
            arguments |= {"videos": list(frames), "video_metadata": list(metadata), "do_sample_frames": False}
        with refusing_failures():
            return self._processor(
                text=texts, **arguments, add_special_tokens=False, padding=padding, return_tensors="pt"
            )

    def expand(self, media: list[Media]) -> list[str]:
        pixels = sum(math.prod(image_size(item.source())) for item in media if item.kind == "image")
        if 3 * pixels > MAX_DECODED_BYTES:
            raise BadRowError(f"has images that would decode to more than the limit of {MAX_DECODED_BYTES >> 30} GiB")
        ids = self._process([media], padding=False)["input_ids"][0].numpy()
        separators = np.flatnonzero(ids == self._tokenizer.eos_token_id)
        if len(separators) != len(media) + 1:
            raise ModelError(f"{type(self._processor).__name__} rewrites the text around media, so vlm cannot use it.")
        decode = self._tokenizer.backend_tokenizer.decode
        return [decode(ids[a + 1 : b].tolist(), skip_special_tokens=False) for a, b in pairwise(separators)]

    def model_inputs(self, rows: list[list[Media]], tokens: Tensor) -> dict[str, Tensor]:
        """The model's arguments beside `tokens`, which hold the expansions of `rows`: a line each, or all in one."""
        if len(tokens) < len(rows):
            rows = [media for media in rows if media] or [[]]
        with _PADDING:
            outputs = self._process(rows, padding=len(rows) > 1)
        ids, inputs = outputs["input_ids"], {}
        for name, value in outputs.items():
            if name.endswith("token_type_ids"):  # they tell features from words, so each follows from its token
                types = value.new_zeros(max(int(ids.max()), int(tokens.max())) + 1)
                inputs[name] = types.index_put((ids,), value)[tokens]
            elif name == "cross_attention_mask":
                raise ModelError("This model reaches its images by cross attention, which vlm does not support.")
            elif name not in _TEXT_INPUTS:
                inputs[name] = torch.as_tensor(value)
        return inputs

    def row_inputs(self, sequence: Sequence, model: Any) -> dict[str, Tensor]:
        """The same for one sequence, on the model's device and in its type."""
        tokens = torch.from_numpy(sequence.tokens).long()[None]
        inputs = self.model_inputs([[span.media for span in sequence.media]], tokens)
        return {
            name: t.to(model.device, model.dtype if t.is_floating_point() else t.dtype) for name, t in inputs.items()
        }
