"""Finds which tokens touch a span from their lengths, where the tokenizer allows it.

A tokenizer spends a tenth of its time on working out offsets. But a byte-level token is spelt with one letter for each
byte, so in ASCII text the lengths of the tokens tell the same.
"""

import json
from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models

from bridge.data.tokenising import Spans, Tokenised

_ADDING_NOTHING = ("ByteLevel", "Split", "Digits", "Punctuation", "NFC")


def _steps(stage: Any, listed_as: str) -> list[dict[str, Any]]:
    """The settings of each step of a tokenizer's normalizer or pre-tokenizer."""
    if stage is None:
        return []
    settings = json.loads(stage.__getstate__())
    return list(settings[listed_as]) if settings["type"] == "Sequence" else [settings]


def token_widths(tokenizer: Tokenizer) -> NDArray[np.int64] | None:
    """The characters of ASCII text that each id stands for. None unless tokens hold nothing but the text's bytes."""
    model = tokenizer.model
    if not isinstance(model, models.BPE):
        return None
    if model.unk_token or model.byte_fallback or model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    steps = _steps(tokenizer.normalizer, "normalizers") + _steps(tokenizer.pre_tokenizer, "pretokenizers")
    if any(step["type"] not in _ADDING_NOTHING or step.get("add_prefix_space") for step in steps):
        return None
    vocabulary = tokenizer.get_vocab()
    widths = np.zeros(max(vocabulary.values()) + 1, np.int64)
    widths[list(vocabulary.values())] = list(map(len, vocabulary))
    return widths


def by_widths(ids: list[int], widths: NDArray[np.int64], text: str, spans: Spans) -> Tokenised | None:
    """For ASCII text. None if the tokenizer has dropped some of it, such as the space beside a special token."""
    tokens = np.fromiter(ids, np.int32, len(ids))
    ends = widths.take(tokens).cumsum().data
    if not ids or ends[-1] != len(text):
        return None
    slices = []
    for start, stop in spans:
        last = bisect_left(ends, stop) + 1 if stop else 0
        slices.append(slice(bisect_right(ends, start), min(last, len(ids))))
    return tokens, slices
