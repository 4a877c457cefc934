"""Finds a run's config: a recipe's name, a user's function, or a YAML file.

Packages offer recipes under the entry point group `bridge.recipes`; each loads only when asked for.

They may also read the config files of other programs. Each function in the group `bridge.config_readers` is given the
path of a YAML file that names no `task`, the overrides and the number of ranks. It returns a config with the overrides
applied, or None if the file is not of its kind.
"""

import inspect
import os
from collections.abc import Iterable, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from bridge.errors import ConfigError, did_you_mean
from bridge.scores.loading import is_built_in
from bridge.settings import user_path
from bridge.training import plugins
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.config import ConfigContainer
from bridge.training.overrides import override, parse_overrides, read_mapping, read_yaml
from bridge.user_code import load_object

GROUP = "bridge.recipes"
_READERS = "bridge.config_readers"


def summaries() -> dict[str, str]:
    """The first line of each installed recipe's docstring, by name."""
    points = sorted(plugins.installed(GROUP), key=lambda point: point.name)
    return {point.name: (inspect.getdoc(point.load()) or "").partition("\n")[0] for point in points}


def load_config(
    recipe_or_yaml: str | Path, overrides: Iterable[str] | Mapping[str, Any] = (), ranks: int | None = None
) -> ConfigContainer:
    """The config of a recipe, a YAML file or a user's `module:function`, with `overrides` applied.

    `overrides` are `key=value` strings, or a mapping from dotted keys to values. `ranks` is the size of the job, by
    default torchrun's. It matters only for another program's file, whose batch size may be per device.
    """
    name = str(recipe_or_yaml)
    path = user_path(name)
    changes = overrides if isinstance(overrides, Mapping) else parse_overrides(overrides)
    recipes = plugins.installed(GROUP)
    if name in recipes.names:
        config = _call_recipe(recipes[name].load(), name)
        # Spelt out, so that a printed recipe leaves it to the GPU too.
        config = override(config, {"model.recompute": config.model.wanted_recompute})
        return override(config, changes)
    if path.is_file() or path.suffix in (".yaml", ".yml"):
        return _load_file(path, changes, ranks or int(os.environ.get("WORLD_SIZE", 1)))
    plugins.refuse_if_not_installed(GROUP, name, subject=f"The recipe {name}")
    is_import_path = "=" not in name and (":" in name or "." in name)
    if not is_import_path:
        raise ConfigError(f"{name} is neither a recipe nor a YAML file. {did_you_mean(name, recipes.names)}")
    return override(_call_recipe(_imported(name), name), changes)


def _imported(name: str) -> Any:
    """Takes `module.function` as well as `module:function`."""
    spelt = name if ":" in name else ":".join(name.rsplit(".", 1))
    return load_object(spelt, key=f"{name} is no file")


def _call_recipe(recipe: Any, name: str) -> ConfigContainer:
    """A recipe is a function that returns a config, or else the config itself."""
    config = recipe() if callable(recipe) else recipe
    if not isinstance(config, ConfigContainer):
        raise ConfigError(f"The recipe {name} should return a ConfigContainer, not {type(config).__name__}.")
    return config


def _load_file(path: Path, changes: Mapping[str, Any], ranks: int) -> ConfigContainer:
    values = read_mapping(path)
    may_be_foreign = isinstance(values, dict) and "task" not in values
    if may_be_foreign:
        for read in plugins.offered(_READERS):
            translated: ConfigContainer | None = read(path, changes, ranks)
            if translated is not None:
                return translated
    try:
        config = read_yaml(path)
    except ConfigError as error:
        if may_be_foreign and "Unknown key" in str(error):
            raise ConfigError(f"{error}{_suggest_readers()}") from None
        raise
    _refuse_code_of_a_run(path, config, changes)
    return override(config, changes)


def _suggest_readers() -> str:
    missing = plugins.not_installed(_READERS)
    return "".join(f" To read {kind} configs, Bridge {plugins.how_to_install(missing[kind])}" for kind in missing)


def _refuse_code_of_a_run(path: Path, config: ConfigContainer, changes: Mapping[str, Any]) -> None:
    """A run folder may be someone else's, so the functions that its config names are imported only if named again."""
    run = RunFolder(path.parent)
    if not (path == run.config and run.marker.is_file()):
        return
    for key in config.code_keys:
        value = attrgetter(key)(config) or []
        names = [value] if isinstance(value, str) else value
        imported = [name for name in names if ":" in name and not is_built_in(name)]
        if imported and key not in changes:
            raise ConfigError(
                f"{path} belongs to a run, and its {key} would import {imported[0]}. "
                f"If you trust that code, repeat {key}=... on the command line."
            )
