"""Rows, losses and callbacks that a program hands to `train`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch.nn.functional as F

from bridge.errors import ConfigError, DataError
from bridge.models.language.tiny import more_tiny_files
from bridge.nn import loss as fused_loss
from bridge.training.callbacks import Callback
from bridge.training.overrides import override
from bridge.training.train import train
from harness import runs
from harness.forks import run_forked
from harness.runs import assert_same_run, chatml_batches, load_plainly, plain_loop, read_metrics


@pytest.mark.parametrize("kind", ["list", "dataset", "tokens", "tokens in a dataset"])
def test_rows_in_memory_train_as_their_file_does(configure, run, kind):
    config = configure()
    rows = [json.loads(line) for line in Path(config.data.train).read_text().splitlines()]
    if "tokens" in kind:
        labelled = (row for batch in chatml_batches(config) for row in batch)
        rows = [{name: np.array(values[0].cpu()) for name, values in row.items()} for row in labelled]
    if "dataset" in kind:
        rows = pytest.importorskip("datasets").Dataset.from_list([rows[0], *rows]).select(range(1, 19))
    train(override(config, {"train.steps": 2}), data=rows, validation=rows)
    train(config, data=rows, validation=rows)
    assert_same_run(read_metrics(config.output), run(configure()))


def test_rows_that_are_no_list_or_hold_objects_are_refused(configure):
    with pytest.raises(DataError, match=r"data\.train should be a list of rows .* and is a dict"):
        train(configure(), data={"text": ["a"]})
    with pytest.raises(DataError, match=r"data\.train, row 2: it holds a object"):
        train(configure(), data=[{"text": "a"}, {"text": object()}])


def smoothed(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.3)


@pytest.mark.parametrize(("model", "ranks", "changes"), [("qwen3", 2, {"parallel.tensor": 2}), ("gemma2", 1, {})])
def test_a_loss_of_the_users_equals_a_plain_loop(configure, run, monkeypatch, model, ranks, changes):
    def row_loss(model, row):
        logits, labels = model(input_ids=row["input_ids"]).logits[0, :-1], row["labels"][0, 1:]
        return smoothed(logits[labels >= 0], labels[labels >= 0]).mean()

    monkeypatch.setattr(runs, "row_loss", row_loss)
    monkeypatch.setitem(fused_loss.LOGITS_PER_CHUNK, "cpu", 8 * 320 * 50)  # several chunks
    config = configure(changes | {"train.loss": f"{__file__}:smoothed"}, model)
    assert_same_run(run(config, ranks), plain_loop(load_plainly(config.model.source), config))


def test_a_loss_that_takes_its_own_mean_is_refused(configure):
    with pytest.raises(ConfigError, match="should give one loss for each of its"):
        train(configure(), loss=F.cross_entropy)


CALLBACK = """
import json
from bridge.training.callbacks import Callback

class Diary(Callback):
    def __init__(self):
        self.events = []

    def on_validation(self, state):
        self.events.append(f"validated {state.step} {'val_loss' in state.metrics}")

    def on_save(self, state, checkpoint):
        self.events.append(f"saved {checkpoint.name} {checkpoint.is_dir()}")

    def on_train_end(self, state):
        json.dump(self.events, open(f"rank{state.runtime.rank}.json", "w"))

    def state_dict(self):
        return self.events

    def load_state_dict(self, values):
        self.events = values
"""


def test_named_callbacks_run_on_every_rank_and_keep_their_state(configure, need_devices, tmp_path):
    need_devices(2)
    (tmp_path / "mine.py").write_text(CALLBACK)
    config = configure({"callbacks": "mine:Diary", "data.validation_share": 0.1})
    (tmp_path / "run.yaml").write_text(config.to_yaml())
    for steps in (2, 3):
        command = [
            "-m",
            "bridge.training.cli",
            "train",
            "run.yaml",
            f"train.steps={steps}",
            "--nproc",
            "2",
        ]
        assert run_forked(command, cwd=tmp_path).returncode == 0
    expected = [*(f"validated {step} True" for step in range(4)), "saved step-3 True"]
    assert [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)] == [expected] * 2


def test_ranks_that_first_load_a_tiny_recipe_together_all_get_its_model(workers, need_devices, monkeypatch, tmp_path):
    need_devices(2)
    monkeypatch.setenv("BRIDGE_CACHE", str(tmp_path))
    folder, _ = workers.run(2, more_tiny_files)
    assert (folder / "teacher/config.json").is_file()


def test_a_state_that_is_not_json_is_refused(configure):
    class Hoarder(Callback):
        def state_dict(self):
            return {1, 2}

    with pytest.raises(ConfigError, match=r"Hoarder.state_dict\(\) must give JSON values"):
        train(configure(), [Hoarder()])
