"""One fine-tuning job, run by Bridge or by TRL's SFTTrainer on the same rows in the same order."""

import importlib.util
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.measuring import Timing, compile_layers, time_bridge

LEARNING_RATE = 5e-5


@dataclass(frozen=True)
class Job:
    model: str
    rows: Path
    """JSON Lines of `messages`."""
    steps: int
    batch_size: int
    precision: str
    lora_rank: int | None = None
    pack_tokens: int | None = None
    trl_passes: int = 1
    """Forward passes that TRL divides a step into."""
    lora_targets: tuple[str, ...] | None = None
    """Unset, all linear layers."""
    optimizer_state: str = "fp32"


def bridge_settings(job: Job) -> dict[str, Any]:
    return {
        "model": {"source": job.model, "precision": job.precision},
        "data": {"train": job.rows, "shuffle": False, "max_length": max(job.pack_tokens or 0, 2048)},
        "train": {"steps": job.steps, "epochs": None, "batch_size": job.batch_size},
        "train.micro_batch_tokens": job.pack_tokens,
        "optimizer.lr": LEARNING_RATE,
        "optimizer.state": job.optimizer_state,
        "lora.rank": job.lora_rank,
        "lora.targets": job.lora_targets and list(job.lora_targets),
    }


def run_bridge(job: Job, backend: str | None = None, settings: dict[str, Any] | None = None) -> Timing:
    from bridge.training.recipes import load_config

    with tempfile.TemporaryDirectory() as scratch:
        further = {"output": scratch, "model.backend": backend, **(settings or {})}
        return time_bridge(load_config("sft", bridge_settings(job) | further))


def run_trl(job: Job, fastest: bool = False, liger: bool = False) -> Timing:
    """Padding-free and without recomputation."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    from benchmarks.trl_timing import common_arguments, time_trl
    from bridge.training.runtime import hardware

    # As in Bridge: trained weights have fp32 masters unless the state is bf16, and frozen ones do not.
    has_masters = not job.lora_rank and job.optimizer_state == "fp32"
    dtype = torch.float32 if has_masters else hardware.dtype_of(job.precision)
    has_flash = torch.cuda.is_available() and importlib.util.find_spec("flash_attn") is not None
    attention = "flash_attention_2" if has_flash else None
    model = AutoModelForCausalLM.from_pretrained(
        job.model, dtype=dtype, device_map=hardware.device_type(), attn_implementation=attention
    )
    if fastest:
        compile_layers(model.model.layers)
    adapters = None
    if job.lora_rank:
        targets = list(job.lora_targets) if job.lora_targets else "all-linear"
        adapters = LoraConfig(r=job.lora_rank, lora_alpha=2 * job.lora_rank, target_modules=targets)
    chats = [json.loads(line)["messages"] for line in job.rows.read_text().splitlines()]

    with tempfile.TemporaryDirectory() as scratch:
        arguments = SFTConfig(
            **common_arguments(scratch, job.steps, LEARNING_RATE),
            per_device_train_batch_size=job.batch_size // job.trl_passes,
            gradient_accumulation_steps=job.trl_passes,
            train_sampling_strategy="sequential",
            padding_free=True,
            max_length=None,
            bf16=job.precision == "bf16",
            use_liger_kernel=liger,
        )
        trainer = SFTTrainer(
            model,
            arguments,
            train_dataset=Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]),
            processing_class=AutoTokenizer.from_pretrained(job.model),
            peft_config=adapters,
        )
        return time_trl(trainer)
