"""One self-contained HTML page about a run: no script, and nothing fetched."""

from collections import defaultdict
from pathlib import Path

import jinja2

from bridge.errors import CheckpointError
from bridge.inspect import charts, history
from bridge.inspect.suspects import ROLE_NAMES, SIZES, Series, find_suspects
from bridge.settings import user_path
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.overrides import read_yaml

LISTED_SUSPECTS = 12
_CURVES = {"loss": "Loss", "grad_norm": "Gradient norm", "val_loss": "Validation loss"}


def _short(layer: str) -> str:
    return layer.removeprefix("model.").removeprefix("module.").removeprefix("decoder.")


def _read_series(path: Path) -> Series:
    series: Series = defaultdict(dict)
    for entry in history.read_lines(path):
        try:
            for layer, roles in entry["layers"].items():
                for role, values in roles.items():
                    for statistic, value in values.items():
                        numbers = list(map(float, value)) if isinstance(value, list) else float(value)
                        series[_short(layer), role, statistic][int(entry["step"])] = numbers
        except (KeyError, AttributeError, TypeError, ValueError):
            raise CheckpointError(f"{path}: the line of step {entry['step']} is damaged. Remove that line.") from None
    return series


def _heat_maps(series: Series) -> list[charts.HeatMap]:
    """For each role, the most telling statistic that was logged."""
    maps = []
    for role, name in ROLE_NAMES.items():
        logged = [statistic for _, of, statistic in series if of == role and statistic != "expert_load"]
        if chosen := next((s for s in ("update_ratio", *SIZES, *logged) if s in logged), None):
            layers = {layer: values for (layer, *key), values in series.items() if key == [role, chosen]}
            maps.append(charts.heat_map(f"{name.capitalize()}: {chosen}", layers))
    return maps


def write_report(run: str | Path, output: str | Path | None = None) -> Path:
    """Returns the page's path, by default `inspect/report.html` in the run."""
    folder = RunFolder.existing(run)
    if not (folder.config.is_file() and folder.metrics.is_file()):
        raise CheckpointError(f"{run} has not taken a step yet.")
    config = read_yaml(folder.config)
    statistics = user_path(config.tensor_inspect.log_dir or folder.inspection) / history.FILE
    if not (series := _read_series(statistics) if statistics.is_file() else {}):
        remedy = (
            "No step has logged any yet" if config.tensor_inspect.enabled else "Train with tensor_inspect.enabled=true"
        )
        raise CheckpointError(f"{statistics} has no statistics. {remedy}.")

    metrics = list(history.read_lines(folder.metrics))
    logged = {title: {step["step"]: step[name] for step in metrics if name in step} for name, title in _CURVES.items()}
    suspects = find_suspects(series)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.from_string(Path(__file__).with_name("report.html.jinja").read_text("utf-8")).render(
        name=folder.path.resolve().name,
        source=config.model.source,
        steps=len(metrics),
        curves=[charts.curve(title, values) for title, values in logged.items() if values],
        suspects=suspects[:LISTED_SUSPECTS],
        unlisted=max(len(suspects) - LISTED_SUSPECTS, 0),
        marked={suspect.layer for suspect in suspects},
        maps=_heat_maps(series),
        charts=charts,
    )
    target = user_path(output) if output else folder.inspection / "report.html"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, "utf-8", "backslashreplace")
    except OSError as error:
        raise CheckpointError(f"Cannot write {target}: {error}. --out chooses another place.") from None
    return target
