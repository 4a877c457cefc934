"""What a run's folder remembers about how its rows became tokens."""

import datetime
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bridge.training.checkpoint.folder import RunFolder
from bridge.training.config import ConfigContainer
from bridge.training.console import say
from bridge.training.overrides import read_yaml

RULES = {"data.rules": 2}
"""Part of a run's identity: how its rows were labelled. Version 0.1.0 did not write it."""
GIVEN_LOSS = "train(loss)"
GIVEN_REWARDS = "train(rewards)"
"""Parts of a run's identity: the names of the functions that a program gave it."""
IMPLIED_IDENTITY: dict[str, Any] = {
    GIVEN_LOSS: None,
    GIVEN_REWARDS: None,
    "objective": None,
    "dpo.loss": "sigmoid",
    "dpo.reference": "base",
}
"""What version 0.1.0 always did, and so did not write."""
_NO_BEARING_ON_ROWS = {"template_date", "validation", "workers", "pack"}


def template_date(config: ConfigContainer) -> datetime.date | None:
    """The date that the config gives or, for a run that has begun, the one that it began with."""
    if config.data.template_date or config.output is None:
        return config.data.template_date
    folder = RunFolder(config.output)
    if not (folder.marker.is_file() and folder.config.is_file()):
        return None
    recorded = read_yaml(folder.config).data.template_date
    return recorded or datetime.date.fromtimestamp(folder.marker.stat().st_mtime)


def comparable_identity(
    identity: dict[str, Any], saved: dict[str, Any], checkpoint: Path, config: ConfigContainer, files: Iterable[Path]
) -> dict[str, Any]:
    """The part of `identity` that a checkpoint must share with it.

    The data's fingerprint covers tokens and labels, and some that version 0.1.0 gave have since been corrected. Its
    runs go on with the corrected ones, provided that neither the settings nor the `files` have changed.
    """
    is_older = RULES.keys() <= identity.keys() - saved.keys()
    if not is_older or identity["data.train"] == saved.get("data.train"):
        return identity
    assert config.output is not None
    recorded = RunFolder(config.output).config
    if not recorded.is_file():
        return identity
    settings = config.data.model_dump(exclude=_NO_BEARING_ON_ROWS)
    recorded_settings = read_yaml(recorded).data.model_dump(exclude=_NO_BEARING_ON_ROWS)
    saved_at = checkpoint.stat().st_mtime
    if settings != recorded_settings or any(file.stat().st_mtime > saved_at for file in files):
        return identity
    say("Note: Bridge 0.1.0 labelled some of these rows otherwise. The run goes on with what `bridge check` shows.")
    return {key: value for key, value in identity.items() if key != "data.train"}
