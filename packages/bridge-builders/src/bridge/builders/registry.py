"""Users' own data sets, models and metrics, by name."""

import importlib.util
import os
import sys
from collections.abc import Callable
from enum import Enum, auto
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any

from bridge.builders.configs import TrainingParams
from bridge.builders.errors import MissingFileError, MissingPackageError, NotRegisteredError, OumiConfigError
from bridge.settings import user_path

EXTRA_FILES = "OUMI_EXTRA_DEPS_FILE"


class RegistryType(Enum):
    DATASET = auto()
    MODEL = auto()
    MODEL_CONFIG = auto()
    METRICS_FUNCTION = auto()
    REWARD_FUNCTION = auto()


def _import_file(path: Path, name: str) -> None:
    """Not under its own name, which may be a library's. It can import the files beside it."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    loader = SourceFileLoader(name, str(path))
    module = importlib.util.module_from_spec(ModuleSpec(name, loader))
    sys.modules[name] = module
    module.__file__ = str(path)
    loader.exec_module(module)


def _run_listed_files(listing: Path) -> None:
    if not listing.is_file():
        raise MissingFileError(f"{EXTRA_FILES} is {listing}, which is no file. It should list Python files.")
    for number, line in enumerate(listing.read_text("utf-8-sig", "replace").splitlines(), 1):
        name = line.strip()
        if name and not name.startswith("#"):
            try:
                _import_file(user_path(name).absolute(), f"oumi_extra_file_{number}")
            except Exception as error:  # the user's code can fail in any way
                raise MissingPackageError(f"{listing}, line {number}: cannot import {name}: {error}") from error


class Registry:
    """Names ignore case."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, RegistryType], Any] = {}
        self._listing_run: str | None = None

    def _filled(self) -> dict[tuple[str, RegistryType], Any]:
        listing = os.environ.get(EXTRA_FILES)
        if listing and listing != self._listing_run:
            before = dict(self._entries)
            self._listing_run = listing  # set first: those files register things too
            try:
                _run_listed_files(user_path(listing))
            except BaseException:
                self._listing_run = None
                self._entries = before
                raise
        return self._entries

    def register(self, name: str, type: RegistryType, value: Any) -> None:
        if type.name.endswith("_FUNCTION") and not callable(value):
            raise OumiConfigError(f"{name} cannot be registered as a {type.name}: it is not callable.")
        if (name.lower(), type) in self._entries:
            raise OumiConfigError(f"A {type.name} is already registered as {name}. Choose another name.")
        self._entries[name.lower(), type] = value

    def contains(self, name: str, type: RegistryType) -> bool:
        return (name.lower(), type) in self._filled()

    def get(self, name: str, type: RegistryType) -> Any:
        return self._filled().get((name.lower(), type))

    def get_all(self, type: RegistryType) -> dict[str, Any]:
        return {name: value for (name, kind), value in self._filled().items() if kind is type}

    def get_dataset(self, name: str, subset: str | None = None) -> Any:
        with_subset = self.get(f"{name}/{subset}", RegistryType.DATASET) if subset else None
        return with_subset or self.get(name, RegistryType.DATASET)

    def clear(self) -> None:
        self._entries = {}
        self._listing_run = None

    def require(self, name: str, type: RegistryType) -> None:
        if not self.contains(name, type):
            raise NotRegisteredError(
                f"No {type.name} is registered as {name} (registered: {', '.join(self.get_all(type)) or 'none'}). "
                f"Register it before use, or in a file that {EXTRA_FILES} lists."
            )

    def __getitem__(self, key: tuple[str, RegistryType]) -> Any:
        self.require(*key)
        return self.get(*key)


REGISTRY = Registry()


def register[T](registry_name: str, registry_type: RegistryType) -> Callable[[T], T]:
    def decorate(value: T) -> T:
        REGISTRY.register(registry_name, registry_type, value)
        return value

    return decorate


def register_dataset[T](registry_name: str, subset: str | None = None) -> Callable[[T], T]:
    return register(f"{registry_name}/{subset}" if subset else registry_name, RegistryType.DATASET)


def build_metrics_function(config: TrainingParams) -> Callable[..., Any] | None:
    """The function registered as `config.metrics_function`, or None where that is unset."""
    return REGISTRY[config.metrics_function, RegistryType.METRICS_FUNCTION] if config.metrics_function else None
