"""Captions through the frozen text encoders, as diffusers' pipelines take them."""

import gc
import hashlib
import html
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load, save_file

from bridge.data.cache import cached_index, folder_for
from bridge.data.scan import Findings
from bridge.diffusion.components import Component
from bridge.diffusion.data.examples import Caption
from bridge.errors import ConfigError, ModelError
from bridge.training.runtime import hardware

_PROMPTS_FILE = "prompts.safetensors"
_CLASSES = {
    "t5": "T5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "mt5": "MT5EncoderModel",
    "clip_text_model": "CLIPTextModel",
}


@dataclass(frozen=True)
class TextModel:
    model: Component
    vocabulary: Component
    suffix: str
    """What follows `text_encoder` and `tokenizer` in the names of its folders in a pipeline."""

    @property
    def class_name(self) -> str:
        if (kind := str(self.model.config.get("model_type"))) not in _CLASSES:
            raise ModelError(f"{self.model.key}: {self.model} is a {kind} model, not a T5, mT5 or UMT5.")
        return _CLASSES[kind]

    @property
    def width(self) -> int:
        _ = self.class_name
        with self.model.loading("the T5's d_model"):
            return self.model.config["d_model"]

    @cached_property
    def tokenizer(self) -> Any:
        _ = self.model.config  # a tokenizer beside its model may rely on the model's type
        with self.vocabulary.loading("the tokenizer"):
            folder = self.vocabulary.tokenizer_files[0].parent
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def load(self, dtype: torch.dtype) -> Any:
        return self.model.load(getattr(transformers, self.class_name), dtype=dtype).to(hardware.device_type())


@dataclass
class CaptionEncoder:
    """The weights load on first use."""

    t5: TextModel
    clip: TextModel | None
    length: int
    masks_padding: bool
    dtype: torch.dtype

    @cached_property
    def fingerprint(self) -> str:
        described = [part.model.fingerprint for part in (self.t5, self.clip) if part]
        return "sha256:" + hashlib.sha256(json.dumps(described).encode()).hexdigest()

    @cached_property
    def _models(self) -> list[Any]:
        return [part.load(self.dtype) for part in (self.t5, self.clip) if part]

    def release(self) -> None:
        """Frees the weights, which can be larger than the model being trained."""
        if vars(self).pop("_models", None):
            gc.collect()
            torch.cuda.empty_cache()

    def _cleaned(self, text: str) -> str:
        """Wan was trained on captions without HTML escapes or runs of white space."""
        return " ".join(html.unescape(html.unescape(text)).split()) if self.masks_padding else text

    def tokens(self, text: str) -> list[int]:
        return self.t5.tokenizer(self._cleaned(text), verbose=False).input_ids

    def is_cut_by_clip(self, text: str) -> bool:
        tokenizer = self.clip.tokenizer if self.clip else None
        return tokenizer is not None and len(tokenizer(text, verbose=False).input_ids) > tokenizer.model_max_length

    @torch.no_grad()
    def __call__(self, text: str) -> Caption:
        """Cuts the text to `length` tokens. Callers count its `tokens` first."""
        t5, *clip = self._models
        padding = False if self.masks_padding else "max_length"
        ids = self.t5.tokenizer(self._cleaned(text), padding=padding, max_length=self.length, truncation=True).input_ids
        rows = t5(torch.tensor([ids], device=t5.device)).last_hidden_state[0].cpu()
        if self.clip is None:
            return Caption(rows)
        ids = self.clip.tokenizer(text, padding="max_length", truncation=True).input_ids
        return Caption(rows, clip[0](torch.tensor([ids], device=t5.device)).pooler_output[0].cpu())

    def prompts(self, texts: Sequence[str]) -> list[Caption]:
        """Refuses one that is too long, and frees the weights afterwards."""
        for text in texts:
            if text.encode(errors="replace").decode() != text:
                raise ConfigError(f"The prompt {text[:40]!r} is not valid Unicode. Check your terminal's encoding.")
            if (count := len(self.tokens(text))) > self.length:
                raise ConfigError(
                    f"The prompt {text[:40]!r}... has {count:,} tokens, and model.text_length is {self.length}. "
                    "Shorten it."
                )
        captions = list(map(self, texts))
        self.release()
        return captions

    def cached_prompts(self, texts: Sequence[str]) -> list[Caption]:
        """For a run's few fixed prompts: one rank loads the encoders, once, and every later start reads a file."""
        if not texts:
            return []

        def write(folder: Path) -> Findings:
            captions = enumerate(self.prompts(texts))
            parts = {f"{n}.{k}": t.clone() for n, c in captions for k, t in vars(c).items() if t is not None}
            save_file(parts, folder / _PROMPTS_FILE)
            return Findings()

        folder = folder_for("prompts", [self.fingerprint, self.length, self.masks_padding, str(self.dtype), *texts])
        cached_index(folder, Findings, write)
        stored = load((folder / _PROMPTS_FILE).read_bytes())  # not mapped, or later damage to the file would show
        return [Caption(stored[f"{n}.text"], stored.get(f"{n}.pooled")) for n in range(len(texts))]
