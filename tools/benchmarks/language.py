"""One fine-tuning job, run by Bridge or by TRL's SFTTrainer on the same rows in the same order."""

import json
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.measuring import Timing, compile_layers, peak_memory, time_bridge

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


def bridge_settings(job: Job) -> dict[str, Any]:
    return {
        "model": {"source": job.model, "precision": job.precision},
        "data": {"train": job.rows, "shuffle": False, "max_length": max(job.pack_tokens or 0, 2048)},
        "train": {"steps": job.steps, "epochs": None, "batch_size": job.batch_size},
        "train.micro_batch_tokens": job.pack_tokens,
        "optimizer.lr": LEARNING_RATE,
        "lora.rank": job.lora_rank,
    }


def run_bridge(job: Job, backend: str | None = None) -> Timing:
    from bridge.training.recipes import load_config

    with tempfile.TemporaryDirectory() as scratch:
        return time_bridge(load_config("sft", bridge_settings(job) | {"output": scratch, "model.backend": backend}))


def run_trl(job: Job, fastest: bool = False, liger: bool = False) -> Timing:
    """Padding-free and without recomputation."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from torch._dynamo.utils import counters
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from bridge.training.runtime import hardware

    # As in Bridge: trained weights have fp32 masters, and frozen ones do not.
    dtype = hardware.dtype_of(job.precision) if job.lora_rank else torch.float32
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype, device_map=hardware.device_type())
    if fastest:
        compile_layers(model.model.layers)
    adapters = job.lora_rank and LoraConfig(r=job.lora_rank, lora_alpha=2 * job.lora_rank, target_modules="all-linear")
    chats = [json.loads(line)["messages"] for line in job.rows.read_text().splitlines()]
    ends: list[float] = []
    graphs: list[int] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())
            graphs.append(counters["stats"]["unique_graphs"])

        on_train_begin = on_step_end

    with tempfile.TemporaryDirectory() as scratch:
        arguments = SFTConfig(
            output_dir=scratch,
            max_steps=job.steps,
            per_device_train_batch_size=job.batch_size // job.trl_passes,
            gradient_accumulation_steps=job.trl_passes,
            train_sampling_strategy="sequential",
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            padding_free=True,
            max_length=None,
            bf16=job.precision == "bf16",
            use_liger_kernel=liger,
            gradient_checkpointing=False,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = SFTTrainer(
            model,
            arguments,
            train_dataset=Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]),
            processing_class=AutoTokenizer.from_pretrained(job.model),
            callbacks=[Clock()],
            peft_config=adapters or None,
        )
        trainer.train()
    if graphs[-1] > graphs[1]:
        print("Note: TRL compiled again after its first step, and that time counts against it.")
    log = trainer.state.log_history[: job.steps]
    seen = [0, *(round(entry["num_tokens"]) for entry in log)]
    seconds, tokens = ([after - before for before, after in pairwise(totals)] for totals in (ends, seen))
    return Timing(seconds, tokens, [entry["loss"] for entry in log], peak_memory())
