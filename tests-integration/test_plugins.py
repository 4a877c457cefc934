"""The engine finds other packages only through entry points, and says which one to install."""

import math
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from bridge.errors import ConfigError, NonFiniteError
from bridge.training import cli, plugins
from bridge.training.callbacks import Callback
from bridge.training.recipes import load_config

PACKAGES = Path(__file__).parents[1] / "packages"
GROUPS = ("bridge.recipes", "bridge.tasks", "bridge.config_readers", "bridge.addons", "bridge.commands")


class Poison(Callback):
    def on_step_start(self, state):
        next(state.model[0].parameters()).data.fill_(math.nan)


def test_the_suggestions_are_what_the_packages_offer():
    offered = {group: {} for group in GROUPS}
    for path in PACKAGES.glob("*/pyproject.toml"):
        project = tomllib.loads(path.read_text())["project"]
        if project["name"] != "bridge-training":
            for group in GROUPS:
                offered[group] |= dict.fromkeys(project["entry-points"].get(group, ()), project["name"])
    assert tomllib.loads(Path(plugins.__file__).with_name("suggestions.toml").read_text()) == offered


def test_a_recipe_or_task_that_is_not_installed_names_its_package(uninstall, tmp_path):
    uninstall("bridge-diffusion")
    (tmp_path / "run.yaml").write_text("task: flux")
    for name in ("wan-tiny", tmp_path / "run.yaml"):
        with pytest.raises(ConfigError, match="pip install packages/bridge-diffusion"):
            load_config(name)


def test_a_command_that_is_not_installed_names_its_package(uninstall, monkeypatch):
    uninstall("bridge-inspect")
    monkeypatch.setattr(cli, "app", typer.Typer())
    cli.app.command()(cli.recipes)
    cli._add_commands_of_packages()
    refusal = CliRunner().invoke(cli.app, ["inspect", "run", "--out", "page.html"]).exception
    assert isinstance(refusal, ConfigError)
    assert "pip install packages/bridge-inspect" in str(refusal)
    assert "inspect" not in CliRunner().invoke(cli.app, ["--help"]).output


def test_without_a_tracer_a_nan_names_its_rows_and_the_package(uninstall, configure, run):
    uninstall("bridge-inspect")
    with pytest.raises(NonFiniteError, match=r"Its rows: .*line 1.*bridge-inspect finds the layer"):
        run(configure(), callbacks=[Poison()])


def test_an_add_on_surrounds_the_run_and_may_explain_a_nan(configure, run, monkeypatch):
    events = []

    class Explaining(Callback):
        def explain_non_finite(self, state):
            events.append("asked")
            return "The sensor was unplugged."

    @contextmanager
    def attach(config, runtime, folder):
        events.append("entered")
        try:
            yield [Explaining()]
        finally:
            events.append("left")

    monkeypatch.setattr(plugins, "offered", lambda group: [attach] if group == "bridge.addons" else [])
    with pytest.raises(NonFiniteError, match=r"The sensor was unplugged\. If the weights"):
        run(configure(), callbacks=[Poison()])
    assert events == ["entered", "asked", "left"]


@pytest.mark.parametrize("reads_weights", [True, False])
def test_weights_are_gathered_late_only_if_no_callback_reads_them(configure, run, monkeypatch, reads_weights):
    from bridge.models.language.task import LanguageTask
    from bridge.training.data_parallel import DataParallelModel

    overlapped = []
    of_task = type("OfTask", (Callback,), {"reads_weights": reads_weights})
    monkeypatch.setattr(LanguageTask, "callbacks", lambda task: [of_task()])
    monkeypatch.setattr(DataParallelModel, "overlap_gathering", lambda model: overlapped.append(model))
    run(configure({"parallel.overlap": True, "train.steps": 1}))
    assert bool(overlapped) != reads_weights
