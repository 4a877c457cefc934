"""Streams of short documents over a byte tokenizer, read in this process and without a model."""

from typing import Any

from bridge.data.config import DataConfig
from bridge.data.encoder import Encoder
from bridge.data.index import Sample
from bridge.data.stream.feed import Feed
from bridge.data.stream.tokens import StreamedDataset
from bridge.models.language.tiny import byte_tokenizer

_TOKENIZER = byte_tokenizer()


def open_stream(train: Any, **settings: Any) -> StreamedDataset:
    config = DataConfig(train=train, stream=True, **{"loss_on": "all"} | settings)
    return StreamedDataset(Encoder(_TOKENIZER, config, vocab_size=1 << 20, pairs=False), seed=0)


def text_of(sample: Sample) -> str:
    return str(_TOKENIZER.decode(sample.sequences[0].tokens.tolist(), skip_special_tokens=True))


def texts_of(feed: Feed[Any], steps: range) -> list[str]:
    return [text_of(sample.content) for step in steps for sample in feed.step(step)]
