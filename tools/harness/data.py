"""Data sets over a byte tokenizer, without a model, and shards written by hand."""

import io
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bridge.data.config import DataConfig
from bridge.data.dataset import Dataset
from bridge.data.encoder import Encoder, Sequence
from bridge.models.language.tiny import byte_tokenizer


def open_dataset(train: Any, *, tokenizer: Any = None, seed: int = 0, pairs: bool = False, **settings: Any) -> Dataset:
    """In file order unless `shuffle=True` is given."""
    config = DataConfig(train=train, **{"shuffle": False} | settings)
    return Dataset(Encoder(tokenizer or byte_tokenizer(), config, vocab_size=1 << 20, pairs=pairs), seed)


def sequences_of(dataset: Dataset) -> list[Sequence]:
    rows = dataset.train.take(0, len(dataset.train))
    return [sequence for n in range(len(rows)) for sequence in rows[n].sequences]


def tokens_and_labels(dataset: Dataset) -> list[tuple[list[int], list[bool]]]:
    return [(sequence.tokens.tolist(), sequence.trained.tolist()) for sequence in sequences_of(dataset)]


def write_tar(path: Path, members: Mapping[str, bytes]) -> Path:
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return path
