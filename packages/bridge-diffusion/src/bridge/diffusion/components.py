"""One part of a diffusers pipeline, in a folder or on the Hub. Files are fetched only when they are asked for."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from bridge.errors import ModelError, UserError, some_of
from bridge.nn.weights import StoredWeights

INDEX_FILE, DIFFUSERS_STEM = "model_index.json", "diffusion_pytorch_model"
_STEMS = (DIFFUSERS_STEM, "model")
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "spiece.model",
    "vocab.json",
    "merges.txt",
)


@dataclass(frozen=True)
class Component:
    source: str
    """A folder or a Hub name."""
    subfolder: str = ""
    revision: str | None = None
    key: str = "model.source"
    """The config key that named it, for messages."""

    def __post_init__(self) -> None:
        path = Path(self.source).expanduser()
        if not path.is_dir() and (path.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.source)):
            raise ModelError(f"{self.key}: {path} is neither a folder nor a Hub name.")

    def __str__(self) -> str:
        return str(Path(self.source, self.subfolder))

    @contextmanager
    def loading(self, what: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # diffusers, transformers and the Hub client each have their own kinds
            reason = " ".join(str(error).split())[:400]
            raise ModelError(f"{self.key}: cannot load {what} of {self}. {reason}") from None

    def file(self, name: str) -> Path | None:
        if (folder := Path(self.source).expanduser()).is_dir():
            return path if (path := folder / self.subfolder / name).is_file() else None
        with self.loading(name):
            found = cached_file(
                self.source,
                name,
                subfolder=self.subfolder,
                revision=self.revision,
                _raise_exceptions_for_missing_entries=False,
            )
        return Path(found) if found else None

    def json(self, name: str) -> dict[str, Any]:
        if (path := self.file(name)) is None:
            raise ModelError(f"{self.key}: {self} has no {name}.")
        with self.loading(name):
            return {**json.loads(path.read_bytes())}

    @cached_property
    def config(self) -> dict[str, Any]:
        config = self.json("config.json")
        if config.get("quantization_config"):
            raise ModelError(f"{self.key}: {self} is quantised. Use the unquantised model.")
        return config

    @cached_property
    def weight_files(self) -> list[Path]:
        """With their index, if they have one."""
        for stem in _STEMS:
            if single := self.file(f"{stem}.safetensors"):
                return [single]
            if index := self.file(f"{stem}.safetensors.index.json"):
                with self.loading(index.name):
                    files = {name: self.file(name) for name in sorted({*self.json(index.name)["weight_map"].values()})}
                if missing := [name for name, path in files.items() if path is None]:
                    raise ModelError(f"{self.key}: {self} lacks {some_of(missing)}.")
                return [index, *filter(None, files.values())]
        raise ModelError(
            f"{self.key}: {self} has no safetensors weights. Bridge reads no pickled ones: convert them with "
            "save_pretrained."
        )

    @cached_property
    def weights(self) -> StoredWeights:
        return StoredWeights(str(self), (path for path in self.weight_files if path.suffix == ".safetensors"))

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
