import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from bridge.models.language.tiny import CHATML
from harness.runs import assert_same_run, column, load_plainly


def test_the_loss_matches_trl(configure, run, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    # TRL would also score the newline that ChatML puts after a reply's last token.
    (template := tmp_path / "template.jinja").write_text(CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    config = configure({"data.chat_template": template, "train.steps": 4, "optimizer.lr": 1e-4}, recipe="dpo-tiny")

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
    tokenizer = AutoTokenizer.from_pretrained(config.model.source, chat_template=template.read_text())
    policy, reference = (load_plainly(config.model.source) for _ in range(2))
    trainer = trl.DPOTrainer(
        policy, reference, arguments, train_dataset=datasets.Dataset.from_list(pairs), processing_class=tokenizer
    )
    trainer.train()

    steps, expected = run(config), trainer.state.log_history[:4]
    assert steps[-1]["loss"] < math.log(2) - 0.05
    assert column(steps) == pytest.approx(column(expected), abs=1e-4)
    assert column(steps, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-3)
    assert column(steps, "reward_margin") == pytest.approx(column(expected, "rewards/margins"), abs=1e-3)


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
