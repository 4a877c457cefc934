"""A model's files, in a folder or on the Hub. Each is fetched only when it is asked for."""

import json
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from transformers.utils import cached_file

from bridge.assembly.quantised_sources import Dequantised, method_of
from bridge.errors import ModelError, UserError, some_of
from bridge.nn.weights import StoredWeights
from bridge.settings import user_path


def folder_hint(source: str) -> str:
    """A sentence to add if `source` is no folder. A mistyped `models/mine` is also a Hub name, and fails as one."""
    folder = user_path(source).absolute()
    return "" if folder.is_dir() else f" There is no folder {folder}, so that was taken for a Hub name."


def why_not_loaded(error: Exception, source: str | None) -> str:
    """A library's reason, on one line. `source` is the folder or Hub name that it was given, if any."""
    reason = " ".join(str(error).split())[:400]
    hint = folder_hint(source) if source and isinstance(error, OSError) else ""
    return f"{hint} {reason}".strip()


@contextmanager
def loading(key: str, what: str, place: "str | ModelFiles", may_have_code: bool = False) -> Iterator[None]:
    """Turns a library's failure into one message. `may_have_code` says that `model.trust_remote_code` applies."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # transformers, diffusers, the Hub client and the tokenizers each have their own kinds
        if may_have_code and "trust_remote_code" in str(error):
            raise ModelError(
                f"{place} needs its own Python code to run. If you trust it, set model.trust_remote_code=true "
                "(--trust-remote-code for export and generate)."
            ) from None
        source = place.source if isinstance(place, ModelFiles) else place
        raise ModelError(f"{key}: cannot load {what} of {place}. {why_not_loaded(error, source)}") from None


@dataclass(frozen=True)
class ModelFiles:
    stems: ClassVar[tuple[str, ...]] = ("model",)
    """What the files of weights may be named."""
    source: str
    """A folder or a Hub name."""
    subfolder: str = ""
    revision: str | None = None
    key: str = "model.source"
    """The config key that named it, for messages."""

    def __post_init__(self) -> None:
        path = user_path(self.source)
        if not path.is_dir() and (path.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.source)):
            raise ModelError(f"{self.key}: {path} is neither a folder nor a Hub name.")

    def __str__(self) -> str:
        return str(Path(self.source, self.subfolder))

    def loading(self, what: str) -> AbstractContextManager[None]:
        return loading(self.key, what, self)

    def file(self, name: str) -> Path | None:
        folder = user_path(self.source)
        if folder.is_dir():
            path = folder / self.subfolder / name
            return path if path.is_file() else None
        with self.loading(name):
            if name not in self._fetched:
                found = cached_file(
                    self.source,
                    name,
                    subfolder=self.subfolder,
                    revision=self.revision,
                    _raise_exceptions_for_missing_entries=False,
                )
                self._fetched[name] = Path(found) if found else None
        return self._fetched[name]

    @cached_property
    def _fetched(self) -> dict[str, Path | None]:
        """Each look-up asks the Hub, even for a file that is in the cache."""
        return {}

    def json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        if path is None:
            raise ModelError(f"{self.key}: {self} has no {name}.{folder_hint(self.source)}")
        with self.loading(name):
            return {**json.loads(path.read_bytes())}

    @cached_property
    def weight_files(self) -> list[Path]:
        """With their index, if they have one."""
        for stem in self.stems:
            single = self.file(f"{stem}.safetensors")
            if single:
                return [single]
            index = self.file(f"{stem}.safetensors.index.json")
            if index:
                with self.loading(index.name):
                    files = {name: self.file(name) for name in sorted({*self.json(index.name)["weight_map"].values()})}
                missing = [name for name, path in files.items() if path is None]
                if missing:
                    raise ModelError(f"{self.key}: {self} lacks {some_of(missing)}.")
                return [index, *filter(None, files.values())]
        remedy = ", or set model.init=random" if self.key == "model.source" and not self.subfolder else ""
        raise ModelError(
            f"{self.key}: {self} has no safetensors weights. Bridge reads no pickled weights: convert them with "
            f"save_pretrained{remedy}."
        )

    @cached_property
    def weights(self) -> StoredWeights:
        """A source that was published quantised gives the values that its codes stand for."""
        quantisation = self.quantisation
        stored = StoredWeights(str(self), (path for path in self.weight_files if path.suffix == ".safetensors"))
        return stored if quantisation is None else Dequantised(stored, quantisation)

    @cached_property
    def quantisation(self) -> dict[str, Any] | None:
        """The config's `quantization_config`. A kind that cannot be read is refused."""
        settings = self.json("config.json").get("quantization_config") if self.file("config.json") else None
        if not settings:
            return None
        return {"quant_method": method_of(settings, str(self)), **settings}
