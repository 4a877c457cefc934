"""Qwen3-8B with LoRA and Qwen3-1.7B in full, against TRL with Liger's kernels."""

import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.language import Job, run_bridge, run_trl
from benchmarks.measuring import Timing

_SHARED = {"head_dim": 128, "num_key_value_heads": 8, "vocab_size": 151_936, "max_position_embeddings": 40_960}
QWEN2_7B = {"hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28, "vocab_size": 152_064}
QWEN2_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
QWEN3_8B = _SHARED | {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36}
QWEN3_8B |= {"num_attention_heads": 32, "tie_word_embeddings": False}
QWEN3_1_7B = _SHARED | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
QWEN3_1_7B |= {"num_attention_heads": 16, "tie_word_embeddings": True}
_TOY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8, "vocab_size": 320}

# Rows of these parts of a pack fill it exactly, in Bridge's plan and in TRL's batches alike.
_ROW_PARTS = (2, 4, 8, 8)
_TEMPLATE_TOKENS = 21


@dataclass(frozen=True)
class QwenCase:
    shape: dict[str, Any]
    pack_tokens: int
    lora_rank: int | None = None

    def _job(self, folder: Path, small: bool) -> Job:
        steps, packs, tokens, precision = (4, 2, 256, "fp32") if small else (10, 8, self.pack_tokens, "bf16")
        rows = packs * len(_ROW_PARTS)
        return Job(str(folder / "model"), folder / "rows.jsonl", steps, rows, precision, self.lora_rank, tokens, packs)

    def write(self, folder: Path, small: bool) -> None:
        import torch
        from transformers import AutoModelForCausalLM, Qwen3Config

        from bridge.models.language.tiny import byte_tokenizer, write_rows
        from bridge.training.runtime import hardware

        job, generator = self._job(folder, small), random.Random(0)
        with torch.device(hardware.device_type()):
            config = Qwen3Config(**self.shape | (_TOY if small else {}))
            model = AutoModelForCausalLM.from_config(config, dtype=hardware.dtype_of(job.precision))
        model.save_pretrained(job.model, max_shard_size="4GB")
        byte_tokenizer().save_pretrained(job.model)

        def chat(tokens: int) -> dict[str, Any]:
            """A quarter is the prompt."""
            text = "".join(generator.choices(string.ascii_letters, k=tokens - _TEMPLATE_TOKENS))
            turns = {"user": text[: len(text) // 4], "assistant": text[len(text) // 4 :]}
            return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}

        assert job.pack_tokens is not None
        write_rows(job.rows, [chat(job.pack_tokens // part) for part in _ROW_PARTS * job.trl_passes * job.steps])

    @property
    def SIDES(self) -> dict[str, Callable[[Path, bool], Timing]]:
        # Liger's kernels need a GPU, and compiling a toy would take a hundred times as long as training it.
        return {
            "Bridge": lambda folder, small: run_bridge(self._job(folder, small)),
            "TRL with Liger": lambda folder, small: run_trl(self._job(folder, small), liger=not small),
            "TRL, compiled": lambda folder, small: run_trl(self._job(folder, small), fastest=not small),
        }


LORA_8B = QwenCase(QWEN3_8B, 2048, lora_rank=16)
FULL_1_7B = QwenCase(QWEN3_1_7B, 4096)
