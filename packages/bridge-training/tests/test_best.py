import json
import math
import os
import signal

import pytest
import torch

from bridge.errors import ConfigError
from bridge.training.best import Best, starting_record
from bridge.training.callbacks import Callback
from bridge.training.check import check
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.export import export
from bridge.training.overrides import override
from bridge.training.train import train
from harness.forks import BRIDGE, run_forked
from harness.probes import ScriptedScore
from harness.runs import column, read_metrics, stored_tensors

VALIDATED = {"data.validation_share": 0.05, "train.validate_every": 1, "model.layers": 1}
# The best is at step 4. Step 5 only equals it, and step 8 would beat it.
SCORES = [1, 3, 2, 5, 5, math.nan, 4, 9]
PATIENT = VALIDATED | {"train.steps": 8, "train.patience": 3, "checkpoint": {"best": "score", "keep": 1}}


class SignalAt(Callback):
    def __init__(self, step):
        self.step = step

    def before_update(self, state):
        if state.step + 1 == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("background", [False, True])
def test_the_best_step_is_kept_and_patience_ends_the_run(configure, capsys, background):
    config = configure(PATIENT | {"checkpoint.background": background})
    outcome = train(config, [ScriptedScore(SCORES)])
    assert (outcome.step, outcome.signal, outcome.best) == (7, None, Best("val_score", False, 4, 5.0, 3))
    assert RunFolder(config.output).saved_steps() == [4, 7]
    assert "The best val_score is 5.0000, at step 4" in capsys.readouterr().out

    assert train(config, [ScriptedScore(SCORES)]) == outcome
    assert "train.patience=3 has run out" in capsys.readouterr().out
    assert len(read_metrics(config.output)) == 7

    longer = train(override(config, {"train.patience": 4}), [ScriptedScore(SCORES)])
    assert (longer.step, longer.best.step) == (8, 8)
    assert RunFolder(config.output).saved_steps() == [8]


@pytest.mark.parametrize("step", [4, 6])
def test_a_signal_changes_neither_the_best_step_nor_the_last(configure, step):
    config = configure(PATIENT)
    assert train(config, [SignalAt(step), ScriptedScore(SCORES)]).signal == signal.SIGTERM
    outcome = train(config, [ScriptedScore(SCORES)])
    assert (outcome.step, outcome.best) == (7, Best("val_score", False, 4, 5.0, 3))


def test_a_validation_counts_though_a_later_callback_fails(configure):
    class FailsAtTheBest(Callback):
        def on_step_end(self, state):
            assert state.step != 4, "failed"

    config = configure(PATIENT)
    with pytest.raises(AssertionError, match="failed"):
        train(config, [ScriptedScore(SCORES), FailsAtTheBest()])
    assert train(config, [ScriptedScore(SCORES)]).best == Best("val_score", False, 4, 5.0, 3)


def test_resuming_without_the_keys_still_keeps_the_best_step(configure):
    config = configure(PATIENT)
    train(config, [ScriptedScore(SCORES)])
    train(override(config, {"train.patience": None, "checkpoint.best": None}))
    assert RunFolder(config.output).saved_steps() == [4, 8]


@pytest.mark.slow
def test_ranks_follow_the_score_of_rank_0(configure, run):
    config = configure(PATIENT | {"parallel.tensor": 2})
    assert len(run(config, 2, [ScriptedScore(SCORES)])) == 7
    assert RunFolder(config.output).saved_steps() == [4, 7]


def test_an_overfitted_run_exports_its_best_step(configure, tmp_path):
    train_rows, held_out = tmp_path / "train.jsonl", tmp_path / "held-out.jsonl"
    train_rows.write_text(json.dumps({"prompt": "Say it.", "response": "aaaa bbbb"}))
    held_out.write_text(json.dumps({"prompt": "Say it.", "response": "aaaa cdef"}))
    data = {"data.train": train_rows, "data.validation": held_out, "train.batch_size": 1, "optimizer.lr": 1e-2}
    config = configure(data | {"train.steps": 60, "train.validate_every": 1, "train.patience": 4})
    outcome = train(config)
    losses = column(read_metrics(config.output), "val_loss")
    best_step = 1 + losses.index(min(losses))
    assert 1 < best_step == outcome.step - 4

    result = run_forked([*BRIDGE, "export", config.output, tmp_path / "best", "--best"])
    assert f"Exported step {best_step} " in result.stdout
    shorter = override(config, {"output": tmp_path / "shorter", "train.steps": best_step, "train.patience": None})
    train(shorter)
    export(shorter.output, tmp_path / "expected")
    torch.testing.assert_close(stored_tensors(tmp_path / "best"), stored_tensors(tmp_path / "expected"), rtol=0, atol=0)

    with pytest.raises(ConfigError, match=r"trained with checkpoint\.best"):
        export(shorter.output, tmp_path / "none", best=True)
    with pytest.raises(ConfigError, match="--best or --step"):
        export(config.output, tmp_path / "none", best=True, step=1)


@pytest.mark.parametrize(
    ("settings", "metric", "lower_is_better"),
    [
        ({"best": "loss"}, "val_loss", True),
        ({"best": "val_wer"}, "val_wer", True),
        ({"best": "answer"}, "val_answer", False),
        ({"best": "val_reward_accuracy"}, "val_reward_accuracy", False),
        ({"best": "misses", "lower_is_better": True}, "val_misses", True),
    ],
)
def test_the_direction_follows_from_the_name(configure, settings, metric, lower_is_better):
    config = configure({"checkpoint": settings})
    of_another_metric = Best("val_other", lower_is_better, 3, 0.5)
    assert starting_record(config, of_another_metric) == Best(metric, lower_is_better)


@pytest.mark.parametrize("command", [check, train])
@pytest.mark.parametrize(
    "changes", [{"train.patience": 2}, VALIDATED | {"checkpoint.best": "loss", "train.validate_every": None}]
)
def test_a_run_without_validation_is_refused(configure, command, changes):
    with pytest.raises(ConfigError, match="compares validations, and this run has none"):
        command(configure(changes))


def test_a_misspelt_metric_stops_the_run_before_its_first_step(configure):
    config = configure(VALIDATED | {"checkpoint.best": "val_los"})
    with pytest.raises(ConfigError, match=r"measures no val_los\. .*val_loss"):
        train(config)
    assert RunFolder(config.output).saved_steps() == []
