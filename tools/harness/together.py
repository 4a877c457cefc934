"""Every package's model, trained one after another in the same processes."""

import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bridge.models.language.tiny import exercises, write_model, write_rows
from bridge.training.config import ConfigContainer
from bridge.training.train import train

_OUMI_CONFIG = """
model: {{model_name: {folder}/model, torch_dtype_str: float32}}
data: {{train: {{datasets: [{{dataset_name: text_sft, dataset_path: {folder}/rows.jsonl}}]}}}}
training: {{trainer_type: TRL_SFT, max_steps: 2, per_device_train_batch_size: 2, output_dir: {folder}/run}}
"""


def write_oumi_config(folder: Path) -> Path:
    write_model(folder / "model")
    write_rows(folder / "rows.jsonl", [{"instruction": q, "input": "", "output": a} for q, a in exercises(32)])
    path = folder / "oumi.yaml"
    path.write_text(_OUMI_CONFIG.format(folder=folder))
    return path


def process_state() -> dict[str, Any]:
    """What a run could leave behind for the next."""
    from megatron.core import parallel_state

    return {
        "model parallel": parallel_state.model_parallel_is_initialized(),
        "megatron's torch": parallel_state.torch is torch,
        "import hooks": [type(finder).__name__ for finder in sys.meta_path if "bridge" in type(finder).__module__],
        "tensor methods": (torch.Tensor.cuda.__qualname__, torch.Tensor.type.__qualname__),
        "defaults": (torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()),
        "arithmetic": (torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()),
        "module hooks": len(torch.nn.modules.module._global_forward_hooks),
    }


def train_in_turn(configs: list[ConfigContainer]) -> list[dict[str, Any]]:
    """The process's state before the first run and after each. No run may depend on the global generators."""
    states = [process_state()]
    for number, config in enumerate(configs):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(number)
        train(config)
        states.append(process_state())
    return states
