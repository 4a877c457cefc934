"""Finds a run's config: a recipe's name, a user's function, or a YAML file.

Packages offer recipes under the entry point group `bridge.recipes`; each loads only when asked for.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from bridge.errors import ConfigError, did_you_mean
from bridge.training.config import ConfigContainer
from bridge.training.overrides import override, parse_overrides, read_yaml
from bridge.training.plugins import PACKAGES, how_to_install

GROUP = "bridge.recipes"

type Recipe = Callable[[], ConfigContainer]


def summaries() -> dict[str, str]:
    """The first line of each installed recipe's docstring, by name."""
    points = sorted(entry_points(group=GROUP), key=lambda point: point.name)
    return {point.name: (inspect.getdoc(point.load()) or "").partition("\n")[0] for point in points}


def _imported(path: str) -> Recipe:
    module, _, function = path.rpartition(":" if ":" in path else ".")
    sys.path.append(str(Path.cwd()))
    try:
        recipe: Recipe = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"{path} is no file, and cannot be imported as module:function ({error}).") from None
    finally:
        sys.path.pop()
    return recipe


def _base_config(name: str) -> ConfigContainer:
    installed, path = entry_points(group=GROUP), Path(name).expanduser()
    if name in installed.names:
        recipe = installed[name].load()
    elif path.is_file() or path.suffix in (".yaml", ".yml"):
        return read_yaml(path)
    elif package := PACKAGES.get(name.removesuffix("-tiny")):
        raise ConfigError(f"The recipe {name} {how_to_install(package)}")
    elif "=" not in name and (":" in name or "." in name):
        recipe = _imported(name)
    else:
        raise ConfigError(f"{name} is neither a recipe nor a YAML file. {did_you_mean(name, installed.names)}")
    config = recipe() if callable(recipe) else recipe
    if not isinstance(config, ConfigContainer):
        raise ConfigError(f"The recipe {name} should return a ConfigContainer, not {type(config).__name__}.")
    return config


def load_config(recipe_or_yaml: str | Path, overrides: Iterable[str] | Mapping[str, Any] = ()) -> ConfigContainer:
    """`overrides` are `key=value` strings, or a mapping from dotted keys to values."""
    changes = overrides if isinstance(overrides, Mapping) else parse_overrides(overrides)
    return override(_base_config(str(recipe_or_yaml)), changes)
