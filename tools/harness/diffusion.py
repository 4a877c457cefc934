"""Short diffusion runs, and shards written by hand."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bridge.diffusion.tiny import tiny_files
from bridge.models.language.tiny import cached_folder
from bridge.training.callbacks import Callback
from bridge.training.recipes import load_config
from bridge.training.state import GlobalState
from bridge.training.task import create_task
from bridge.training.train import train
from harness import data

FLUX_TEXT_LENGTH = 32


def _short_flux_shards() -> Path:
    """FLUX computes all of a caption's padding, which at 512 rows would be most of the tests' time."""

    def write(folder: Path) -> None:
        changes = {"data.train": tiny_files("flux") / "clips", "model.text_length": FLUX_TEXT_LENGTH}
        create_task(load_config("flux-tiny", changes)).write_shards(folder, None, ())

    return cached_folder("flux-short-text", write)


def tiny_config(name: str, output: Path, changes: dict[str, Any] | None = None) -> Any:
    """Three fp32 steps of `wan` or `flux`."""
    defaults = {"output": output, "model.precision": "fp32", "model.compile": False, "logging.tensorboard": False}
    if name == "flux":
        defaults |= {"data.train": _short_flux_shards(), "model.text_length": FLUX_TEXT_LENGTH}
    return load_config(f"{name}-tiny", defaults | {"train.steps": 3} | (changes or {}))


class _SeenError(Exception):
    pass


def at_first_gradient[R](config: Any, look: Callable[[GlobalState], R]) -> R:
    """What `look` makes of the run once its first gradient is complete. Nothing is updated or saved."""

    class Probe(Callback):
        def before_update(self, state: GlobalState) -> None:
            raise _SeenError(look(state))

    try:
        train(config, [Probe()])
    except _SeenError as seen:
        return seen.args[0]
    raise AssertionError("the run took no step")


def assert_same_picture(first: Any, second: Any) -> None:
    first, second = (np.asarray(picture).astype(int) for picture in (first, second))
    assert first.std() > 1
    assert np.abs(first - second).max() <= 1  # a value may round the other way


def write_tar(path: Path, samples: list[dict[str, bytes]]) -> Path:
    """Each sample's members, by field."""
    named = {f"{n:06d}.{field}": content for n, members in enumerate(samples) for field, content in members.items()}
    return data.write_tar(path, named)
