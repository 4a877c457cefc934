import json
import math
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoTokenizer

from bridge.errors import CheckpointError, ConfigError
from bridge.models.language.objectives.dpo import Dpo
from bridge.models.language.tiny import CHATML
from bridge.training.overrides import override
from harness.runs import assert_same_run, column, load_plainly


@pytest.fixture
def dpo(configure, tmp_path):
    # TRL would also score the newline that ChatML puts after a reply's last token.
    (template := tmp_path / "template.jinja").write_text(CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    settings = {"data.chat_template": template, "train.steps": 4, "optimizer.lr": 1e-4}
    return lambda changes=None: configure(settings | (changes or {}), recipe="dpo-tiny")


@pytest.fixture
def adapter(toy_model, tmp_path):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(load_plainly(toy_model()), settings).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def assert_matches_trl(steps, config, policy, reference, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = map(json.loads, Path(config.data.train).read_text().splitlines())
    pairs = [{key: [{"role": roles[key], "content": text}] for key, text in row.items()} for row in rows]
    arguments = trl.DPOConfig(
        output_dir=tmp_path,
        max_steps=4,
        per_device_train_batch_size=6,
        train_sampling_strategy="sequential",
        learning_rate=1e-4,
        lr_scheduler_type="constant",
        logging_steps=1,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    tokenizer = AutoTokenizer.from_pretrained(
        config.model.source, chat_template=Path(config.data.chat_template).read_text()
    )
    trainer = trl.DPOTrainer(
        policy, reference, arguments, train_dataset=datasets.Dataset.from_list(pairs), processing_class=tokenizer
    )
    trainer.train()

    expected = trainer.state.log_history[:4]
    assert column(steps) == pytest.approx(column(expected), abs=1e-4)
    assert column(steps, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-3)
    assert column(steps, "reward_margin") == pytest.approx(column(expected, "rewards/margins"), abs=1e-3)


def test_the_loss_matches_trl(dpo, run, tmp_path):
    config = dpo()
    steps = run(config)
    assert steps[-1]["loss"] < math.log(2) - 0.05
    policy, reference = (load_plainly(config.model.source) for _ in range(2))
    assert_matches_trl(steps, config, policy, reference, tmp_path)


@pytest.mark.parametrize(("ranks", "changes"), [(1, {"model.backend": "transformers"}), (2, {"parallel.tensor": 2})])
def test_with_the_starting_adapter_as_reference_a_resumed_run_matches_trl(dpo, adapter, run, tmp_path, ranks, changes):
    config = dpo(changes | {"lora.adapter": adapter, "dpo.reference": "adapter"})
    run(override(config, {"train.steps": 2}), ranks)
    steps = run(config, ranks)
    assert steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert steps[-1]["loss"] < math.log(2) - 1e-3
    policy = peft.PeftModel.from_pretrained(load_plainly(config.model.source), adapter, is_trainable=True)
    assert_matches_trl(steps, config, policy, None, tmp_path)


@pytest.mark.parametrize("is_recorded", [True, False], ids=["now", "as version 0.1.0"])
def test_the_reference_is_named_and_stays_for_the_run(dpo, adapter, run, capsys, monkeypatch, is_recorded):
    config = dpo({"lora.adapter": adapter, "train.steps": 1})
    with monkeypatch.context() as patch:
        if not is_recorded:
            patch.delattr(Dpo, "identity")
        assert run(config)[0]["loss"] != pytest.approx(math.log(2), abs=1e-3)
    assert "Set dpo.reference=adapter" in capsys.readouterr().out
    with pytest.raises(CheckpointError, match=r"dpo\.reference has changed"):
        run(override(config, {"dpo.reference": "adapter"}))
    with pytest.raises(ConfigError, match=r"needs lora\.adapter"):
        run(dpo({"dpo.reference": "adapter", "lora.rank": 2}))


@pytest.mark.parametrize(
    ("model", "ranks", "changes"),
    [
        ("llama", 4, {"parallel": {"tensor": 2, "pipeline": 2}}),
        ("llama", 4, {"parallel": {"context": 2}, "lora.rank": 4}),
        ("mixtral", 2, {"parallel": {"expert": 2}, "train.batch_size": 1}),
        ("gpt2", 2, {"lora.rank": 4}),
    ],
)
def test_layouts_equal_one_process(configure, run, model, ranks, changes):
    changes |= {"optimizer.lr": 1e-4, "data.validation_share": 0.05}
    steps = run(configure(changes | {"train.micro_batch_tokens": 300}, model, "dpo-tiny"), ranks)
    expected = run(configure(changes | {"parallel": {}}, model, "dpo-tiny"))
    assert_same_run(steps, expected)
    assert steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert steps[-1]["val_loss"] == pytest.approx(expected[-1]["val_loss"], abs=1e-4)
    assert steps[-1]["val_loss"] < math.log(2)
