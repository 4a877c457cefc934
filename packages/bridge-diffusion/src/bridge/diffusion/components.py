"""One part of a diffusers pipeline, in a folder or on the Hub."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from bridge.assembly.files import ModelFiles
from bridge.errors import ModelError, some_of

INDEX_FILE = "model_index.json"
DIFFUSERS_STEM = "diffusion_pytorch_model"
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
    """The files of one part of a pipeline, such as its `vae` or its `tokenizer`."""

    stems: ClassVar[tuple[str, ...]] = (DIFFUSERS_STEM, "model")

    def _existing_files(self, names: Iterable[str]) -> list[Path]:
        paths = [self.file(name) for name in names]
        return [path for path in paths if path is not None]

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
        _ = self.config  # refuses a quantised model before its weights are downloaded
        return [*self._existing_files(["config.json"]), *self.weight_files]

    @cached_property
    def tokenizer_files(self) -> list[Path]:
        files = self._existing_files(_TOKENIZER_FILES)
        has_vocabulary = any(path.name in ("tokenizer.json", "spiece.model", "vocab.json") for path in files)
        if not has_vocabulary:
            raise ModelError(f"{self.key}: {self} has no tokenizer.json. Save the tokenizer there.")
        return files

    @cached_property
    def processor_files(self) -> list[Path]:
        files = self._existing_files(_PROCESSOR_FILES)
        if not files:
            raise ModelError(f"{self.key}: {self} has no {_PROCESSOR_FILES[0]}. Save the image processor there.")
        return files

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the config and the weights. Keys such as `_diffusers_version` are left out."""
        settings = {key: value for key, value in self.config.items() if not key.startswith("_")}
        described = json.dumps([settings, self.weights.fingerprint], sort_keys=True)
        return "sha256:" + hashlib.sha256(described.encode()).hexdigest()

    def load(self, kind: Any, **options: Any) -> Any:
        """Loads the part as a frozen model of class `kind`. The caller chooses it, so no file decides what runs."""
        _ = self.weights  # for its messages about missing and damaged files
        with self.loading("the weights"):
            folder = self.model_files[0].parent
            model, report = kind.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
        missing = sorted(report["missing_keys"])
        if missing:
            raise ModelError(f"{self.key}: {self} lacks weights that its config calls for: {some_of(missing)}.")
        return model.eval().requires_grad_(False)
