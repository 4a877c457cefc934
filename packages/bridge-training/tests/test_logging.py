import gzip
import json
import re
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bridge.errors import ConfigError
from bridge.training.overrides import override
from harness.runs import column, load_plainly, plain_loop

PARTS = {f"{phase}_seconds" for phase in ("data", "compute", "communication", "optimizer")}
KEYS = {"step", "loss", "grad_norm", "lr", "tokens", "label_tokens", "seconds", *PARTS}


def test_metrics_reach_the_file_the_terminal_and_tensorboard(configure, run, capsys):
    config = configure({"logging": {"tensorboard": True, "peak_tflops": 0.1}, "train.steps": 4})
    run(override(config, {"train.steps": 2}))
    steps = run(config)
    assert [step.keys() for step in steps] == [KEYS] * 4
    assert re.search(r"step 4/4  loss \d\.\d{4}  [\d,]+ tokens/s  MFU [\d.]+%  0:00:00 left\n", capsys.readouterr().out)
    events = EventAccumulator(f"{config.output}/tensorboard").Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert [event.value for event in events] == pytest.approx(column(steps))


def test_a_terminal_gets_a_bar(configure, run, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    run(configure())
    assert re.search(r"3/3.*━.*loss.*tokens/s.*left", capsys.readouterr().out)


def test_validation_is_the_mean_over_all_its_labels(configure, run):
    config = configure({"optimizer.lr": 0, "train.steps": 5, "train.validate_every": 3})
    steps = run(override(config, {"data.validation": config.data.train}))
    assert [step["step"] for step in steps if "val_loss" in step] == [1, 3, 5]
    everything = override(config, {"train.steps": 1, "train.batch_size": 128})
    assert steps[0]["val_loss"] == pytest.approx(
        plain_loop(load_plainly(config.model.source), everything)[0]["loss"], abs=1e-4
    )


def test_metrics_reach_an_offline_wandb_run(configure, run):
    config = configure({"logging.wandb_project": "tests"})
    steps = run(config)
    (log,) = Path(config.output).glob("wandb/offline-run-*/*.wandb")
    assert all(json.dumps(loss).encode() in log.read_bytes() for loss in column(steps))


def test_wandb_being_down_is_a_warning_and_a_missing_login_an_error(configure, run, monkeypatch, capsys):
    import wandb

    config = configure({"logging.wandb_project": "tests"})
    monkeypatch.setattr(wandb, "init", Mock(side_effect=wandb.errors.UsageError("No API key.")))
    with pytest.raises(ConfigError, match="No API key"):
        run(config)
    monkeypatch.setattr(wandb, "init", Mock(side_effect=wandb.errors.CommError("Timed out.")))
    assert len(run(config)) == 3
    assert "Warning: Cannot start W&B" in capsys.readouterr().err


def test_the_parts_of_a_step_do_not_overlap(configure, run, capsys):
    for step in run(configure()):
        assert all(step[part] > 0 for part in PARTS)
        assert sum(step[part] for part in PARTS) <= step["seconds"]
    assert re.search(r"data \d+%, compute \d+%, communication \d+%, optimizer \d+%", capsys.readouterr().out)


def test_chosen_steps_are_traced_and_unchanged(configure, run, capsys):
    config = configure({"logging.trace_steps": [2, 7]})
    assert column(run(config)) == column(run(configure()))
    assert "names step 7" in capsys.readouterr().out
    (trace,) = Path(config.output, "traces").iterdir()
    assert trace.name == "step-2-rank-0.json.gz"
    names = {event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    assert names >= {"aten::mm", *(f"bridge.{part.removesuffix('_seconds')}" for part in PARTS)}
