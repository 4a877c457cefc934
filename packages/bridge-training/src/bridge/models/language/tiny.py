"""Toy models and counting exercises, made on the spot, for the tiny recipes and for tests."""

import random
from pathlib import Path
from typing import Any

from bridge.toys import CHATML, byte_tokenizer, cached_folder, roughened, write_rows

__all__ = [
    "CHATML",
    "byte_tokenizer",
    "cached_folder",
    "exercises",
    "more_tiny_files",
    "roughened",
    "tiny_files",
    "write_model",
    "write_rows",
]

_REFUSAL = "I would rather not."
_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def write_model(folder: Path, model_type: str = "llama", seed: int = 0, **settings: Any) -> Path:
    """Writes a toy model of any transformers type, with its tokenizer. A setting of None is left out of the config."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = byte_tokenizer()
    ids = {
        "vocab_size": 320,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    shape = {key: value for key, value in (_SHAPE | settings).items() if value is not None}
    config = AutoConfig.for_model(model_type, **ids | shape)
    roughened(lambda: AutoModelForCausalLM.from_config(config), seed).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def exercises(count: int, seed: int = 0) -> list[tuple[str, str]]:
    """Questions and answers whose lengths vary widely."""
    generator = random.Random(seed)
    pairs = []
    for row in range(count):
        start = generator.randrange(20)
        length = (1, 30, 2, 12, 4)[row % 5]
        answer = " ".join(str(number) for number in range(start, start + length))
        pairs.append((f"Count {length} from {start}.", answer))
    return pairs


def tiny_files() -> Path:
    """A folder in the cache with `model`, `chats.jsonl`, `documents.jsonl` and `pairs.jsonl`."""

    def write(folder: Path) -> None:
        pairs = exercises(128)
        write_model(folder / "model", tie_word_embeddings=True)
        write_rows(folder / "chats.jsonl", [{"prompt": q, "completion": a} for q, a in pairs])
        write_rows(folder / "documents.jsonl", [{"text": f"{q} {a}"} for q, a in pairs])
        write_rows(folder / "pairs.jsonl", [{"prompt": q, "chosen": a, "rejected": _REFUSAL} for q, a in pairs])

    return cached_folder("tiny-1", write)


def more_tiny_files() -> Path:
    """A second folder, with `teacher` and `labelled.jsonl`. The first stays as it is, since runs record its path."""

    def write(folder: Path) -> None:
        write_model(folder / "teacher", seed=1, hidden_size=96)
        rows = []
        for number, (question, answer) in enumerate(exercises(128)):
            is_wanted = number % 3 > 0
            rows.append({"prompt": question, "completion": answer if is_wanted else _REFUSAL, "label": is_wanted})
        write_rows(folder / "labelled.jsonl", rows)

    return cached_folder("tiny-objectives-1", write)
