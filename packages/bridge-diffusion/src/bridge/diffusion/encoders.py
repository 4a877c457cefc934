"""A pipeline's frozen transformers models, each with the tokenizer or processor that feeds it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers

from bridge.diffusion.components import Component
from bridge.errors import ModelError
from bridge.training.runtime import hardware

_T5_CLASSES = {"t5": "T5EncoderModel", "umt5": "UMT5EncoderModel", "mt5": "MT5EncoderModel"}


@dataclass(frozen=True)
class PipelineEncoder:
    """A frozen text or image encoder: its files, its class in transformers, and its folders in a pipeline."""

    model: Component
    preprocessing: Component
    class_name: str
    preprocessor_class: str = "AutoTokenizer"
    model_folder: str = "text_encoder"
    preprocessor_folder: str = "tokenizer"

    @cached_property
    def preprocessor(self) -> Any:
        """The tokenizer, or the image processor."""
        _ = self.model.config  # a tokenizer beside its model may rely on the model's type
        is_for_text = self.preprocessor_folder.startswith("tokenizer")
        with self.preprocessing.loading("the tokenizer" if is_for_text else "the processor"):
            files = self.preprocessing.tokenizer_files if is_for_text else self.preprocessing.processor_files
            kind = getattr(transformers, self.preprocessor_class)
            return kind.from_pretrained(files[0].parent, trust_remote_code=False)

    def load(self, dtype: torch.dtype) -> Any:
        """Loads the model onto this machine's device."""
        kind = getattr(transformers, self.class_name)
        return self.model.load(kind, dtype=dtype).to(hardware.device_type())


def open_t5(model: Component, tokenizer: Component, suffix: str) -> PipelineEncoder:
    """A T5, mT5 or UMT5 encoder. `suffix` ends the names of its folders, as in FLUX's `text_encoder_2`."""
    kind = str(model.config.get("model_type"))
    if kind not in _T5_CLASSES:
        raise ModelError(f"{model.key}: {model} is a {kind} model, not a T5, mT5 or UMT5.")
    return PipelineEncoder(
        model, tokenizer, _T5_CLASSES[kind], "AutoTokenizer", f"text_encoder{suffix}", f"tokenizer{suffix}"
    )
