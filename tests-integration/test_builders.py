"""Oumi's scripts and files against TRL, and across layouts."""

import copy

import datasets
import pytest
import torch

from bridge.builders.configs import TrainingConfig
from bridge.models.language.tiny import write_rows
from bridge.training.recipes import load_config
from bridge.training.verify import verify
from harness.builders import build_all, read_lines, run_script, watch_script, write_config, write_data
from harness.marks import slow
from harness.runs import assert_same_run, column, read_metrics

trl = pytest.importorskip("trl")

LORA = {"training.use_peft": True, "peft": {"lora_r": 4, "lora_target_modules": ["q_proj", "down_proj"]}}


@pytest.fixture
def file(tmp_path, toy_model):
    rows = write_data(tmp_path)
    return lambda changes, data="chats": write_config(tmp_path, toy_model(), rows / f"{data}.jsonl", changes)


def trl_arguments(kind, folder, **settings):
    return kind(
        output_dir=folder / "trl",
        max_steps=5,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        learning_rate=1e-3,
        lr_scheduler_type="cosine",
        warmup_steps=2,
        weight_decay=0.1,
        logging_steps=1,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        **settings,
    )


SCHEDULE = {"training": {"max_steps": 5, "lr_scheduler_type": "cosine", "warmup_steps": 2, "weight_decay": 0.1}}


def assert_trained_alike(ours, theirs):
    expected = theirs.state.log_history[:5]
    assert column(ours.state.log_history) == pytest.approx(column(expected), abs=1e-4)
    assert column(ours.state.log_history, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-3)
    tokens = torch.arange(30)[None]
    first, second = (trainer.model.cpu().eval()(tokens).logits for trainer in (ours, theirs))
    assert torch.allclose(first, second, atol=2e-3)


@pytest.mark.parametrize("changes", [{}, LORA, LORA | {"peft.lora_modules_to_save": ["norm"]}])
def test_sft_matches_trl(file, tmp_path, changes):
    ours = build_all(TrainingConfig.from_yaml(file(SCHEDULE | changes | {"model.model_max_length": 100})))
    rows = datasets.Dataset.from_list(read_lines(tmp_path / "chats.jsonl"))
    arguments = trl_arguments(trl.SFTConfig, tmp_path, max_length=100)
    theirs = trl.SFTTrainer(copy.deepcopy(ours.model), arguments, None, rows, processing_class=ours.processing_class)
    theirs.train()
    ours.train()
    assert_trained_alike(ours, theirs)


@pytest.mark.parametrize("changes", [LORA | {"peft.lora_dropout": 0.5}, LORA | {"peft.lora_modules_to_save": ["norm"]}])
def test_dpo_matches_trl(file, tmp_path, changes):
    settings = {"training.trainer_type": "TRL_DPO", "training.trainer_kwargs.beta": 0.2}
    ours = build_all(TrainingConfig.from_yaml(file(SCHEDULE | settings | changes, "pairs")))
    arguments, rows = trl_arguments(trl.DPOConfig, tmp_path, beta=0.2), ours.train_dataset
    theirs = trl.DPOTrainer(
        copy.deepcopy(ours.model), None, arguments, train_dataset=rows, processing_class=ours.processing_class
    )
    theirs.train()
    ours.train()
    assert_trained_alike(ours, theirs)


def test_verify_takes_an_oumi_file(file, run):
    changes = {"data.train.pack": True, "model.model_max_length": 128, "model.freeze_layers": ["embed_tokens"]}
    config = load_config(file(changes), ["parallel.pipeline=2", "training.warmup_ratio=0.5"])
    results = list(verify(config, 2, launcher=run))
    assert [result.name for result in results if result.loss_difference is None or not result.holds] == []


def test_a_script_on_two_ranks_equals_one(file, tmp_path, workers, need_devices):
    """Each rank draws adapters of its own. Their B is zero, so the first loss is the same whichever is kept."""
    need_devices(2)
    changes = {"training.trainer_kwargs.bridge": {"parallel.tensor": 2}, "training.output_dir": str(tmp_path / "two")}
    first, second = workers.run(2, run_script, file(LORA | changes))
    assert first == second
    assert all(any(values) for name, values in first.items() if "lora_B" in name)
    run_script(file(LORA))
    assert read_metrics(tmp_path / "two")[0]["loss"] == pytest.approx(
        read_metrics(tmp_path / "run")[0]["loss"], abs=1e-4
    )

    halves = {"training.gradient_accumulation_steps": 1, "training.output_dir": str(tmp_path / "halves")}
    workers.run(2, run_script, file(halves))
    run_script(file({"training.output_dir": str(tmp_path / "one")}))
    assert_same_run(read_metrics(tmp_path / "halves"), read_metrics(tmp_path / "one"))


def test_collated_batches_on_two_ranks_equal_one(tmp_path, workers, need_devices):
    """A vision-language script, with a step of three rows: one rank has a pass with nothing of its own."""
    need_devices(2)
    tiny = pytest.importorskip("bridge.models.nemotron_omni.tiny")
    model = tiny.write_llava(tmp_path / "model")
    tiny.picture("red", 40, 40).save(tmp_path / "red.png")
    rows = [
        {"question": "Which?" * n, "answer": "Red."} | ({"image": "red.png"} if n % 2 else {}) for n in range(1, 10)
    ]
    changes = {
        "data.train.collator_name": "vision_language_with_padding",
        "training": {"per_device_train_batch_size": 1, "trainer_kwargs": {"bridge": {"train.batch_size": 3}}},
    }
    data = write_rows(tmp_path / "rows.jsonl", rows)
    one, two = (write_config(tmp_path / name, model, data, changes) for name in ("one", "two"))
    run_script(one)
    workers.run(2, run_script, two)
    assert_same_run(read_metrics(tmp_path / "two/run"), read_metrics(tmp_path / "one/run"))


@pytest.mark.parametrize("layout", [slow({}), {"parallel.tensor": 2}, slow({"parallel.pipeline": 2})], ids=str)
def test_a_callback_on_one_rank_sees_the_whole_trained_model(file, workers, need_devices, layout):
    need_devices(2)
    workers.run(2, watch_script, file({"training.trainer_kwargs.bridge": layout}))
