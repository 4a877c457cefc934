"""`bridge check`'s memory estimate beside the measured peak of a short run.

By default the peak is the process's. With `--tensors` it is the bytes in one rank's tensors, which can tell device
from host and one rank from the machine, and the estimate then leaves out its allowance for the runtime.
"""

import argparse
import contextlib
import random
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measuring import SMOLLM, isolated, peak_memory, word_problem

CASES: dict[str, dict[str, Any]] = {
    "4 layers, eager": {"model.layers": 4, "model.compile": False},
    "full, eager, 512-token packs": {"model.compile": False, "train.micro_batch_tokens": 512},
    "full, compiled": {},
    "full, recomputed": {"model.recompute": True},
    "LoRA rank 16": {"lora.rank": 16},
    "full, on transformers' layers": {"model.backend": "transformers"},
    "QLoRA rank 16": {"lora.rank": 16, "model.quantize": "nf4"},
}

_DENSE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "vocab_size": 4096}
_SHAPES: dict[str, dict[str, Any]] = {
    "qwen3": _DENSE | {"head_dim": 64},
    "qwen3_moe": _DENSE | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}
_LORA = {"lora.rank": 8, "model.recompute": True}
_QLORA = _LORA | {"model.quantize": "nf4"}
_BF16 = {"model.precision": "bf16"}
_SHARD = {"parallel.shard": True}
# The model's type, the ranks, the tokens in a row, and the settings.
TENSOR_CASES: dict[str, tuple[str, int, int, dict[str, Any]]] = {
    "full": ("qwen3", 1, 512, {}),
    "full, bf16": ("qwen3", 1, 128, _BF16),
    "experts": ("qwen3_moe", 1, 512, {}),
    "NF4": ("qwen3", 1, 512, _QLORA),
    "NF4, bf16": ("qwen3", 1, 128, _QLORA | _BF16),
    "NF4, adapters on experts": ("qwen3_moe", 1, 256, _QLORA | {"lora.targets": "all-linear,experts"}),
    "attention kept": ("qwen3", 1, 2048, _LORA | {"model.recompute": "keep_attention"}),
    "offloaded": ("qwen3", 1, 2048, _LORA | {"model.offload": True}),
    "offloaded, in tiles": ("qwen3", 1, 6144, _LORA | {"model.offload": True, "model.layers": 2}),
    "sharded on 2": ("qwen3", 2, 128, _SHARD),
    "sharded on 2, bf16": ("qwen3", 2, 64, _SHARD | _BF16),
    "sharded on 3, LoRA": ("qwen3", 3, 128, _SHARD | _LORA),
    "sharded on 2, experts": ("qwen3_moe", 2, 128, _SHARD | {"model.recompute": True}),
}


def tensor_case(name: str, folder: Path) -> tuple[Any, int]:
    """The config of one eager step, and its ranks."""
    from bridge.models.language.tiny import write_model, write_rows
    from bridge.training.recipes import load_config

    model_type, ranks, tokens, changes = TENSOR_CASES[name]
    source = write_model(folder / "model", model_type, max_position_embeddings=tokens, **_SHAPES[model_type])
    rows = write_rows(folder / "rows.jsonl", [{"text": ("a quick fox " * tokens)[: tokens - 1]}] * 6)
    settings = {
        "output": folder / "run",
        "model": {"source": source, "compile": False, "precision": "fp32"},
        "data": {"train": rows, "max_length": tokens},
        "train.steps": 1,
        "train": {"batch_size": ranks * (2 if tokens < 2048 else 1), "micro_batch_tokens": tokens},
        "logging.tensorboard": False,
    }
    return load_config("pretrain", settings | changes), ranks


def estimated_tensor_bytes(config: Any, ranks: int) -> int:
    from bridge.training.check import check

    return sum(size for use, size in check(config, ranks).memory.items() if use not in ("runtime", "offloaded"))


def compare_tensors() -> None:
    from harness.counting import counted_peaks
    from harness.ranks import Ranks

    lines = [f"{'':<32}{'estimate MiB':>13}{'counted':>10}{'error':>8}"]
    with contextlib.closing(Ranks()) as workers:
        for name in TENSOR_CASES:
            with tempfile.TemporaryDirectory() as scratch:
                config, ranks = tensor_case(name, Path(scratch))
                estimate = estimated_tensor_bytes(config, ranks)
                peak = max(peaks["training"] for peaks in workers.run(ranks, counted_peaks, config))
            lines.append(f"{name:<32}{estimate / 2**20:>13.1f}{peak / 2**20:>10.1f}{estimate / peak - 1:>+8.1%}")
    print("\n".join(lines))


def measure(settings: dict[str, Any]) -> tuple[int, int]:
    from bridge.training.check import check
    from bridge.training.recipes import load_config
    from bridge.training.train import train

    config = load_config("sft", settings)
    train(config)
    peak = peak_memory()
    return sum(check(config).memory.values()), peak


def soft_capped_case(folder: Path) -> dict[str, Any]:
    """A toy Gemma with its release's vocabulary, so that nearly all of the memory is for one long row's logits."""
    from bridge.models.language.tiny import write_model, write_rows

    source = write_model(folder / "gemma", "gemma2", head_dim=16, vocab_size=262_144, max_position_embeddings=1024)
    rows = write_rows(folder / "long.jsonl", [{"prompt": "Go", "completion": "la " * 256}] * 2)
    return {"model.source": source, "data.train": rows, "train.batch_size": 1}


def main(arguments: list[str] | None = None) -> None:
    from bridge.models.language.tiny import write_rows

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--tensors", action="store_true")
    options = parser.parse_args(arguments)
    if options.tensors:
        compare_tensors()
        return

    generator = random.Random(0)
    print(f"{'':<32}{'estimate GiB':>13}{'measured':>10}{'error':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        cases = CASES | {"soft cap, 262,144 tokens": soft_capped_case(Path(scratch))}
        for number, (name, changes) in enumerate(cases.items()):
            rows = write_rows(Path(scratch, "rows.jsonl"), [word_problem(generator) for _ in range(16)])
            run = {"model.source": options.model, "data.train": rows, "train.batch_size": 8}
            estimate, peak = isolated(measure, run | changes | {"output": f"{scratch}/{number}"})
            print(f"{name:<32}{estimate / 2**30:>13.2f}{peak / 2**30:>10.2f}{estimate / peak - 1:>+8.0%}", flush=True)


if __name__ == "__main__":
    main()
