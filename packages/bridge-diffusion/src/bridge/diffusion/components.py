"""One part of a diffusers pipeline, in a folder or on the Hub."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from bridge.assembly.files import ModelFiles
from bridge.errors import ModelError, some_of

INDEX_FILE, DIFFUSERS_STEM = "model_index.json", "diffusion_pytorch_model"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "spiece.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    *_PROCESSOR_FILES,
)


@dataclass(frozen=True)
class Component(ModelFiles):
    stems: ClassVar[tuple[str, ...]] = (DIFFUSERS_STEM, "model")

    @cached_property
    def config(self) -> dict[str, Any]:
        config = self.json("config.json")
        is_transformer = self.subfolder.startswith("transformer")  # Bridge reads those weights itself
        if config.get("quantization_config") and not is_transformer:
            raise ModelError(f"{self.key}: {self} is quantised. Use the unquantised model.")
        return config

    @cached_property
    def model_files(self) -> list[Path]:
        """The config and the weights, all in one folder."""
        _ = self.config
        return [*filter(None, [self.file("config.json")]), *self.weight_files]

    @cached_property
    def tokenizer_files(self) -> list[Path]:
        files = list(filter(None, map(self.file, _TOKENIZER_FILES)))
        if not {path.name for path in files} & {"tokenizer.json", "spiece.model", "vocab.json"}:
            raise ModelError(f"{self.key}: {self} has no tokenizer.json. Save the tokenizer there.")
        return files

    @cached_property
    def processor_files(self) -> list[Path]:
        files = list(filter(None, map(self.file, _PROCESSOR_FILES)))
        if not files:
            raise ModelError(f"{self.key}: {self} has no {_PROCESSOR_FILES[0]}. Save the image processor there.")
        return files

    @cached_property
    def fingerprint(self) -> str:
        settings = {key: value for key, value in self.config.items() if not key.startswith("_")}
        described = json.dumps([settings, self.weights.fingerprint], sort_keys=True)
        return "sha256:" + hashlib.sha256(described.encode()).hexdigest()

    def load(self, kind: Any, **options: Any) -> Any:
        """A frozen model of a class that Bridge chose, so that no file decides which code runs."""
        _ = self.weights  # for its messages about missing and damaged files
        with self.loading("the weights"):
            folder = self.model_files[0].parent
            model, report = kind.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise ModelError(f"{self.key}: {self} lacks weights that its config calls for: {some_of(missing)}.")
        return model.eval().requires_grad_(False)
