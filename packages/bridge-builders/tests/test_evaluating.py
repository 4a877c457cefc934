"""`evaluate`, `predict` and `compute_loss_func`, against transformers' own trainer."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from bridge.builders import build_trainer
from bridge.builders.configs import TrainerType, TrainingParams
from harness.builders import build_all, read_lines
from harness.runs import assert_same_run, column, read_metrics

REPLIES_ONLY = {"data.train.collator_name": "text_completions_only_with_padding"}


def smoothed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    total = nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum", label_smoothing=0.2)
    return total / num_items_in_batch


def accuracy(found):
    labels = found.label_ids[:, 1:]
    return {"accuracy": (found.predictions[:, :-1].argmax(-1) == labels)[labels >= 0].mean()}


def twin_in_transformers(ours, folder, **arguments):
    settings = transformers.TrainingArguments(
        folder / "theirs",
        max_steps=3,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=100,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        learning_rate=1e-3,
        logging_steps=1,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    return transformers.Trainer(
        copy.deepcopy(ours.model), settings, ours.data_collator, ours.train_dataset, **arguments
    )


@pytest.fixture
def validated(rows):
    held_out = [{"dataset_name": "text_sft", "dataset_path": str(rows / "chats.jsonl"), "split": "train[-11:]"}]
    return {"data.validation.datasets": held_out, "training.eval_strategy": "steps"}


def test_evaluate_and_predict_equal_those_of_transformers(oumi, validated, tmp_path):
    ours = build_all(oumi(REPLIES_ONLY | validated), compute_metrics=accuracy)
    before = ours.evaluate()
    ours.train()
    after = ours.evaluate()
    expected = twin_in_transformers(ours, tmp_path, compute_metrics=accuracy).predict(ours.eval_dataset)
    assert after["eval_loss"] == pytest.approx(expected.metrics["test_loss"], abs=1e-5)
    assert after["eval_loss"] == pytest.approx(read_metrics(tmp_path / "run")[-1]["val_loss"], abs=1e-5)
    assert after["eval_loss"] < before["eval_loss"] - 0.1
    assert after["eval_accuracy"] == expected.metrics["test_accuracy"] > 0
    assert ours.state.log_history[-1] == after | {"step": 3}

    found = ours.predict(ours.eval_dataset)
    np.testing.assert_array_equal(found.label_ids, expected.label_ids)
    is_label = found.label_ids >= 0
    np.testing.assert_allclose(found.predictions[is_label], expected.predictions[is_label], atol=1e-4)
    assert found.metrics["test_loss"] == after["eval_loss"]


def test_evaluate_takes_named_sets_of_chats_and_leaves_the_model_as_it_was(oumi, rows):
    chats = read_lines(rows / "chats.jsonl")
    trainer = build_all(oumi(model="gpt2"), train_dataset=None, data_collator=None)
    trainer.model.train()
    found = trainer.evaluate({"a": chats[:3], "b": chats[3:5], "again": chats[:3]})
    assert found["eval_a_loss"] == found["eval_again_loss"] != found["eval_b_loss"]  # so dropout was off
    assert trainer.model.training
    with pytest.raises(ValueError, match="test_dataset, row 2"):
        trainer.predict([chats[0], {"messages": 3}])
    with pytest.raises(ValueError, match="needs an eval_dataset"):
        trainer.evaluate()


def test_a_module_predicts_without_labels():
    model = nn.Linear(2, 3)
    points = torch.randn(5, 2)
    trainer = build_trainer(TrainerType.HF, None)(model, TrainingParams(per_device_eval_batch_size=2))
    found = trainer.predict([{"input": point} for point in points])
    np.testing.assert_allclose(found.predictions, model(points).detach(), atol=1e-6)
    assert found.label_ids is None
    assert "test_loss" not in found.metrics


def test_dpo_evaluates_to_the_validation_of_its_final_weights(oumi, rows, tmp_path):
    changes = {"training": {"trainer_type": "TRL_DPO", "eval_strategy": "steps"}}
    trainer = build_all(oumi(changes, data="pairs"), eval_dataset=read_lines(rows / "pairs.jsonl")[:2])
    with pytest.raises(ValueError, match=r"call train\(\) first"):
        trainer.evaluate()
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == read_metrics(tmp_path / "run")[-1]["val_loss"]
    with pytest.raises(ValueError, match="only inside a run"):
        trainer.predict(trainer.eval_dataset)


def test_a_loss_function_trains_as_in_transformers(oumi, rows, tmp_path):
    ours = build_all(oumi(REPLIES_ONLY), compute_loss_func=smoothed_loss)
    theirs = twin_in_transformers(ours, tmp_path, compute_loss_func=smoothed_loss)
    theirs.train()
    ours.train()
    for name in ("loss", "grad_norm"):
        expected = column(theirs.state.log_history[:3], name)
        assert column(ours.state.log_history, name) == pytest.approx(expected, rel=1e-4)
    expected_loss = theirs.evaluate(ours.train_dataset)["eval_loss"]
    assert ours.evaluate(ours.train_dataset)["eval_loss"] == pytest.approx(expected_loss, abs=1e-4)

    config = oumi({"training.trainer_kwargs.assistant_only_loss": True}, folder="chats")
    build_all(config, train_dataset=read_lines(rows / "chats.jsonl"), compute_loss_func=smoothed_loss).train()
    assert_same_run(read_metrics(tmp_path / "chats/run"), read_metrics(tmp_path / "run"))


def test_a_loss_function_must_give_one_number(oumi):
    with pytest.raises(ValueError, match=r"one number, and returned a tensor of shape \(2,\)"):
        build_all(oumi(), compute_loss_func=lambda outputs, labels, **_: outputs.logits.sum((1, 2))).train()


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({"logging_strategy": "epoch", "logging_first_step": True}, [1, 6, 7]), ({"logging_strategy": False}, [])],
)
def test_logging_strategies(oumi, settings, steps):
    trainer = build_all(oumi({"training": settings | {"max_steps": 7}}))
    trainer.train()
    assert column(trainer.state.log_history, "step") == steps
