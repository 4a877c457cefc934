"""`bridge inspect`: one HTML page about a run, or about several side by side. It has no script and fetches nothing."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from bridge.errors import CheckpointError
from bridge.inspect.report import curves, heat_maps, layers, pictures, replies, tables
from bridge.inspect.report.run import LoggedRun, read_runs
from bridge.settings import user_path


def _render(runs: list[LoggedRun]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = tables.format_number
    return environment.get_template("page.html.jinja").render(
        runs=runs,
        scores=tables.scores(runs),
        charts=curves.charts(runs),
        speeds=tables.speeds(runs),
        differing_settings=tables.differing_settings(runs),
        shared_settings=tables.shared_settings(runs),
        replies=replies.read_replies(runs),
        galleries=pictures.galleries(runs),
        layer_reports=layers.layer_reports(runs),
        colour_ramp=heat_maps.RAMP,
    )


def write_report(run: str | Path | Sequence[str | Path], output: str | Path | None = None) -> Path:
    """Writes the page about one run or a list of them, and returns its path.

    By default that is `inspect/report.html` in the run, or `inspect/comparison.html` in the first of several.
    """
    runs = read_runs([run] if isinstance(run, str | Path) else run)
    page = _render(runs)
    default_name = "report.html" if len(runs) == 1 else "comparison.html"
    target = user_path(output) if output else runs[0].folder.inspection / default_name
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, "utf-8", "backslashreplace")
    except OSError as error:
        raise CheckpointError(f"Cannot write {target}: {error}. --out chooses another place.") from None
    return target
