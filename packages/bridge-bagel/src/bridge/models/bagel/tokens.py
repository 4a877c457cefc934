"""Text to ids and back. BAGEL has no chat template: four special tokens delimit every text and image."""

import hashlib
from pathlib import Path

from tokenizers import Tokenizer

from bridge.diffusion.components import Component
from bridge.errors import ModelError

SPECIAL_TOKENS = {
    "bos_token_id": "<|im_start|>",
    "eos_token_id": "<|im_end|>",
    "start_of_image": "<|vision_start|>",
    "end_of_image": "<|vision_end|>",
}


def _open_tokenizer(files: Component) -> tuple[Tokenizer, Path]:
    """The tokenizer, and the file that has its vocabulary."""
    whole = files.file("tokenizer.json")
    if whole:
        return Tokenizer.from_file(str(whole)), whole
    vocabulary = files.file("vocab.json")
    if vocabulary and files.file("merges.txt"):
        from transformers import Qwen2Tokenizer

        return Qwen2Tokenizer.from_pretrained(files.tokenizer_files[0].parent).backend_tokenizer, vocabulary
    raise ModelError(f"{files.key}: {files} has no tokenizer.json. Save the model's tokenizer there.")


class BagelTokenizer:
    """A model's tokenizer, with BAGEL's four special tokens added. `special` has their ids."""

    def __init__(self, files: Component) -> None:
        with files.loading("the tokenizer"):
            self._tokenizer, path = _open_tokenizer(files)
        self.fingerprint = hashlib.sha256(path.read_bytes()).hexdigest()
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
        self._tokenizer.encode_special_tokens = True  # so that their spelling in a caption stays text
        ids: dict[str, int] = self._tokenizer.get_vocab()
        self.special = {key: ids[text] for key, text in SPECIAL_TOKENS.items()}
        self.size = max(ids.values()) + 1

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def save(self, folder: Path) -> None:
        self._tokenizer.save(str(folder / "tokenizer.json"))
