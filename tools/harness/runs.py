"""Reading runs, and the plain transformers loop that they are compared with."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer

from bridge.training.config import ConfigContainer
from bridge.training.runtime.hardware import device_type

type Steps = list[dict[str, float]]


def read_metrics(run: str | Path) -> Steps:
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def column(steps: Steps, name: str = "loss") -> list[float]:
    return [step[name] for step in steps]


def assert_same_run(steps: Steps, expected: Steps) -> None:
    assert column(steps) == pytest.approx(column(expected), abs=1e-4, rel=0), (column(steps), column(expected))
    assert column(steps, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-3)
    assert column(steps, "label_tokens") == column(expected, "label_tokens")


def stored_tensors(folder: str | Path) -> dict[str, Tensor]:
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def load_plainly(folder: str | Path) -> Any:
    """In the class that the folder names, with attention as its definition has it: the default ignores a soft cap."""
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    kind = getattr(transformers, name, transformers.AutoModelForCausalLM)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = kind.from_pretrained(folder, **options)
    assert not any(report.values()), report
    return model.to(device_type()).eval()


def row_loss(model: Any, row: dict[str, Tensor]) -> Tensor:
    """From the logits, since some classes expect labels that are already shifted."""
    inputs = {name: value for name, value in row.items() if name != "labels"}
    inputs["attention_mask"] = torch.ones_like(row["input_ids"])
    logits = model(**inputs, use_cache=False).logits
    return F.cross_entropy(logits[0, :-1].float(), row["labels"][0, 1:])


def chatml_batches(config: ConfigContainer) -> Iterator[list[dict[str, Tensor]]]:
    """Prompt and completion rows in file order, labelled without any of Bridge's data code."""
    tokenizer = AutoTokenizer.from_pretrained(config.model.source)
    rows = []
    for row in map(json.loads, Path(str(config.data.train)).read_text().splitlines()):
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        ids = torch.tensor([tokenizer.apply_chat_template(chat, return_dict=False)], device=device_type())
        labels = ids.clone()
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
        labels[0, : len(prompt)] = -100
        labels[0, -1] = -100  # the newline after the end of the turn
        rows.append({"input_ids": ids, "labels": labels})
    size = config.train.batch_size
    return (rows[step * size : (step + 1) * size] for step in range(config.train.steps or 1))


def plain_loop(model: Any, config: ConfigContainer, batches: Iterable[list[dict[str, Tensor]]] | None = None) -> Steps:
    """One row at a time through transformers, then `torch.optim.AdamW`."""
    settings = config.optimizer
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trainable if weight.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [weight for weight in trainable if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps)
    steps = []
    for rows in batches or chatml_batches(config):
        counts = [int((row["labels"] >= 0).sum()) for row in rows]
        loss = sum(row_loss(model, row) * n for row, n in zip(rows, counts, strict=True)) / sum(counts)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trainable, settings.clip or float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        steps.append({"loss": loss.item(), "grad_norm": norm.item(), "label_tokens": sum(counts)})
    return steps
