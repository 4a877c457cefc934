"""Tells an Oumi config file from one of Bridge's, for the entry point group `bridge.config_readers`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bridge.training.config import ConfigContainer
from bridge.training.overrides import read_mapping

_OUMI_SECTIONS = frozenset({"training", "peft", "fsdp", "deepspeed"})


def _is_oumi_config(values: dict[str, Any]) -> bool:
    model = values.get("model")
    model_keys = set(model) if isinstance(model, dict) else set()
    if "model_name" in model_keys:
        return True
    # A Bridge config that misspells `train` as `training` is still told so.
    return "source" not in model_keys and not _OUMI_SECTIONS.isdisjoint(values)


def read_oumi_file(path: Path, changes: Mapping[str, Any], ranks: int) -> ConfigContainer | None:
    """The Bridge config that an Oumi file becomes, or None for any other file."""
    if not _is_oumi_config(read_mapping(path)):
        return None
    from bridge.builders.engine.translation import load_file  # a file of Bridge's own should not wait for this

    return load_file(path, changes, ranks)
