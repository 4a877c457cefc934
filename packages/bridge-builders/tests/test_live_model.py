"""What a script's callbacks see of the model, and how they choose its best step."""

import copy

import pytest
import torch
import transformers
from torch import nn

from bridge.builders import build_trainer
from bridge.builders.configs import TrainerType, TrainingParams
from bridge.builders.engine import live_model
from bridge.errors import ConfigError
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.export import export
from bridge.training.recipes import load_config
from bridge.training.train import train
from harness.builders import build_all
from harness.runs import column, read_metrics, stored_tensors

SCORES = [1, 3, 2, 2, 9]
CONSTANT = {"training.lr_scheduler_type": "constant"}
LORA = {"training.use_peft": True, "peft": {"lora_r": 4, "lora_target_modules": ["q_proj", "down_proj"]}}


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def watcher(event):
    """A callback that handles this event alone, and keeps the model's weights by step."""
    seen = {}

    def handle(self, args, state, control, **kwargs):
        seen[state.global_step] = snapshot(kwargs["model"])

    return type("Watcher", (transformers.TrainerCallback,), {event: handle})(), seen


@pytest.fixture
def validated(rows):
    held_out = [{"dataset_name": "text_sft", "dataset_path": str(rows / "chats.jsonl"), "sample_count": 2}]
    return {"data.validation.datasets": held_out, "training.eval_strategy": "steps", "training.eval_steps": 1}


@pytest.mark.parametrize(
    ("event", "model", "changes"),
    [
        ("on_step_end", "llama", {}),
        ("on_save", "llama", LORA),
        ("on_evaluate", "gpt2", {}),
        ("on_log", "mixtral", {"model.freeze_layers": ["layers.0"]}),
    ],
)
def test_a_callback_sees_the_weights_of_its_step(oumi, validated, event, model, changes):
    settings = CONSTANT | validated | changes | {"training.save_steps": 1}
    shorter = build_all(oumi(settings | {"training.max_steps": 2}, model, folder="shorter"))
    start = copy.deepcopy(shorter.model)
    shorter.train()
    callback, seen = watcher(event)
    trainer = build_all(oumi(settings | {"training.max_steps": 3}, model), model=start, callbacks=[callback])
    trainer.train()
    assert_equal(seen[2], shorter.model.state_dict())
    assert_equal(seen[3], trainer.model.state_dict())


@pytest.mark.parametrize("changes", [{}, LORA])
def test_a_callback_may_move_the_model(oumi, changes):
    class Moves(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            model.double().float()  # like a trip to a GPU and back, this replaces every tensor

    plain = build_all(oumi(changes, folder="plain"))
    moved = build_all(oumi(changes), model=copy.deepcopy(plain.model), callbacks=[Moves()])
    plain.train()
    moved.train()
    assert_equal(moved.model.state_dict(), plain.model.state_dict())


def test_weights_are_copied_only_for_events_that_a_callback_handles(oumi, monkeypatch):
    steps, read = [], live_model.LiveWeights
    monkeypatch.setattr(live_model, "LiveWeights", lambda state: steps.append(state.step) or read(state))
    callback, _ = watcher("on_train_end")
    build_all(oumi({"training.max_steps": 3}), callbacks=[callback]).train()
    assert steps == [3]


def test_after_an_error_the_same_trainer_resumes(oumi):
    class FailsOnce(transformers.TrainerCallback):
        has_failed = False

        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2 and not self.has_failed:
                self.has_failed = True
                raise ZeroDivisionError

    trainer = build_all(oumi({"training.max_steps": 3}), callbacks=[FailsOnce()])
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    trainer.train()
    unbroken = build_all(oumi({"training.max_steps": 3}, folder="unbroken"))
    unbroken.train()
    assert_equal(trainer.model.state_dict(), unbroken.model.state_dict())


def test_running_statistics_reach_callbacks_and_still_reach_checkpoints(tmp_path):
    class Normed(nn.Sequential):
        def forward(self, point, labels):
            return nn.functional.cross_entropy(super().forward(point), labels)

    model = Normed(nn.BatchNorm1d(2), nn.Linear(2, 2))
    again = copy.deepcopy(model)
    points = torch.randn(16, 2, generator=torch.Generator().manual_seed(0)) + 5
    callback, seen = watcher("on_step_end")
    for each in (model, again):  # the second finds the run finished, and only reads its checkpoint
        arguments = TrainingParams(output_dir=tmp_path, max_steps=2, enable_tensorboard=False)
        rows = [{"point": point, "labels": 0} for point in points]
        build_trainer(TrainerType.HF, None)(each, arguments, train_dataset=rows, callbacks=[callback]).train()
    assert 0 < seen[1]["0.running_mean"].min() < seen[2]["0.running_mean"].min()
    assert_equal(again.state_dict(), seen[2])


@pytest.mark.parametrize("as_attributes", [False, True])
def test_early_stopping_fires_and_the_best_model_is_loaded(oumi, validated, as_attributes):
    settings = {"metric_for_best_model": "eval_score", "load_best_model_at_end": True}
    config = oumi(validated | {"training.max_steps": 8, "training.trainer_kwargs": {} if as_attributes else settings})
    for name, value in settings.items() if as_attributes else ():
        setattr(config.training, name, value)
    scores = iter(SCORES)
    at_each_validation, seen = watcher("on_evaluate")
    at_the_end, seen_last = watcher("on_train_end")
    callbacks = [transformers.EarlyStoppingCallback(2), at_each_validation, at_the_end]
    trainer = build_all(config, callbacks=callbacks, compute_metrics=lambda _: {"score": next(scores)})
    assert trainer.train().global_step == 4
    assert (trainer.state.best_metric, trainer.state.best_global_step) == (3, 2)
    assert_equal(trainer.model.state_dict(), seen[2])
    assert_equal(seen_last[4], seen[2])


def test_early_stopping_on_a_callbacks_own_score_survives_a_resume_and_a_rerun(oumi, validated):
    class Scores(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            metrics["eval_score"] = SCORES[state.global_step - 1]

    def last_step(max_steps):
        settings = {"training.max_steps": max_steps, "training.trainer_kwargs.metric_for_best_model": "score"}
        callbacks = [Scores(), transformers.EarlyStoppingCallback(2)]
        return build_all(oumi(validated | settings), callbacks=callbacks).train().global_step

    assert [last_step(3), last_step(8), last_step(8)] == [3, 4, 4]


def test_patience_without_an_eval_dataset_is_refused(oumi):
    config = oumi({"training.eval_strategy": "steps", "training.trainer_kwargs.bridge": {"train.patience": 2}})
    with pytest.raises(ConfigError, match="compares validations"):
        build_all(config).train()


def test_a_config_file_saves_its_best_model(oumi_file, validated, tmp_path):
    worst_is_best = {"load_best_model_at_end": True, "greater_is_better": True}
    config = load_config(oumi_file(validated | {"training.max_steps": 3, "training.trainer_kwargs": worst_is_best}))
    train(config)
    losses = column(read_metrics(config.output), "val_loss")
    assert max(losses) == losses[0]
    assert RunFolder(config.output).saved_steps() == [1, 3]
    export(config.output, tmp_path / "first", step=1)
    assert_equal(stored_tensors(tmp_path / "run"), stored_tensors(tmp_path / "first"))
