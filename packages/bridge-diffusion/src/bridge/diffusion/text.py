"""Encodes captions with the frozen text encoders, as diffusers' pipelines do."""

import gc
import hashlib
import html
import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import ftfy
import torch
from safetensors.torch import load, save_file

from bridge.data.cache import cached_index, folder_for
from bridge.data.scan import Findings
from bridge.diffusion.data.examples import Caption
from bridge.diffusion.encoders import PipelineEncoder
from bridge.diffusion.models.family import DiffusionFamily
from bridge.errors import ConfigError

_PROMPTS_FILE = "prompts.safetensors"


class CaptionEncoder(ABC):
    """Turns a text into a `Caption`. The encoders' weights load on first use."""

    def __init__(
        self, encoders: list[PipelineEncoder], kind: type[DiffusionFamily], length: int, dtype: torch.dtype
    ) -> None:
        self.encoders = encoders
        self.kind = kind
        self.length = length
        self.dtype = dtype

    @abstractmethod
    def tokens(self, text: str) -> list[int]:
        """The text's tokens, uncut."""

    @abstractmethod
    def __call__(self, text: str) -> Caption:
        """Encodes the first `length` tokens. Callers count the `tokens` first, so that nothing is cut silently."""

    def remarks(self, text: str) -> list[str]:
        """Notices about what the encoders would lose of this caption."""
        return []

    @cached_property
    def fingerprint(self) -> str:
        described = [encoder.model.fingerprint for encoder in self.encoders]
        return "sha256:" + hashlib.sha256(json.dumps(described).encode()).hexdigest()

    @cached_property
    def _models(self) -> list[Any]:
        return [encoder.load(self.dtype) for encoder in self.encoders]

    def release(self) -> None:
        """Frees the weights, which can be larger than the model being trained."""
        if vars(self).pop("_models", None):
            gc.collect()
            torch.cuda.empty_cache()

    def prompts(self, texts: Sequence[str]) -> list[Caption]:
        """Encodes prompts, and frees the weights afterwards. Refuses a prompt that is too long."""
        for text in texts:
            if text.encode(errors="replace").decode() != text:
                raise ConfigError(f"The prompt {text[:40]!r} is not valid Unicode. Check your terminal's encoding.")
            count = len(self.tokens(text))
            if count > self.length:
                raise ConfigError(
                    f"The prompt {text[:40]!r}... has {count:,} tokens, and model.text_length is {self.length}. "
                    "Shorten it."
                )
        captions = [self(text) for text in texts]
        self.release()
        return captions

    def cached_prompts(self, texts: Sequence[str]) -> list[Caption]:
        """`prompts`, through the cache. One rank loads the encoders, once, and every later start reads a file."""
        if not texts:
            return []

        def write(folder: Path) -> Findings:
            tensors = {}
            for number, caption in enumerate(self.prompts(texts)):
                tensors[f"{number}.text"] = caption.text.clone()
                if caption.pooled is not None:
                    tensors[f"{number}.pooled"] = caption.pooled.clone()
            save_file(tensors, folder / _PROMPTS_FILE)
            return Findings()

        folder = folder_for("prompts", [self.fingerprint, self.length, self.kind.name, str(self.dtype), *texts])
        cached_index(folder, Findings, write)
        stored = load((folder / _PROMPTS_FILE).read_bytes())  # not mapped, or later damage to the file would show
        return [Caption(stored[f"{number}.text"], stored.get(f"{number}.pooled")) for number in range(len(texts))]


class T5Captions(CaptionEncoder):
    """Encodes with any T5, and for FLUX.1 with CLIP as well."""

    def _cleaned(self, text: str) -> str:
        """Wan was trained on captions without wrongly decoded characters, HTML escapes or runs of white space."""
        if not self.kind.masks_text:
            return text
        repaired = ftfy.fix_text(text)
        unescaped = html.unescape(html.unescape(repaired))
        return " ".join(unescaped.split())

    def tokens(self, text: str) -> list[int]:
        return self.encoders[0].preprocessor(self._cleaned(text), verbose=False).input_ids

    def remarks(self, text: str) -> list[str]:
        remarks = []
        if self.encoders[0].preprocessor.unk_token_id in self.tokens(text):
            remarks.append("captions have characters that the T5 does not know")
        if len(self.encoders) > 1:
            clip_tokenizer = self.encoders[1].preprocessor
            if len(clip_tokenizer(text, verbose=False).input_ids) > clip_tokenizer.model_max_length:
                remarks.append("captions are longer than CLIP reads; the T5 reads them whole")
        return remarks

    @torch.no_grad()
    def __call__(self, text: str) -> Caption:
        t5 = self._models[0]
        padding = False if self.kind.masks_text else "max_length"
        tokenizer = self.encoders[0].preprocessor
        ids = tokenizer(self._cleaned(text), padding=padding, max_length=self.length, truncation=True).input_ids
        rows = t5(torch.tensor([ids], device=t5.device)).last_hidden_state[0].cpu()
        if len(self._models) == 1:
            return Caption(rows)
        clip = self._models[1]
        clip_ids = self.encoders[1].preprocessor(text, padding="max_length", truncation=True).input_ids
        pooled = clip(torch.tensor([clip_ids], device=t5.device)).pooler_output[0].cpu()
        return Caption(rows, pooled)


class PipelineCaptions(CaptionEncoder):
    """Encodes with the pipeline's own code, so that its templates and its choice of layers are not repeated here."""

    def _pipeline(self, text_encoder: Any) -> Any:
        """diffusers' pipeline, with only the tokenizer and this text encoder in it."""
        import diffusers

        kind = getattr(diffusers, self.kind.pipeline_class)
        parameters = inspect.signature(kind).parameters
        parts = {name: None for name, parameter in parameters.items() if parameter.default is parameter.empty}
        parts |= {"text_encoder": text_encoder, "tokenizer": self.encoders[0].preprocessor}
        return kind(**parts)

    def tokens(self, text: str) -> list[int]:
        return self.kind.text_tokens(self._pipeline(None), text)

    @torch.no_grad()
    def __call__(self, text: str) -> Caption:
        pipeline = self._pipeline(self._models[0])
        return Caption(self.kind.encode_text(pipeline, text, self.length).cpu())
