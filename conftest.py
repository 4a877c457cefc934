import functools
import gc
import itertools
import logging
import os
import re
import sys
from importlib.metadata import EntryPoints

import pytest

from harness.plugins import remember_entry_points


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where the tests train")
    parser.addoption("--precision", choices=["fp32", "bf16"], help="for runs that set none; on a CPU, fp32 by default")


def pytest_configure(config):
    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
    os.environ["OMP_NUM_THREADS"] = "1"  # on any number of cores, sums are then added in one order
    remember_entry_points()
    gc.disable()  # until the tests and their libraries are imported
    on_cpu = config.getoption("device") == "cpu"
    # A run's default follows from the processor, and no test's result may.
    precision = config.getoption("precision") or ("fp32" if on_cpu else None)
    if precision:
        os.environ["BRIDGE_FAST_BF16"] = "1" if precision == "bf16" else "0"
    if on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    import torch

    if not torch.cuda.is_available():
        pytest.exit("No CUDA GPU is visible, so no GPU test can run.", returncode=2)
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the equalities are stated for true fp32


def pytest_collection_modifyitems(items):
    from bridge.models.nemotron_omni.tiny import has_nemotron

    if not has_nemotron():
        for item in items:
            if re.search(r"bridge-omni/|test_omni\.py|\[omni]", item.nodeid):
                item.add_marker(pytest.mark.skip("this version of transformers lacks Nemotron Omni"))


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_runtest_setup():
    # Every run ends with a collection, which takes a second if it has to search the libraries.
    # Once is not enough: tests import more of them, and Energon's loader unfreezes everything.
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    from bridge.training.runtime.quiet import silence_libraries

    os.environ["BRIDGE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    silence_libraries()
    logging.disable(logging.DEBUG)  # pytest would keep two of torch's records for every tensor that is saved


@pytest.fixture(scope="session")
def need_devices(pytestconfig):
    def need(count):
        import torch

        if pytestconfig.getoption("device") == "cuda" and torch.cuda.device_count() < count:
            pytest.skip(f"{os.environ['PYTEST_CURRENT_TEST']} needs {count} GPUs, not {torch.cuda.device_count()}")

    return need


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    """The folder of a model from `harness.models`, with any further settings."""
    from bridge.models.language.tiny import write_model
    from harness.models import MAPPED, WRAPPED

    @functools.cache
    def folder(name="llama", **settings):
        model_type = name.partition("-")[0]
        return write_model(tmp_path_factory.mktemp(name), model_type, **(MAPPED | WRAPPED)[name] | settings)

    return folder


@pytest.fixture(scope="session")
def configure(toy_model, tmp_path_factory):
    """Three fp32 steps of a tiny recipe in file order, in a new folder. Takes dotted overrides."""
    from bridge.training.recipes import load_config

    root = tmp_path_factory.mktemp("runs")
    numbers = itertools.count()

    def config(changes=None, model="llama", recipe="sft-tiny"):
        defaults = {
            "output": root / str(next(numbers)),
            # Dotted keys, so that a test's own `model` mapping adds to these and does not replace them.
            "model.source": toy_model(model),
            "model.precision": "fp32",
            "model.compile": False,
            "model.dropout": False,
            "data.shuffle": False,
            "train.steps": 3,
            "train.batch_size": 6,
            "optimizer.lr": 1e-3,
            "logging.tensorboard": False,
        }
        return load_config(recipe, defaults | (changes or {}))

    return config


@pytest.fixture
def bridge(monkeypatch, capsys, tmp_path):
    """Runs the command in this process and in a new folder. Gives its exit status, its output and its errors."""
    from bridge.training.cli import main

    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["bridge", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def uninstall(monkeypatch):
    """Hides a package's entry points from this process."""
    from bridge.training import plugins

    def hide(package):
        installed = plugins.installed

        def remaining(group):
            return EntryPoints(point for point in installed(group) if point.dist.name != package)

        monkeypatch.setattr(plugins, "installed", remaining)

    return hide


@pytest.fixture(scope="session")
def workers():
    from harness.ranks import Ranks

    ranks = Ranks()
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def run(need_devices, workers):
    """Trains a config on real ranks, and returns its metrics. A run that is set to compile fails unless it does."""
    from harness.compiling import train_as_configured
    from harness.runs import read_metrics

    def train_on(config, ranks=1, callbacks=()):
        need_devices(ranks)
        if ranks == 1:
            train_as_configured(config, callbacks)
        else:
            workers.run(ranks, train_as_configured, config, callbacks)
        return read_metrics(config.output)

    return train_on
