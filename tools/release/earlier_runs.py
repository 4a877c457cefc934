"""Trains every tiny recipe with an earlier release. `release.upgrades` runs this file with the code of that release.

It may use only what that release had. Each case gets a folder in the working directory, which holds:

    case.json          the recipe and its overrides
    shards/            from `bridge prepare`, in the cases that train on shards
    unbroken/          a whole run, and its export in unbroken-export/
    run/               the same run stopped halfway, and its export in halfway-export/
"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from bridge.training.callbacks import Callback
from bridge.training.cli import app
from bridge.training.export import export
from bridge.training.recipes import load_config, summaries
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.state import GlobalState
from bridge.training.train import train

STEPS = 6
SETTINGS = {"train.steps": STEPS, "model.precision": "fp32", "model.compile": False, "logging.tensorboard": False}
LORA = {"lora.rank": 2, "ema.decay": 0.9}
ALREADY_ON_SHARDS = ("wan-tiny", "flux-tiny")


class StopHalfway(Callback):
    def on_step_start(self, state: GlobalState) -> None:
        if state.step + 1 == STEPS // 2:
            state.stop_requested = True


def prepare_shards(recipe: str) -> dict[str, Any]:
    """Writes the recipe's rows as shards, and returns the override that trains on them."""
    if recipe in ALREADY_ON_SHARDS:
        return {}
    rows = load_config(recipe).data.train
    if isinstance(rows, list):  # BAGEL's groups
        rows = rows[0].path
    app(["prepare", str(rows), "shards", "--recipe", recipe.removesuffix("-tiny")], standalone_mode=False)
    return {"data.train": "shards"}


def write_case(recipe: str, overrides: dict[str, Any]) -> None:
    Path("case.json").write_text(json.dumps({"recipe": recipe, "overrides": overrides}))
    train(load_config(recipe, overrides | {"output": "unbroken"}))
    export(Path("unbroken"), Path("unbroken-export"))
    train(load_config(recipe, overrides | {"output": "run"}), [StopHalfway()])
    export(Path("run"), Path("halfway-export"))


def new_folder(name: str) -> contextlib.chdir[str]:
    Path(name).mkdir()
    return contextlib.chdir(name)


def require_only(installed: Path) -> None:
    """`bridge` is a namespace package, so today's modules could slip in beside the earlier ones."""
    for name, module in list(sys.modules.items()):
        if name.startswith("bridge.") and module.__file__ and not Path(module.__file__).is_relative_to(installed):
            raise SystemExit(f"{name} came from {module.__file__}, and not from the earlier release.")


def main(installed: str, *recipes: str) -> None:
    silence_libraries()
    for recipe in recipes or [name for name in summaries() if name.endswith("-tiny")]:
        with new_folder(f"{recipe}-full"):
            write_case(recipe, SETTINGS)
        with new_folder(f"{recipe}-lora-on-shards"):
            write_case(recipe, SETTINGS | LORA | prepare_shards(recipe))
    require_only(Path(installed))


if __name__ == "__main__":
    main(*sys.argv[1:])
