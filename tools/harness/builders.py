"""Oumi configs over toy models, and the script that trains one."""

import json
from pathlib import Path
from typing import Any

import yaml

from bridge.builders.configs import DatasetSplit, TrainingConfig
from bridge.models.language.tiny import exercises, write_rows


def chat(*texts: str) -> dict[str, Any]:
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def write_data(folder: Path, count: int = 24) -> Path:
    """`chats.jsonl`, `alpaca.jsonl`, `documents.jsonl` and `pairs.jsonl`."""
    rows = exercises(count)
    write_rows(folder / "chats.jsonl", [chat(*row) for row in rows])
    write_rows(folder / "alpaca.jsonl", [{"instruction": q, "input": "", "output": a} for q, a in rows])
    write_rows(folder / "documents.jsonl", [{"text": f"{q} {a}"} for q, a in rows])
    write_rows(folder / "pairs.jsonl", [{"prompt": q, "chosen": f" {a}", "rejected": " No."} for q, a in rows])
    return folder


def write_config(folder: Path, model: Path | str, rows: Path, changes: dict[str, Any] | None = None) -> Path:
    """Three fp32 steps of four rows in file order, with dotted `changes`."""
    values = {
        "model": {"model_name": str(model), "torch_dtype_str": "float32"},
        "data": {"train": {"datasets": [{"dataset_name": "text_sft", "dataset_path": str(rows)}]}},
        "training": {
            "trainer_type": "TRL_SFT",
            "trainer_kwargs": {"train_sampling_strategy": "sequential"},
            "output_dir": str(folder / "run"),
            "max_steps": 3,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "learning_rate": 1e-3,
            "logging_steps": 1,
            "enable_tensorboard": False,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "oumi.yaml"
    path.write_text(yaml.safe_dump(values))
    TrainingConfig.from_yaml_and_arg_list(path, changes or {}).to_yaml(path)
    return path


def build_all(config: TrainingConfig, **arguments: Any) -> Any:
    """The trainer that a user's script would build."""
    from bridge import builders

    tokenizer = builders.build_tokenizer(config.model)
    model = arguments.pop("model", None)
    if model is None:
        model = builders.build_model(config.model)
        if config.training.use_peft:
            model = builders.build_peft_model(model, False, config.peft)
    made = {
        "train_dataset": builders.build_dataset_mixture(config, tokenizer, DatasetSplit.TRAIN),
        "data_collator": builders.build_collator_from_config(config, tokenizer),
    }
    if config.data.validation.datasets:
        made["eval_dataset"] = builders.build_dataset_mixture(config, tokenizer, DatasetSplit.VALIDATION)
    create = builders.build_trainer(config.training.trainer_type, None)
    return create(model=model, processing_class=tokenizer, args=config.training, **made | arguments)


def run_script(path: Path) -> dict[str, list[float]]:
    """On each rank. Returns a corner of each parameter of the script's model after training."""
    config = TrainingConfig.from_yaml(path)
    trainer = build_all(config)
    trainer.train()
    trainer.save_model(config)
    return {name: parameter.flatten()[:8].tolist() for name, parameter in trainer.model.named_parameters()}


def run_sharded_script(path: Path, kind: str, output: Path, shard: bool = True) -> dict[str, float]:
    """On each rank. Returns the last validation, and the loss of the script's own model afterwards."""
    import torch

    def mean_loss(outputs: Any, labels: Any, num_items_in_batch: Any) -> Any:
        logits = outputs.logits[:, :-1].mT
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch

    changes = {"training.output_dir": str(output), "training.eval_strategy": "steps", "fsdp.enable_fsdp": shard}
    config = TrainingConfig.from_yaml_and_arg_list(path, changes)
    trainer = build_all(config, training_config=config, compute_loss_func=mean_loss if kind == "loss" else None)
    trainer.eval_dataset = trainer.train_dataset.select(range(3))
    if kind != "mapped":
        trainer.compute_metrics = lambda found: {"spread": found.predictions[:, :8].std()}
    trainer.train()
    assert yaml.safe_load((output / "config.yaml").read_text())["parallel"]["shard"] == shard
    return trainer.state.log_history[-1] | {"afterwards": trainer.evaluate()["eval_loss"]}


def watch_script(path: Path) -> None:
    """On each rank. At the end of training, a callback on rank 0 alone must see the weights of the last checkpoint."""
    import torch
    from transformers import TrainerCallback

    seen = {}

    class Watcher(TrainerCallback):
        def on_train_end(self, *_: Any, model: Any, **__: Any) -> None:
            seen.update({name: tensor.clone() for name, tensor in model.state_dict().items()})

    is_main = torch.distributed.get_rank() == 0
    trainer = build_all(TrainingConfig.from_yaml(path), callbacks=[Watcher()] if is_main else [])
    trainer.train()
    if is_main:
        torch.testing.assert_close(seen, dict(trainer.model.state_dict()), rtol=0, atol=0, check_device=False)


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]
