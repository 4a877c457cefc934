"""What the tiny recipes of every package make their toy models and data with."""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bridge.errors import ConfigError
from bridge.settings import cache_folder

_SECONDS_TO_WAIT = 120
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WEIGHT_SPREAD = 0.08  # wide enough for attention to matter, so that a leak between rows changes the loss


def byte_tokenizer(special_tokens: tuple[str, ...] = ("<|im_start|>", "<|im_end|>"), **settings: Any) -> Any:
    """One token per byte, then the special ones. The last of those is both EOS and the pad token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {byte: number for number, byte in enumerate(alphabet)}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special_tokens))
    defaults = {"chat_template": CHATML, "eos_token": special_tokens[-1], "pad_token": special_tokens[-1]}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **defaults | settings)


def roughened(build: Callable[[], Any], seed: int = 0) -> Any:
    """Builds a model, and adds noise to all its weights, so that no norm or bias keeps its neutral value."""
    import torch

    from bridge.nn.seeding import seeded

    with seeded(seed), torch.no_grad():
        model = build()
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and not name.endswith("dt_bias"):
                tensor.add_(torch.randn_like(tensor) * _WEIGHT_SPREAD)
    return model


def write_rows(path: Path, rows: list[dict[str, Any]]) -> Path:
    """Writes rows as JSON lines, and returns the path."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _written_by_rank_0(folder: Path) -> Path:
    """Waits for the folder to appear. In a process group, transformers saves a model on rank 0 alone."""
    deadline = time.monotonic() + _SECONDS_TO_WAIT
    while not folder.exists():
        if time.monotonic() > deadline:
            raise ConfigError(f"Rank 0 has not written {folder}. Load a tiny recipe before joining a process group.")
        time.sleep(0.1)
    return folder


def cached_folder(name: str, write: Callable[[Path], object]) -> Path:
    """A folder in the cache, which `write` fills the first time. It appears only once complete."""
    folder = cache_folder() / name
    if folder.exists():
        return folder
    import torch.distributed as dist

    from bridge.training.runtime.quiet import silence_libraries

    if dist.is_initialized() and dist.get_rank() > 0:
        return _written_by_rank_0(folder)
    silence_libraries()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            made = Path(scratch, "tiny")
            made.mkdir()
            write(made)
            made.rename(folder)
    except OSError as error:
        if not folder.exists():  # otherwise another rank got there first
            raise ConfigError(f"Cannot write {folder}: {error}. BRIDGE_CACHE moves the cache.") from None
    return folder
