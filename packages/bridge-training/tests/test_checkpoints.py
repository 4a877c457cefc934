import json
import pickle
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from bridge.data.config import DataConfig
from bridge.data.prepare import prepare
from bridge.errors import CheckpointError, ConfigError, NonFiniteError
from bridge.models.language.tiny import exercises, write_rows
from bridge.training.callbacks import Callback
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.export import export
from bridge.training.overrides import override
from bridge.training.train import train
from harness.runs import column, read_metrics


class RowsSeen(Callback):
    def __init__(self):
        self.origins = []

    def on_step_end(self, state):
        self.origins.append(state.batch.origins)


def without_times(steps):
    return [{name: value for name, value in step.items() if not name.endswith("seconds")} for step in steps]


@pytest.mark.parametrize("sharded", [False, True], ids=["files", "shards"])
def test_twenty_steps_equal_ten_and_ten(configure, tmp_path, sharded):
    sources = []
    for seed, (count, weight) in enumerate([(45, 3), (1, 1)]):
        path = write_rows(
            tmp_path / f"{seed}.jsonl", [{"prompt": q, "completion": a} for q, a in exercises(count, seed)]
        )
        if sharded:
            prepare(DataConfig(train=path), path := path.with_suffix(""), rows_per_shard=8)
        sources.append({"path": path, "weight": weight})
    settings = {"data": {"train": sources, "shuffle": True, "workers": 2}, "train.steps": 20}
    whole, halves, rows, resumed_rows = configure(settings), configure(settings), RowsSeen(), RowsSeen()
    train(whole, [rows])
    train(override(halves, {"train.steps": 10}), [resumed_rows])
    train(halves, [resumed_rows])
    assert resumed_rows.origins == rows.origins
    assert without_times(read_metrics(halves.output)) == without_times(read_metrics(whole.output))


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("gpt2", {"model.dropout": True}),
        ("llama", {"lora": {"rank": 2, "dropout": 0.5}, "model.recompute": True}),
        ("nemotron_h", {"model.precision": "bf16"}),
        ("mixtral", {"checkpoint": {"every": 1, "background": True}}),
    ],
)
def test_resuming_is_exact_with_dropout_bf16_and_background_saves(configure, run, model, changes):
    settings = changes | {
        "train.steps": 4,
        "optimizer.schedule": "cosine",
        "checkpoint.every": 1,
        "checkpoint.keep": None,
    }
    config = configure(settings, model)
    whole, folder = run(config), RunFolder(config.output)
    for step in (2, 3, 4):
        folder.checkpoint(step).rename(folder.unfinished(step))
    with folder.metrics.open("a") as file:
        file.write('{"step": 5, "lo')
    assert without_times(run(config)) == without_times(whole)


def test_saving_writes_from_the_optimizers_own_memory(configure, monkeypatch):
    written, save = [], torch.save

    class Places(Callback):
        def on_step_end(self, state):
            held = state.optimizer.state_pieces()
            self.addresses = {t.data_ptr() for h in held for t in (h.weight, h.exp_avg, h.exp_avg_sq)}

    monkeypatch.setattr(torch, "save", lambda tensor, file: (written.append(tensor), save(tensor, file)))
    train(configure(), [places := Places()])
    assert {tensor.data_ptr() for tensor in written} == places.addresses


def test_retention_and_a_finished_run(configure, run, capsys):
    config = configure({"train.steps": 7, "checkpoint": {"every": 2, "keep": 2}})
    steps = run(config)
    assert sorted(path.name for path in RunFolder(config.output).checkpoints.iterdir()) == ["step-6", "step-7"]
    assert run(config) == steps
    assert "Raise train.steps" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="already at step 7"):
        run(override(config, {"train.steps": 5}))


def test_a_changed_run_is_refused_and_left_whole(configure, run, toy_model, tmp_path, capsys):
    config = configure({"train.steps": 1})
    run(config)
    longer, saved = override(config, {"train.steps": 2}), RunFolder(config.output).config.read_text()
    other_rows = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}])
    changes = {
        "model.source": toy_model(seed=1),
        "data.train": other_rows,
        "train.seed": 1,
        "train.batch_size": 2,
        "lora.rank": 2,
    }
    for key, value in changes.items():
        with pytest.raises(CheckpointError, match=f"{key} has changed since step 1"):
            run(override(longer, {key: value}))
    assert RunFolder(config.output).config.read_text() == saved

    (moved := tmp_path / "moved.jsonl").write_bytes(Path(config.data.train).read_bytes())
    assert column(run(override(longer, {"data.train": moved, "optimizer.lr": 0.5})), "lr") == [1e-3, 0.5]
    assert "optimizer.lr was 0.001 and is now 0.5" in capsys.readouterr().out


def test_someone_elses_folder_is_not_overwritten(configure, run, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(CheckpointError, match="not a Bridge run"):
        run(configure({"output": tmp_path}))
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_non_finite_loss_stops_before_the_update(configure, run):
    class Spoil(Callback):
        def on_step_end(self, state):
            if state.step == 3:
                state.model[0].module.decoder.final_norm.register_forward_hook(lambda module, x, y: y * torch.nan)

    config = configure({"train.steps": 5, "checkpoint.every": 2})
    with pytest.raises(NonFiniteError, match=r"Step 4 has loss nan.*step 2 is intact.*chats.jsonl, line 19"):
        train(config, [Spoil()])
    assert column(run(config)) == column(run(configure({"train.steps": 5})))


def test_weights_that_overflow_never_replace_a_good_checkpoint(configure, run):
    config = configure({"train.steps": 1, "checkpoint.keep": 1})
    run(config)
    with pytest.raises(NonFiniteError, match="not saved"):
        run(override(config, {"train.steps": 2, "optimizer.lr": 1e39}), ranks=2)
    assert RunFolder(config.output).saved_steps() == [1]


@contextmanager
def files_limited_to(size):
    previous, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_write_leaves_the_last_checkpoint(configure, run, capsys, background):
    config = configure({"train.steps": 4, "checkpoint": {"every": 1, "keep": 1, "background": background}})
    run(override(config, {"train.steps": 1}))
    with files_limited_to(500_000), pytest.raises(CheckpointError, match=r"Cannot write.*step 1 is intact"):
        run(config)
    assert [path.name for path in RunFolder(config.output).checkpoints.iterdir()] == ["step-1"]
    assert column(run(config)) == column(run(configure({"train.steps": 4})))


@pytest.mark.parametrize("damage", ["index", "tensors", "cut", "missing", "newer"])
def test_a_damaged_or_hostile_checkpoint_is_named_and_runs_nothing(configure, run, tmp_path, damage):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    config = configure({"train.steps": 1})
    run(config)
    folder = RunFolder(config.output).checkpoint(1)
    # Whoever plants code can write checksums too, so these must be refused without them.
    (folder / "checksums.json").unlink()
    (folder / "state.json").write_text(json.dumps(json.loads((folder / "state.json").read_text()) | {"format": 1}))
    (tensors,) = folder.glob("*.distcp")
    if damage == "index":
        (folder / ".metadata").write_bytes(pickle.dumps(Trap()))
    elif damage == "tensors":
        with tensors.open("r+b") as file:
            for place in pickle.loads((folder / ".metadata").read_bytes()).storage_data.values():
                file.seek(place.offset)
                file.write(pickle.dumps(Trap()))
    elif damage == "cut":
        tensors.write_bytes(tensors.read_bytes()[:1000])
    elif damage == "missing":
        tensors.unlink()
    else:
        (folder / "state.json").write_text(json.dumps({"format": 3}))
    for action in (lambda: run(override(config, {"train.steps": 2})), lambda: export(config.output, tmp_path / "out")):
        with pytest.raises(CheckpointError, match="has format 3" if damage == "newer" else "step-1 is damaged"):
            action()
    assert list(tmp_path.iterdir()) == []
