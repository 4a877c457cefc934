"""Qwen's models with LoRA and in full, against TRL with Liger's kernels or transformers alone."""

import random
import string
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu.targets import AS_IT_IS, BRIDGE, FP8, LIGER, TRANSFORMERS, with_micro_batch
from benchmarks.language import Job, run_bridge, run_trl
from benchmarks.measuring import Timing

_SHARED = {"head_dim": 128, "num_key_value_heads": 8, "vocab_size": 151_936, "max_position_embeddings": 40_960}
QWEN2_7B = {"hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28, "vocab_size": 152_064}
QWEN2_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
QWEN3_8B = _SHARED | {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36}
QWEN3_8B |= {"num_attention_heads": 32, "tie_word_embeddings": False}
QWEN3_1_7B = _SHARED | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
QWEN3_1_7B |= {"num_attention_heads": 16, "tie_word_embeddings": True}
# Twelve of Qwen3-30B-A3B's 48 layers.
_QWEN3_MOE = _SHARED | {"hidden_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 32}
_QWEN3_MOE |= {"num_key_value_heads": 4, "moe_intermediate_size": 768, "norm_topk_prob": True}
_QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8}
_TOY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8, "vocab_size": 320}
_TOY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_TOY_EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
_TOY_ROW_TOKENS = (64, 32, 40, 56)
_TEMPLATE_TOKENS = 21
_BRIDGE_SETTINGS = {BRIDGE: {}, FP8: {"model.fp8": "rowwise"}, AS_IT_IS: {"model.backend": "transformers"}}


@dataclass(frozen=True)
class QwenCase:
    model_type: str
    shape: dict[str, Any]
    row_tokens: tuple[int, ...]
    """The rows' lengths, over and over."""
    rows: int
    """In a step."""
    steps: int
    peer_rows: tuple[int, ...]
    """The micro-batches that the peer tries."""
    peer: str = LIGER
    bridge_sides: tuple[str, ...] = (BRIDGE,)
    training: dict[str, Any] = field(default_factory=dict)
    """Further fields of the `Job`."""

    def _job(self, folder: Path, small: bool) -> Job:
        job = Job(str(folder / "model"), folder / "rows.jsonl", self.steps, self.rows, "bf16", **self.training)
        return replace(job, steps=3, batch_size=max(self.peer_rows), precision="fp32") if small else job

    def write(self, folder: Path, small: bool) -> None:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        from bridge.models.language.tiny import byte_tokenizer, write_rows
        from bridge.training.runtime import hardware

        job = self._job(folder, small)
        toy = _TOY | (_TOY_EXPERTS if "num_experts" in self.shape else {})
        config = AutoConfig.for_model(self.model_type, **self.shape | (toy if small else {}))
        torch.manual_seed(0)
        with torch.device(hardware.device_type()):
            model = AutoModelForCausalLM.from_config(config, dtype=hardware.dtype_of(job.precision))
        model.save_pretrained(job.model, max_shard_size="4GB")
        byte_tokenizer().save_pretrained(job.model)
        generator = random.Random(0)

        def chat(tokens: int) -> dict[str, Any]:
            """A quarter is the prompt."""
            text = "".join(generator.choices(string.ascii_letters, k=tokens - _TEMPLATE_TOKENS))
            turns = {"user": text[: len(text) // 4], "assistant": text[len(text) // 4 :]}
            return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}

        lengths = _TOY_ROW_TOKENS if small else self.row_tokens
        write_rows(job.rows, [chat(lengths[row % len(lengths)]) for row in range(job.steps * job.batch_size)])

    def _run_bridge(self, side: str, folder: Path, small: bool) -> Timing:
        return run_bridge(self._job(folder, small), settings=_BRIDGE_SETTINGS[side])

    def _run_peer(self, rows: int, folder: Path, small: bool) -> Timing:
        job = self._job(folder, small)
        has_liger = self.peer == LIGER and not small  # its kernels need a GPU
        return run_trl(replace(job, trl_passes=job.batch_size // rows), liger=has_liger)

    @property
    def SIDES(self) -> dict[str, Callable[[Path, bool], Timing]]:
        own = {side: partial(self._run_bridge, side) for side in self.bridge_sides}
        peers = {with_micro_batch(self.peer, rows): partial(self._run_peer, rows) for rows in self.peer_rows}
        return {**own, **peers}


_MIXED_ROWS = (1024, 512, 256, 256)
_LORA = {"lora_rank": 16}
LORA_8B = QwenCase(
    "qwen3", QWEN3_8B, _MIXED_ROWS, 64, 10, (4, 8, 16), bridge_sides=(BRIDGE, FP8, AS_IT_IS), training=_LORA
)
# 496 rows of 1,024 are 507,904 tokens.
FULL_1_7B = QwenCase("qwen3", QWEN3_1_7B, (1024,), 496, 5, (4, 8, 16), bridge_sides=(BRIDGE, AS_IT_IS))
FULL_7B = QwenCase("qwen2", QWEN2_7B, (1024,), 496, 4, (1, 2, 4), training={"optimizer_state": "bf16"})
_ON_ATTENTION = _LORA | {"lora_targets": ("q_proj", "k_proj", "v_proj", "o_proj")}
EXPERTS = QwenCase("qwen3_moe", _QWEN3_MOE, _MIXED_ROWS, 64, 10, (4, 8, 16, 32), TRANSFORMERS, training=_ON_ATTENTION)
