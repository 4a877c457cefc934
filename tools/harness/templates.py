"""TRL's copies of published chat templates, each with a byte tokenizer that has its special tokens."""

import importlib.util
import re
from itertools import groupby
from pathlib import Path
from typing import Any

from bridge.data.config import DataConfig
from bridge.data.encoder import Encoder, Sequence
from bridge.data.records import recognise
from bridge.models.language.tiny import byte_tokenizer
from harness.docs import ROOT

FAULTS = ROOT / "packages/bridge-training/tests/faults"
TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")  # type: ignore[union-attr, arg-type]
_TOKEN = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?(?:INST|THINK|TOOL_CALLS|ARGS|TOOL_RESULTS)\]"
    r"|</?(?:think|tool_call|assistant|start_of_turn|end_of_turn|end_of_utterance)>"
)


def published(name: str) -> str:
    return (TRL_TEMPLATES / f"{name}.jinja").read_text()


def tokenizer_for(template: str, *further: str, eos: str = "</s>") -> Any:
    """Whatever looks like a token in the template is one, and so are the roles that it writes as tokens."""
    roles = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
    tokens = sorted({*_TOKEN.findall(template), *roles, *further, "<s>"} - {eos})
    return byte_tokenizer((*tokens, eos), chat_template=template, bos_token="<s>")


def encoder_for(tokenizer: Any, **settings: Any) -> Encoder:
    return Encoder(tokenizer, DataConfig(**settings), vocab_size=1 << 20, pairs=False)


def encode(encoder: Encoder, messages: list[dict[str, Any]], tools: Any = None) -> Sequence:
    record, _ = recognise({"messages": messages, "tools": tools}, encoder.config.columns)
    return encoder(record)[0]


def trained_runs(tokenizer: Any, sequence: Sequence) -> list[str]:
    runs = groupby(zip(sequence.tokens.tolist(), sequence.trained, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for trained, run in runs if trained]
