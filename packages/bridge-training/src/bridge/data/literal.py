"""Tokenising so that special-token text inside a message stays text.

Before the template runs, each special token in the messages is swapped for an alias of the same
length. Swapping both ways afterwards restores the messages and leaves the template's own tokens as
aliases. A copy of the tokenizer that matches only aliases then encodes the whole text in one pass.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from bridge.data.rows import BadRowError

_PRIVATE_USE = 0xF0000


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class LiteralTokenizer:
    def __init__(self, original: Tokenizer, turn_tokens: set[str]) -> None:
        """`turn_tokens` count as special even where the tokenizer does not flag them."""
        self._original, added = original, sorted(original.get_added_tokens_decoder().items())
        self._special = {i: token for i, token in added if token.special or token.content in turn_tokens}
        self._aliases = {
            token.content: chr(_PRIVATE_USE + place) + token.content[1:]
            for place, token in enumerate(self._special.values())
        }
        self._swaps = self._aliases | {alias: text for text, alias in self._aliases.items()}
        self._special_text = any_of(self._aliases)
        self._either = any_of(self._swaps)

    def mentions_special(self, text: str) -> bool:
        return self._special_text.search(text) is not None

    def swap(self, value: Any) -> Any:
        """Exchanges special tokens and aliases in every string of a JSON-like value."""
        if isinstance(value, str):
            return self._either.sub(lambda match: self._swaps[match[0]], value)
        if isinstance(value, dict):
            return {self.swap(key): self.swap(member) for key, member in value.items()}
        return [self.swap(item) for item in value] if isinstance(value, list) else value

    @cached_property
    def _copy(self) -> tuple[Tokenizer, dict[int, int]]:
        tokenizer = Tokenizer.from_str(self._original.to_str())
        tokenizer.add_special_tokens([token.content for token in self._special.values() if not token.special])
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens([
            AddedToken(self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
            for t in self._special.values()
        ])  # fmt: skip
        new_ids = {token.content: i for i, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {new_ids[self._aliases[t.content]]: i for i, t in self._special.items()}

    def encode(self, swapped: str) -> tuple[list[int], Any]:
        """Token ids, and the encoding that locates them in the text."""
        tokenizer, real_ids = self._copy
        encoding = tokenizer.encode_batch([swapped], add_special_tokens=False)[0]
        for token_id in self._special.keys() & set(encoding.ids):
            if (content := self._special[token_id].content) in swapped:
                raise BadRowError(f"holds {content}, which this tokenizer cannot spell as ordinary text")
        return [real_ids.get(token_id, token_id) for token_id in encoding.ids], encoding
