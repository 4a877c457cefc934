"""Toy models and counting exercises, made on the spot, for the tiny recipes and for tests."""

import json
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bridge.errors import ConfigError
from bridge.settings import cache_folder

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_WEIGHT_SPREAD = 0.08  # wide enough for attention to matter, so that a leak between rows changes the loss


def byte_tokenizer(special_tokens: tuple[str, ...] = ("<|im_start|>", "<|im_end|>"), **settings: Any) -> Any:
    """One token per byte, then the special ones. The last of those is both EOS and the pad token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(list(special_tokens))
    defaults = {"chat_template": CHATML, "eos_token": special_tokens[-1], "pad_token": special_tokens[-1]}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **defaults | settings)


def roughened(build: Callable[[], Any], seed: int = 0) -> Any:
    """The model that `build` makes, with no weight, norm or bias left at its neutral value."""
    import torch

    from bridge.nn.seeding import seeded

    with seeded(seed), torch.no_grad():
        model = build()
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and not name.endswith("dt_bias"):
                tensor.add_(torch.randn_like(tensor) * _WEIGHT_SPREAD)
    return model


def write_model(folder: Path, model_type: str = "llama", seed: int = 0, **settings: Any) -> Path:
    """A roughened model of any transformers type. None omits a setting."""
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
    ranges = [(generator.randrange(20), (1, 30, 2, 12, 4)[row % 5]) for row in range(count)]
    return [(f"Count {n} from {start}.", " ".join(map(str, range(start, start + n)))) for start, n in ranges]


def write_rows(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def cached_folder(name: str, write: Callable[[Path], object]) -> Path:
    """A folder in the cache, which `write` fills the first time. It appears only once complete."""
    folder = cache_folder() / name
    if folder.exists():
        return folder
    from bridge.training.runtime.quiet import silence_libraries

    silence_libraries()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (made := Path(scratch, "tiny")).mkdir()
            write(made)
            made.rename(folder)
    except OSError as error:
        if not folder.exists():  # otherwise another rank got there first
            raise ConfigError(f"Cannot write {folder}: {error}. BRIDGE_CACHE moves the cache.") from None
    return folder


def tiny_files() -> Path:
    """A folder in the cache with `model`, `chats.jsonl`, `documents.jsonl` and `pairs.jsonl`."""

    def write(folder: Path) -> None:
        pairs, refusal = exercises(128), "I would rather not."
        write_model(folder / "model", tie_word_embeddings=True)
        write_rows(folder / "chats.jsonl", [{"prompt": q, "completion": a} for q, a in pairs])
        write_rows(folder / "documents.jsonl", [{"text": f"{q} {a}"} for q, a in pairs])
        write_rows(folder / "pairs.jsonl", [{"prompt": q, "chosen": a, "rejected": refusal} for q, a in pairs])

    return cached_folder("tiny-1", write)
