"""A task for a model that Bridge knows nothing about: logistic regression on the words of a review."""

import json
import math
import zlib
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from bridge.data.order import cycle
from bridge.data.report import DataReport
from bridge.errors import ConfigError
from bridge.nn.pieces import Layout, whole
from bridge.nn.single_stage import SingleStage
from bridge.training.building import megatron_config
from bridge.training.checkpoint.reader import Checkpoint
from bridge.training.config import ConfigContainer, ParallelConfig, Precision
from bridge.training.runtime.distributed import Runtime
from bridge.training.sampling import Request
from bridge.training.state import GlobalState
from bridge.training.task import Batch, LossFunction, Task, summed_loss_function

BUCKETS = 4096
WEIGHTS_FILE = "model.safetensors"


def count_words(texts: list[str]) -> Tensor:
    """[texts, BUCKETS]: how often each text has a word with that hash."""
    counts = torch.zeros(len(texts), BUCKETS)
    for row, text in enumerate(texts):
        for word in text.lower().split():
            counts[row, zlib.crc32(word.encode()) % BUCKETS] += 1
    return counts


def exported_weight(folder: Path | None) -> Tensor:
    """That of an export, or the zeros that training starts from."""
    return torch.zeros(BUCKETS) if folder is None else load_file(folder / WEIGHTS_FILE)["weight"].float()


class WordScores(SingleStage):
    def __init__(self, config: ConfigContainer, runtime: Runtime) -> None:
        super().__init__(megatron_config(config, runtime))
        self.weight = nn.Parameter(exported_weight(None).to(runtime.device, runtime.dtype))

    def forward(self, counts: Tensor) -> Tensor:
        return counts.to(self.weight) @ self.weight


class SentimentTask(Task):
    """Reads JSON Lines rows such as `{"text": "great film", "label": 1}`."""

    parameter_count = BUCKETS

    def build_model(self, runtime: Runtime) -> tuple[nn.Module, Layout]:
        model = WordScores(self.config, runtime)
        return model, {model.weight: [whole("weight", model.weight.shape)]}

    def batch(self, step: int, runtime: Runtime) -> Batch:
        counts, labels = self.rows_of(step)
        mine = slice(runtime.rank, None, runtime.size)
        micro_batch = (counts[mine], labels[mine])
        return Batch([micro_batch], tokens=int(counts.sum()), label_tokens=len(labels), flops=0)

    def forward_step(
        self, state: GlobalState, data_iterator: Iterator[Any], model: nn.Module
    ) -> tuple[Tensor, LossFunction]:
        counts, labels = next(data_iterator)
        logits = model(counts).float()
        loss = F.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="sum")
        count = torch.tensor(len(labels), dtype=torch.int32, device=loss.device)
        return loss, partial(summed_loss_function, count)

    def export(
        self, checkpoint: Checkpoint, assets: Path, output: Path, *, adapter: bool, precision: Precision
    ) -> None:
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        save_file({"weight": checkpoint.weight("weight").to(dtype)}, output / WEIGHTS_FILE)

    def generate(self, model: Path | None, requests: list[Request]) -> list[str]:
        logits = count_words([request.prompt for request in requests]) @ exported_weight(model)
        return ["positive" if logit > 0 else "negative" for logit in logits]

    def reference_loss(self, model: Path | None, step: int) -> float:
        counts, labels = self.rows_of(step)
        return F.binary_cross_entropy_with_logits(counts @ exported_weight(model), labels).item()

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        lines = Path(str(self.config.data.train)).read_text().splitlines()
        return [json.loads(line) for line in lines]

    @property
    def rows_per_epoch(self) -> int:
        return len(self.rows)

    def rows_of(self, step: int) -> tuple[Tensor, Tensor]:
        """They follow from the step's number, so a resumed run needs no loader state."""
        train = self.config.train
        draws = np.arange((step - 1) * train.batch_size, step * train.batch_size)
        shuffle_key = str(train.seed) if self.config.data.shuffle else None
        rows = [self.rows[place] for place in cycle(draws, len(self.rows), shuffle_key)]
        return count_words([row["text"] for row in rows]), torch.tensor([float(row["label"]) for row in rows])

    def check_settings(self) -> list[str]:
        config = self.config
        if not Path(str(config.data.train)).is_file():
            raise ConfigError("data.train must be a JSON Lines file of reviews.")
        if config.model.source or config.lora.enabled or config.data.validation or config.data.validation_share:
            raise ConfigError("The sentiment task takes no model.source, LoRA or validation data.")
        return []

    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        is_divided = parallel.ranks_per_replica * parallel.expert > 1
        return "the sentiment task has data parallelism only" if is_divided else None

    def identity(self) -> dict[str, Any]:
        return {"data.train": zlib.crc32(json.dumps(self.rows).encode()), "data.shuffle": self.config.data.shuffle}

    def prepare(self) -> list[str]:
        return []

    def validation_batches(self, runtime: Runtime) -> Iterator[Batch]:
        return iter(())

    def save_assets(self, folder: Path) -> None:
        """An export needs nothing beside the weight."""

    def estimate_memory(self, ranks: int, pack_tokens: int) -> dict[str, int]:
        return {"weights": 4 * BUCKETS, "gradients": 4 * BUCKETS, "optimizer": 8 * BUCKETS // ranks}

    def describe_data(self, data_ranks: int, samples: int) -> DataReport:
        lengths = [len(row["text"].split()) for row in self.rows]
        return DataReport(
            sources=[],
            notices=[],
            length_histogram={max(lengths): len(lengths)},
            label_share=len(lengths) / sum(lengths),
            packing_efficiency=1.0,
            packs_per_step=data_ranks,
            largest_pack=max(lengths) * self.config.train.batch_size,
            steps_per_epoch=math.ceil(len(lengths) / self.config.train.batch_size),
            examples=[],
            error=None,
        )
