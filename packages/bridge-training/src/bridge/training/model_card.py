"""An export's README: what it was trained from, on what and how, and what it scored.

It may be published, so it gives the names of files and never their folders.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from bridge.settings import user_path
from bridge.training.best import BASELINE_FILE, VALIDATION_PREFIX
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.config import ConfigContainer
from bridge.training.earlier_run import GIVEN_LOSS, GIVEN_REWARDS
from bridge.yaml_values import to_yaml

if TYPE_CHECKING:
    from bridge.training.checkpoint.reader import Checkpoint

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_DATA = "hf://"
_NOT_ABOUT_THE_RESULT = ("output", "callbacks", "checkpoint", "logging", "parallel", "tensor_inspect")
_ALWAYS_SHOWN = {"train": {"batch_size", "seed"}, "optimizer": {"lr", "schedule"}}
_PATH = re.compile(r"(?!pattern:)[~.]?[^\s<>]*/.*")


def _is_hub_model(source: str) -> bool:
    """Whether a source is a Hub name. A run records a local folder by its absolute path."""
    return bool(_HUB_NAME.fullmatch(source)) and not user_path(source).exists()


def _without_folders(value: Any, key: str = "") -> Any:
    """Settings with each local path cut down to its last part."""
    if isinstance(value, dict):
        return {name: _without_folders(member, name) for name, member in value.items()}
    if isinstance(value, list):
        return [_without_folders(member, key) for member in value]
    if not isinstance(value, str) or value.startswith(_HUB_DATA) or not _PATH.fullmatch(value):
        return value
    return value if key in ("source", "teacher") and _is_hub_model(value) else PurePath(value).name


def _longest_run_of_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _code(text: str) -> str:
    """A user's text as inline code, so that Markdown does not interpret it."""
    ticks = "`" * (_longest_run_of_ticks(text) + 1)
    padding = " " if "`" in text else ""
    return f"{ticks}{padding}{' '.join(text.split())}{padding}{ticks}"


def _data_names(sources: Any) -> Iterator[str]:
    if isinstance(sources, str):
        yield sources
    elif isinstance(sources, list):
        for source in sources:
            yield from _data_names(source)
    elif isinstance(sources, dict):  # an entry of a list, or a task's own description of a split
        names = (sources.get(key) for key in ("path", "datasets", "dataset_path", "dataset_name"))
        yield from _data_names(next(filter(None, names), None))


def _validation_in(path: Path, step: int) -> dict[str, float]:
    """The validation metrics of a step in a log. A damaged log costs only the card's table."""
    found: dict[str, float] = {}
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError), path.open("rb") as lines:
        for metrics in map(json.loads, filter(bytes.strip, lines)):
            if metrics["step"] == step:
                found = {name: float(value) for name, value in metrics.items() if name.startswith(VALIDATION_PREFIX)}
    return found


def _scores(folder: RunFolder, step: int, is_average: bool) -> str:
    before = _validation_in(folder.path / BASELINE_FILE, 0)
    after = _validation_in(folder.metrics, step)
    if not after:
        return "This step was not validated."
    whose = (
        ", for the trained weights. This folder holds their moving average, which was not scored" if is_average else ""
    )
    rows = [f"On the run's validation rows{whose}:", "", f"| Metric | Before training | Step {step} |", "|---|---|---|"]
    for name, value in after.items():
        label = _code(name.removeprefix(VALIDATION_PREFIX)).replace("|", r"\|")
        baseline = f"{before[name]:.4f}" if name in before else ""
        rows.append(f"| {label} | {baseline} | {value:.4f} |")
    return "\n".join(rows)


def _settings(config: ConfigContainer, identity: dict[str, Any]) -> dict[str, Any]:
    """The settings that shaped the result and differ from the defaults, with a few that are always shown."""
    changed = config.model_dump(mode="json", exclude_defaults=True, exclude=set(_NOT_ABOUT_THE_RESULT))
    for section, values in config.model_dump(mode="json", include=_ALWAYS_SHOWN).items():
        changed[section] = changed.get(section, {}) | values
    for given, (section, key) in {GIVEN_LOSS: ("train", "loss"), GIVEN_REWARDS: ("grpo", "rewards")}.items():
        if identity.get(given):
            changed.setdefault(section, {})[key] = identity[given]
    return _without_folders(changed)


def _library(output: Path, is_adapter: bool) -> dict[str, str]:
    if (output / "adapter_config.json").exists():
        return {"library_name": "peft"}
    if is_adapter or (output / "model_index.json").exists():
        return {"library_name": "diffusers"}
    return {"library_name": "transformers"} if (output / "config.json").exists() else {}


def write_model_card(
    folder: RunFolder,
    config: ConfigContainer,
    checkpoint: "Checkpoint",
    output: Path,
    is_adapter: bool,
    is_average: bool,
) -> None:
    """Writes `README.md` into an export: Hub metadata, how it was trained, its scores and its settings."""
    step = checkpoint.step
    settings = _settings(config, checkpoint.identity)
    source = config.model.source
    data = list(_data_names(settings.get("data", {}).get("train")))
    header: dict[str, Any] = {**_library(output, is_adapter), "tags": ["bridge"]}
    if source and _is_hub_model(source) and config.model.init == "source":
        header |= {"base_model": source, "base_model_relation": "adapter" if is_adapter else "finetune"}
    on_the_hub = [name.removeprefix(_HUB_DATA) for name in data if name.startswith(_HUB_DATA)]
    if on_the_hub:
        header["datasets"] = on_the_hub

    what = "A LoRA adapter" if is_adapter else "A model"
    start = _code(_without_folders(source, "source")) if source else "new weights"
    if source and config.model.init == "random":
        start = f"new weights in the shape of {start}"
    rows = f" on {', '.join(map(_code, data))}" if data else ""
    described = to_yaml(settings)
    fence = "`" * max(3, _longest_run_of_ticks(described) + 1)
    sections = [
        f"---\n{to_yaml(header)}---",
        f"{what} trained with Bridge for {step:,} steps, from {start}{rows}.",
        f"## Scores\n\n{_scores(folder, step, is_average)}",
        f"## Settings\n\nAny other is at Bridge's default.\n\n{fence}yaml\n{described}{fence}",
    ]
    (output / "README.md").write_text("\n\n".join(sections) + "\n", "utf-8")
