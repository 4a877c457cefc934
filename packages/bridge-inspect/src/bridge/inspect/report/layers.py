"""The part of the page that `tensor_inspect.enabled=true` adds: suspect layers, and heat maps of layer by step."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from bridge.inspect import history
from bridge.inspect.report.heat_maps import HeatMap, heat_map
from bridge.inspect.report.run import LoggedRun
from bridge.inspect.report.suspects import ROLE_NAMES, SIZES, Series, Spread, Suspect, find_spread, find_suspects
from bridge.settings import user_path
from bridge.training.versioned import require_format


@dataclass
class LayerReport:
    """What the page shows about one run's layers."""

    run: LoggedRun
    suspects: list[Suspect]
    maps: list[HeatMap]
    spread: Spread | None
    origin: str | None
    """Where a non-finite value began, by the name that it has in the heat maps."""
    origin_rows: set[str]


def _short(layer: str) -> str:
    return layer.removeprefix("model.").removeprefix("module.").removeprefix("decoder.")


def _read_series(path: Path) -> Series:
    series: Series = defaultdict(dict)
    for number, entry in history.read_lines(path):
        require_format(path, entry.get("format"), history.STATISTICS_FORMAT)
        try:
            for layer, roles in entry["layers"].items():
                for role, values in roles.items():
                    for statistic, value in values.items():
                        numbers = list(map(float, value)) if statistic == "expert_load" else float(value)
                        series[_short(layer), role, statistic][entry["step"]] = numbers
        except (KeyError, AttributeError, TypeError, ValueError, OverflowError):
            raise history.damaged_line(path, number) from None
    return series


def _heat_maps(series: Series) -> list[HeatMap]:
    """For each role, the most telling statistic that was logged."""
    maps = []
    for role, role_name in ROLE_NAMES.items():
        logged = [statistic for _, its_role, statistic in series if its_role == role and statistic != "expert_load"]
        if not logged:
            continue
        chosen = next(statistic for statistic in ("update_ratio", *SIZES, *logged) if statistic in logged)
        layers = {layer: values for (layer, *key), values in series.items() if key == [role, chosen]}
        maps.append(heat_map(f"{role_name.capitalize()}: {chosen}", layers))
    return maps


def _rows_of(module: str, layers: set[str]) -> set[str]:
    """A module without weights, such as the attention itself, has no row. Those of the block around it stand in."""
    inside = {layer for layer in layers if layer == module or layer.startswith(f"{module}.")}
    parent = module.rpartition(".")[0]
    is_block = module.rpartition(".")[2].isdigit()
    return inside if inside or is_block or not parent else _rows_of(parent, layers)


def _layer_report(run: LoggedRun) -> LayerReport | None:
    log_dir = run.settings.get("tensor_inspect.log_dir")
    folder = user_path(str(log_dir)) if log_dir else run.folder.inspection
    series = _read_series(folder / history.FILE)
    if not series:
        return None
    spread = find_spread(series)
    if run.failure:
        # The trace watched every module, and so knows better than the statistics.
        origin = _short(run.failure.layer) if run.failure.layer else None
    else:
        origin = spread.first_layer if spread else None
    origin_rows = _rows_of(origin, {layer for layer, _, _ in series}) if origin else set()
    return LayerReport(run, find_suspects(series), _heat_maps(series), spread, origin, origin_rows)


def layer_reports(runs: list[LoggedRun]) -> list[LayerReport]:
    """A report for each run that has logged layer statistics."""
    return [report for report in map(_layer_report, runs) if report]
