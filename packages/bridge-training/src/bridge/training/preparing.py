"""`bridge prepare`: finds the task that knows how to turn a source into shards."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bridge.data.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from bridge.data.scan import Findings
from bridge.errors import ConfigError
from bridge.settings import user_path
from bridge.training.config import ConfigContainer
from bridge.training.export import recognise_model
from bridge.training.overrides import override
from bridge.training.recipes import load_config
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.task import create_task

_REMEDY = "Give an image or video model as model.source, or its recipe with --recipe NAME; `bridge recipes` lists them."


def _captioned_picture(folder: Path) -> Path | None:
    """A picture with a caption beside it. Read as text, its folder would give shards of the captions alone."""
    pictures = (path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES + VIDEO_SUFFIXES)
    return next((path for path in pictures if path.with_suffix(".txt").exists()), None)


def _config_without_recipe(changes: Mapping[str, Any]) -> ConfigContainer:
    name = changes.get("model.source")
    config = recognise_model(name) if isinstance(name, str) else ConfigContainer()
    if config.task == "language":
        model_key = next((key for key in changes if key.startswith("model.")), None)
        if model_key:
            raise ConfigError(f"{model_key} has no effect on shards of text. {_REMEDY}")
        picture = _captioned_picture(user_path(str(changes["data.train"])))
        if picture:
            raise ConfigError(f"{picture} has a caption, and shards of text would hold only that. {_REMEDY}")
    return override(config, changes)


def write_shards(changes: Mapping[str, Any], output: Path, recipe: str | None, rows_per_shard: int | None) -> Findings:
    """Writes a source as shards in `output`. `changes` are dotted config keys, `data.train` among them."""
    silence_libraries()
    config = load_config(recipe, changes) if recipe else _config_without_recipe(changes)
    return create_task(config).write_shards(output, rows_per_shard, changes.keys())
