"""Finds a run's config: a recipe's name, a user's function, or a YAML file.

Packages offer recipes under the entry point group `bridge.recipes`; each loads only when asked for.
"""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import entry_points
from operator import attrgetter
from pathlib import Path
from typing import Any

from bridge.errors import ConfigError, did_you_mean
from bridge.scores.loading import is_built_in
from bridge.settings import user_path
from bridge.training.addons import find_addon
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.config import ConfigContainer
from bridge.training.overrides import override, parse_overrides, read_mapping, read_yaml
from bridge.training.plugins import PACKAGES, how_to_install

GROUP = "bridge.recipes"
_OUMI_SECTIONS = frozenset({"training", "peft", "fsdp", "deepspeed"})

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
    installed, path = entry_points(group=GROUP), user_path(name)
    if name in installed.names:
        recipe = installed[name].load()
    elif path.is_file() or path.suffix in (".yaml", ".yml"):
        return read_yaml(path)
    elif (package := PACKAGES.get(name.removesuffix("-tiny"))) and not name.startswith("oumi"):
        raise ConfigError(f"The recipe {name} {how_to_install(package)}")
    elif "=" not in name and (":" in name or "." in name):
        recipe = _imported(name)
    else:
        raise ConfigError(f"{name} is neither a recipe nor a YAML file. {did_you_mean(name, installed.names)}")
    config = recipe() if callable(recipe) else recipe
    if not isinstance(config, ConfigContainer):
        raise ConfigError(f"The recipe {name} should return a ConfigContainer, not {type(config).__name__}.")
    return config


def _is_oumi_file(name: str) -> bool:
    path = user_path(name)
    if name in entry_points(group=GROUP).names or not path.is_file():
        return False
    if not isinstance(values := read_mapping(path), dict) or "task" in values:
        return False
    model = section if isinstance(section := values.get("model"), dict) else {}
    # A Bridge config that misspells `train` as `training` is still told so.
    return "model_name" in model or ("source" not in model and not _OUMI_SECTIONS.isdisjoint(values))


def _refuse_code_of_a_run(name: str, config: ConfigContainer, changes: Mapping[str, Any]) -> None:
    """A run folder may be someone else's, so the functions that its config names are imported only if named again."""
    path = user_path(name)
    run = RunFolder(path.parent)
    if not (path == run.config and run.marker.is_file()):
        return
    for key in config.code_keys:
        value = attrgetter(key)(config) or []
        named = [
            each for each in ([value] if isinstance(value, str) else value) if ":" in each and not is_built_in(each)
        ]
        if named and key not in changes:
            raise ConfigError(
                f"{name} belongs to a run, and its {key} would import {named[0]}. "
                f"If you trust that code, repeat {key}=... on the command line."
            )


def load_config(
    recipe_or_yaml: str | Path, overrides: Iterable[str] | Mapping[str, Any] = (), ranks: int | None = None
) -> ConfigContainer:
    """`overrides` are `key=value` strings, or a mapping from dotted keys to values.

    `ranks` is the size of the job, by default torchrun's. Only an Oumi file needs it: its batch size is per device.
    """
    name, changes = str(recipe_or_yaml), overrides if isinstance(overrides, Mapping) else parse_overrides(overrides)
    if not _is_oumi_file(name):
        base = _base_config(name)
        _refuse_code_of_a_run(name, base, changes)
        if name in entry_points(group=GROUP).names:  # spelt out, so that a printed recipe leaves it to the GPU too
            base = override(base, {"model.recompute": base.model.wanted_recompute})
        return override(base, changes)
    if (translate := find_addon("oumi_config")) is None:
        raise ConfigError(f"{name} is an Oumi config, which {how_to_install('bridge-builders')}")
    config: ConfigContainer = translate(user_path(name), changes, ranks or int(os.environ.get("WORLD_SIZE", 1)))
    return config
