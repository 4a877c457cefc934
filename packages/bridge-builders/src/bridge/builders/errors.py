"""Each is the built-in error that Oumi documents, and a `UserError`, which the command line prints as one message."""

import importlib.util
import warnings

from bridge.errors import ConfigError, DataError, ModelError, UserError


class OumiConfigError(ConfigError):
    """An Oumi config is unreadable, inconsistent, or asks for what Bridge does not do."""


class DatasetError(DataError, ValueError):
    """A data set or one of its rows cannot be used."""


class UnusableModelError(ModelError, ValueError):
    """A model, tokenizer or processor cannot be loaded."""


class NoPaddingError(UserError, RuntimeError):
    """A tokenizer cannot pad."""


class UnsupportedError(UserError, NotImplementedError):
    """Oumi has it and Bridge does not."""


class MissingFileError(UserError, FileNotFoundError):
    """A named template or file does not exist."""


class MissingPackageError(UserError, ImportError):
    """An optional package, or a user's own module, cannot be imported."""


class NotRegisteredError(UserError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote the sentence


def require_package(module: str, package: str, setting: str, alternative: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise MissingPackageError(f"{setting} needs the package {package}. Install it, or {alternative}.")


def require_vision_extra(setting: str) -> None:
    require_package("bridge.models.nemotron_omni", "bridge-omni (the extra `vision`)", setting, "train on text alone")


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
