import copy
import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

from bridge.builders import build_model, build_trainer, build_training_callbacks
from bridge.builders.configs import ModelParams, TrainerType, TrainingParams
from bridge.builders.registry import REGISTRY, RegistryType, register, register_dataset
from bridge.errors import CheckpointError
from bridge.training.export import export
from bridge.training.recipes import load_config
from bridge.training.runtime import hardware
from bridge.training.train import train
from harness.builders import build_all, read_lines
from harness.runs import assert_same_run, column, load_plainly, read_metrics


class StopAfter(transformers.TrainerCallback):
    def __init__(self, step):
        self.step, self.events = step, []

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == self.step

    def on_save(self, args, state, control, **kwargs):
        self.events.append(("save", state.global_step))

    def on_log(self, args, state, control, logs, **kwargs):
        logs["mine"] = 2 * state.global_step


def same_weights(first, second):
    return all(torch.equal(a, b) for a, b in zip(first.parameters(), second.parameters(), strict=True))


@pytest.mark.parametrize(
    ("model", "changes", "is_native"),
    [
        ("llama", {"data.train.collator_name": "text_completions_only_with_padding"}, True),
        ("llama", {"data.train.pack": True, "model.model_max_length": 200, "training.trainer_type": "HF"}, True),
        ("mixtral", {"model.freeze_layers": ["layers.0"], "training.trainer_type": "OUMI"}, True),
        ("llama", {"training.trainer_kwargs.packing": True, "training.max_steps": 1}, True),
        ("nemotron_h", {"training.max_steps": 1}, True),
        ("gpt2", {"model.model_kwargs": {"disable_dropout": True}}, False),
    ],
)
def test_a_script_trains_as_its_file_does_and_keeps_the_weights(oumi, tmp_path, capsys, model, changes, is_native):
    trainer = build_all(config := oumi(changes, model))
    trainer.train()
    assert ("runs in transformers" not in capsys.readouterr().out) == is_native
    train(load_config(tmp_path / "oumi.yaml", {"output": tmp_path / "file"}))
    assert_same_run(read_metrics(tmp_path / "run"), read_metrics(tmp_path / "file"))
    assert same_weights(trainer.model, load_plainly(tmp_path / "file"))
    trainer.save_model(config)
    assert same_weights(trainer.model, load_plainly(tmp_path / "run"))


@pytest.mark.parametrize("use_peft", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_saved_base_model_stops_where_a_turn_ends(oumi, toy_model, tmp_path, use_peft):
    base = toy_model(eos_token_id=0)
    trainer = build_all(oumi({"model.model_name": str(base), "training": {"use_peft": use_peft, "max_steps": 1}}))
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    stops = json.loads((tmp_path / "saved/generation_config.json").read_text())["eos_token_id"]
    assert stops == [0, trainer.processing_class.convert_tokens_to_ids("<|im_end|>")]


def test_a_script_resumes_exactly(oumi, tmp_path):
    changes = {"training": {"use_peft": True, "max_steps": 4, "trainer_kwargs": {"train_sampling_strategy": "random"}}}

    def script(folder, seed, *callbacks):
        torch.manual_seed(seed)
        config = oumi(changes, folder=folder)
        trainer = build_all(config, callbacks=[*build_training_callbacks(config, None, None), *callbacks])
        return trainer, trainer.train()

    whole, _ = script("whole", 0)
    assert script("parts", 0, stop := StopAfter(2))[1].global_step == 2
    resumed, _ = script("parts", 1)  # whose adapters are drawn anew
    assert same_weights(resumed.model, whole.model)
    assert same_weights(script("parts", 2)[0].model, whole.model)
    assert stop.events == [("save", 2)]
    logs = read_lines(tmp_path / "parts/run/metrics_rank0000.jsonl")
    assert column(logs) == column(whole.state.log_history)
    assert logs[1]["mine"] == read_metrics(tmp_path / "parts/run")[1]["mine"] == 4
    whole.save_state()
    assert json.loads((tmp_path / "whole/run/trainer_state.json").read_text())["global_step"] == 4
    script("whole", 3)[0].save_state()  # which has nothing left to train
    assert json.loads((tmp_path / "whole/run/trainer_state.json").read_text())["log_history"] == whole.state.log_history
    with pytest.raises(CheckpointError, match="save_model"):
        export(tmp_path / "whole/run", tmp_path / "merged")


def test_a_bf16_model_stays_bf16_and_a_script_gets_metrics(oumi, rows, tmp_path):
    changes = {
        "model.torch_dtype_str": "bf16",
        "training": {"eval_strategy": "epoch", "learning_rate": 0.01},
        "data.validation.datasets": [{"dataset_name": str(rows / "chats.jsonl"), "sample_count": 3}],
    }
    trainer = build_all(
        oumi(changes),
        compute_metrics=lambda found: {"rows": len(found.predictions), "axes": found.predictions.ndim},
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
    )
    before = copy.deepcopy(trainer.model)
    trainer.train()
    assert {parameter.dtype for parameter in trainer.model.parameters()} == {torch.bfloat16}
    assert not same_weights(trainer.model, before)
    assert trainer.state.log_history[-1].items() >= {"eval_rows": 3, "eval_axes": 2, "step": 3}.items()


def test_a_changed_model_is_trained_as_it_is(oumi, tmp_path, capsys):
    model = build_model((config := oumi()).model)
    model.model.norm.register_forward_hook(lambda module, inputs, output: output * 0)
    build_all(config, model=model).train()
    assert "hooks that a stock model lacks" in capsys.readouterr().out
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(320))
    with torch.no_grad():
        model.lm_head.weight.add_(1)
    with pytest.raises(CheckpointError, match=r"model\.source has changed"):
        build_all(config, model=model).train()


def test_no_gradient_hook_is_dropped(oumi, capsys):
    model, calls = build_model((config := oumi({"training.max_steps": 1})).model), []
    with model.lm_head.weight.register_hook(torch.zeros_like), pytest.raises(ValueError, match="gradient hook"):
        build_all(config, model=model).train()
    model.model.norm.register_full_backward_hook(lambda *_: calls.append(1))
    build_all(config, model=model).train()
    assert calls


def test_an_adapter_never_replaces_a_model(oumi, toy_model, tmp_path):
    base = shutil.copytree(toy_model(), tmp_path / "base")
    with pytest.raises(ValueError, match="holds a whole model"):
        build_all(oumi({"model.model_name": str(base), "training.use_peft": True})).save_model(base)
    load_plainly(base)


def test_the_configs_length_beats_trls_default(oumi):
    for length, expected in [(None, 1024), (4096, 4096)]:
        config = oumi({"training.trainer_type": "TRL_DPO", "model.model_max_length": length}, data="pairs")
        assert build_all(config)._script().max_length == expected


def test_a_users_own_rows_and_collators(oumi, tokenizer, rows, tmp_path):
    chats = read_lines(rows / "chats.jsonl")
    tokens = [
        {"input_ids": tokenizer.apply_chat_template(row["messages"], return_dict=False), "id": "a"} for row in chats
    ]

    def tokenising(batch):
        return tokenizer.apply_chat_template([row["messages"] for row in batch], padding=True, return_tensors="pt")

    def with_extra_input(batch):
        padded = tokenizer.pad([{"input_ids": row["input_ids"]} for row in batch], return_tensors="pt")
        return {**padded, "logits_to_keep": 0}

    cases = [(chats, None), (iter(tokens), None), (chats, tokenising), (tokens, with_extra_input)]
    for number, (dataset, collator) in enumerate(cases):
        build_all(oumi(folder=str(number)), train_dataset=dataset, data_collator=collator).train()
        assert_same_run(read_metrics(tmp_path / f"{number}/run"), read_metrics(tmp_path / "0/run"))
    stock = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)  # hides EOS, which is also the pad token
    build_all(oumi(), train_dataset=tokens, data_collator=stock).train()
    assert read_metrics(tmp_path / "run")[0]["label_tokens"] == read_metrics(tmp_path / "0/run")[0]["label_tokens"] - 8


class Classifier(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 2))

    def forward(self, point, labels):
        logits = self.layers(point)
        return {"logits": logits, "loss": nn.functional.cross_entropy(logits, labels)}


def test_a_registered_model_data_set_and_metric(oumi_file, tmp_path):
    points = torch.randn(32, 2, generator=torch.Generator().manual_seed(0))
    register("classifier", RegistryType.MODEL)(Classifier)
    register_dataset("points")(lambda **_: [{"point": point, "labels": int(point[0] > 0)} for point in points])
    register("accuracy", RegistryType.METRICS_FUNCTION)(
        lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}
    )
    changes = {
        "model": {"model_name": "classifier", "load_pretrained_weights": False, "model_kwargs": {"width": 8}},
        "training": {"max_steps": 30, "learning_rate": 0.1, "metrics_function": "accuracy", "eval_strategy": "epoch"},
        "data": {name: {"datasets": [{"dataset_name": "points"}]} for name in ("train", "validation")},
    }
    train(load_config(oumi_file(changes)))
    accuracy = read_metrics(tmp_path / "run")[-1]["val_accuracy"]
    saved = build_model(ModelParams(tmp_path / "run"))
    assert accuracy == (saved.layers(points).argmax(1) == (points[:, 0] > 0)).float().mean() > 0.9

    before, args = (
        copy.deepcopy(saved),
        TrainingParams(output_dir=tmp_path / "more", max_steps=1, enable_tensorboard=False),
    )
    trainer = build_trainer(TrainerType.OUMI, None)(saved, args, train_dataset=[{"point": points[0], "labels": 0}])
    trainer.train()
    trainer.save_model()
    assert not same_weights(saved, before)
    assert same_weights(saved, build_model(ModelParams(tmp_path / "more")))


def test_running_statistics_are_resumed_and_exported_without_the_data(oumi_file, tmp_path):
    @register("normed", RegistryType.MODEL)
    def normed():
        (model := Classifier(4)).layers.insert(0, nn.BatchNorm1d(2))
        return model

    points = torch.randn(16, 2, generator=torch.Generator().manual_seed(0)) + 5
    register_dataset("points")(lambda **_: [{"point": point, "labels": 0} for point in points])
    changes = {
        "model": {"model_name": "normed", "load_pretrained_weights": False},
        "data.train.datasets": [{"dataset_name": "points"}],
        "training.lr_scheduler_type": "constant",
    }
    for folder, steps in [("whole", 3), ("parts", 1), ("parts", 3)]:
        train(load_config(oumi_file(changes | {"training.max_steps": steps}, folder=folder)))
    REGISTRY.clear()
    register("normed", RegistryType.MODEL)(normed)
    register_dataset("points")(lambda **_: pytest.fail("an export must run no code that the data names"))
    export(tmp_path / "parts/run", tmp_path / "export")
    whole, exported = (build_model(ModelParams(tmp_path / name)).state_dict() for name in ("whole/run", "export"))
    assert whole["layers.0.running_mean"].min() > 1
    torch.testing.assert_close(exported, whole, rtol=0, atol=0)


def test_a_registered_language_model_gets_the_configs_length_and_mask(oumi_file, toy_model, tmp_path):
    @register("bigram", RegistryType.MODEL)
    class Bigram(nn.Embedding):
        def forward(self, input_ids, attention_mask, labels):
            return nn.functional.cross_entropy(super().forward(input_ids[:, :-1]).mT, labels[:, 1:])

    shared = {
        "model.model_max_length": 72,
        "training": {"max_steps": 1, "trainer_kwargs": {"assistant_only_loss": True}},
    }
    own = {"model_name": "bigram", "load_pretrained_weights": False, "tokenizer_name": str(toy_model())}
    own["model_kwargs"] = {"num_embeddings": 320, "embedding_dim": 320}
    train(load_config(oumi_file(shared | {"model": own}, folder="own")))
    train(load_config(oumi_file(shared)))
    (ours,), (stock,) = read_metrics(tmp_path / "own/run"), read_metrics(tmp_path / "run")
    assert (ours["tokens"], ours["label_tokens"]) == (stock["tokens"], stock["label_tokens"])


def test_performance_callbacks_run(oumi, tmp_path, monkeypatch):
    changes = {"training.include_performance_metrics": True, "training.max_steps": 4, "model.model_max_length": 200}
    config, steps = oumi(changes | {"data.train.pack": True}), []
    model = build_model(config.model)
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "peak_flops", lambda config: None)
        with pytest.warns(UserWarning, match="needs a GPU"):
            assert len(build_training_callbacks(config, model, None)) == 3
        patch.setattr(hardware, "peak_flops", lambda config: 1e12)
        with pytest.warns(UserWarning, match="pack"):
            build_training_callbacks(oumi(changes), model, None)
        callbacks = build_training_callbacks(config, model, SimpleNamespace(step=lambda: steps.append(1)))
    build_all(config, model=model, callbacks=callbacks).train()
    last, parameters = read_metrics(tmp_path / "run")[-1], model.num_parameters(exclude_embeddings=True)
    logged = read_lines(tmp_path / "run/metrics_rank0000.jsonl")[-1]
    assert logged["mfu"] == pytest.approx(6 * parameters * last["tokens"] / last["seconds"] / 1e12)
    assert len(steps) == 4
    assert json.loads((tmp_path / "run/telemetry_rank0000.json").read_text())["steps"] == 2
    with pytest.raises(RuntimeError, match="inf"):
        callbacks[3].on_log(None, transformers.TrainerState(), None, logs={"loss": math.inf})

    model.model.norm.weight.data[0] = math.nan
    with pytest.raises(RuntimeError, match="nan"):
        build_all(oumi(folder="broken"), model=model).train()


def test_trainer_errors(oumi, tokenizer):
    with pytest.raises(NotImplementedError, match="It has: TRL_SFT, TRL_DPO"):
        build_trainer("TRL_PPO", None)
    with pytest.raises(ValueError, match="needs args"):
        build_trainer(TrainerType.HF, None)(model=None)
    with pytest.raises(ValueError, match="processor"):
        build_trainer(TrainerType.HF, object())(args=TrainingParams(), processor=object())
    cases = {
        "optimizers": {"optimizers": (object(), None)},
        "reads args.fp16": {"callbacks": [SimpleNamespace(on_train_begin=lambda args, *_, **__: args.fp16)]},
        "needs validations to compare": {"callbacks": [transformers.EarlyStoppingCallback()]},
        "takes no rewards": {"reward_funcs": len},
        "takes no teacher": {"teacher_model": "any"},
        "has no rows": {"train_dataset": []},
        "train_dataset, row 2: holds the token 999": {
            "train_dataset": [{"input_ids": [1, 2]}, {"input_ids": [1, 999]}]
        },
        "2 input_ids but 1 labels": {"train_dataset": [{"input_ids": [1, 2], "labels": [1]}]},
    }
    for message, arguments in cases.items():
        with pytest.raises(ValueError, match=message):
            build_all(oumi(), **arguments).train()
    masked = oumi({"training.trainer_kwargs.assistant_only_loss": True})
    with pytest.raises(ValueError, match="marks no reply"):
        build_all(masked, train_dataset=[{"input_ids": [1, 2, 3]}]).train()
