"""Damages random places in checkpoints, indexes, shards and assets, and then resumes or exports the run.

Each trial must give the result of the undamaged run, or status 2 and one message that names the place.
"""

import argparse
import contextlib
import io
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

from bridge.data.config import as_list
from bridge.training import cli
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.overrides import override
from bridge.training.recipes import load_config, summaries
from bridge.training.runtime.quiet import silence_libraries
from harness.damage import HARMS
from harness.runs import read_metrics

SAVED_STEPS = 2
STEPS = 4
PLACES = ("checkpoint", "assets", "index", "shards")


@dataclass
class Ending:
    status: int
    errors: str
    result: Any


def bridge(*words: object) -> tuple[int, str]:
    """The exit status and stderr of the command, run in this process. An uncaught error ends the sweep."""
    errors = io.StringIO()
    with (
        patch("sys.argv", ["bridge", *map(str, words)]),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(errors),
    ):
        try:
            cli.main()
        except SystemExit as request:
            return int(request.code or 0), errors.getvalue()
    return 0, errors.getvalue()


def _must_succeed(*words: object) -> None:
    status, errors = bridge(*words)
    if status:
        raise SystemExit(errors)


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)


def _replace(folder: Path, original: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(original, folder)


class Subject:
    """A run of a recipe on shards, stopped after two saved steps, and what it gives when nothing is damaged."""

    def __init__(self, recipe: str, root: Path) -> None:
        self._root = root
        self._yaml = root / "run.yaml"
        self._run = RunFolder(root / "run")
        self.folders = {
            "checkpoint": self._run.checkpoint(SAVED_STEPS),
            "assets": self._run.assets,
            "index": root / "cache",
            "shards": root / "shards",
        }
        settings = {"train.steps": STEPS, "train.preview": [], "checkpoint.every": 1, "logging.tensorboard": False}
        config = load_config(recipe, settings | {"output": self._run.path, "data.validation": None})
        self._write_shards(recipe, Path(as_list(config.data.train)[0].path))
        self._yaml.write_text(override(config, {"data.train": self.folders["shards"]}).to_yaml())

        with self._own_cache():
            _must_succeed("train", self._yaml, f"train.steps={SAVED_STEPS}")
        for name in ("run", "cache", "shards"):
            shutil.copytree(root / name, root / "originals" / name)
        self.clean = {"export": self.export().result, "resume": self.resume().result}

    def _write_shards(self, recipe: str, source: Path) -> None:
        if (source / ".nv-meta").is_dir():  # latents
            shutil.copytree(source, self.folders["shards"])
        else:
            _must_succeed("prepare", source, self.folders["shards"], "--recipe", recipe, "--rows-per-shard", 16)

    def _own_cache(self) -> Any:
        return patch.dict(os.environ, BRIDGE_CACHE=str(self.folders["index"]))

    def restore(self, place: str) -> None:
        """Copying the shards gives them new times, and so a new index, which is why their trials come last."""
        for name in ("run", "cache", *["shards"] * (place == "shards")):
            _replace(self._root / name, self._root / "originals" / name)

    def export(self) -> Ending:
        output = self._root / "export"
        shutil.rmtree(output, ignore_errors=True)
        with self._own_cache():
            status, errors = bridge("export", self._run.path, output)
        return Ending(status, errors, {path.relative_to(output): _content(path) for path in _files(output)})

    def resume(self) -> Ending:
        with self._own_cache():
            status, errors = bridge("train", self._yaml)
        return Ending(status, errors, [(step["loss"], step["grad_norm"]) for step in read_metrics(self._run.path)])

    def has_fallback(self) -> bool:
        return self._run.checkpoint(SAVED_STEPS - 1).is_dir()


def _content(path: Path) -> Any:
    content = path.read_bytes()
    if path.suffix != ".safetensors":
        return content
    header_end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:header_end]), content[header_end:]  # the header's keys come in any order


@contextlib.contextmanager
def _once_training(harm: Callable[[], None]) -> Iterator[None]:
    """Does the harm after every check at the start of a run has passed."""
    from bridge.training import setup  # imports Megatron, whose warnings are silenced by now

    run_loop = setup.run_loop

    def harm_then_loop(*arguments: Any) -> None:
        harm()
        run_loop(*arguments)

    with patch.object(setup, "run_loop", harm_then_loop):
        yield


def _fault(subject: Subject, place: str, action: str, ending: Ending) -> str | None:
    clean = subject.clean[action]
    if ending.status == 0:
        return None if ending.result == clean and not ending.errors else "it gave another result"
    if ending.status != 2 or not ending.errors.startswith("Error: ") or ending.errors.count("Error: ") != 1:
        return "it did not give one message"
    if str(subject.folders[place]) not in ending.errors:
        return "its message does not name the place"
    if place == "checkpoint" and not (f"step-{SAVED_STEPS - 1}" in ending.errors and subject.has_fallback()):
        return "it left no checkpoint to fall back on"
    if action == "export":
        return "it left an export behind" if ending.result else None
    return None if ending.result == clean[: len(ending.result)] else "it logged other numbers before it stopped"


def trial(subject: Subject, place: str, generator: Random) -> str:
    """Returns `clean` or `message`."""
    subject.restore(place)
    files = _files(subject.folders[place])
    # Half go by size, or the many small files would shield the tensors and the tar files.
    weights = [path.stat().st_size for path in files] if generator.random() < 0.5 else None
    (path,) = generator.choices(files, weights)
    harm = generator.choice(HARMS)
    is_data = place in ("index", "shards")
    action = "resume" if is_data else generator.choice(["resume", "export"])
    is_midway = is_data and generator.random() < 0.4

    description = f"{harm.__name__} in {path}, {'during' if is_midway else 'before'} {action}"
    try:
        if is_midway:
            with _once_training(lambda: harm(path, generator)):
                ending = subject.resume()
        else:
            harm(path, generator)
            ending = subject.resume() if action == "resume" else subject.export()
    except Exception as error:
        error.add_note(description)
        raise
    fault = _fault(subject, place, action, ending)
    if fault:
        raise SystemExit(f"After {description}, {fault}. Status {ending.status}:\n{ending.errors}")
    return "message" if ending.status else "clean"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help="default: every tiny one")
    parser.add_argument("--places", type=int, default=500, help="trials, over all recipes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    silence_libraries()
    generator = Random(options.seed)
    recipes = options.recipes or [name for name in summaries() if name.endswith("-tiny")]
    totals = Counter[str]()
    for recipe, count in Counter(islice(cycle(recipes), options.places)).items():
        places = sorted(islice(cycle(PLACES), count), key=PLACES.index)
        with tempfile.TemporaryDirectory() as scratch:
            subject = Subject(recipe, Path(scratch).resolve())
            outcomes = Counter(f"{place}: {trial(subject, place, generator)}" for place in places)
        print(f"{recipe}: {dict(sorted(outcomes.items()))}", flush=True)
        totals += outcomes
    print(f"All {totals.total()}: {dict(sorted(totals.items()))}")


if __name__ == "__main__":
    main()
