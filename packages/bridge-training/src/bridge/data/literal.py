"""Tokenising so that special-token text inside a message stays text.

Before the template runs, each special token in the messages is swapped for an alias of the same
length. Swapping both ways afterwards restores the messages and leaves the template's own tokens as
aliases. A copy of the tokenizer that matches only aliases then encodes the whole text in one pass.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from bridge.data.rows import BadRowError
from bridge.data.tokenising import tokenise

_PRIVATE_USE = 0xF0000


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of these texts, or nothing if there are none."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class LiteralTokenizer:
    """A tokenizer that spells out the special tokens that were in a message, and matches only the template's."""

    def __init__(self, original: Tokenizer, turn_tokens: set[str]) -> None:
        """`turn_tokens` count as special even where the tokenizer does not flag them."""
        self._original = original
        added = sorted(original.get_added_tokens_decoder().items())
        self.special = {i: token for i, token in added if token.special or token.content in turn_tokens}
        self._aliases = {
            token.content: chr(_PRIVATE_USE + place) + token.content[1:]
            for place, token in enumerate(self.special.values())
        }
        self._swaps = self._aliases | {alias: text for text, alias in self._aliases.items()}
        self.special_text = any_of(self._aliases)
        self._either = any_of(self._swaps)

    def escape(self, value: Any, kept: Collection[str] = ()) -> Any:
        """Exchanges special tokens, other than those `kept`, and aliases in every string of a JSON-like value."""
        if isinstance(value, str):
            return self._either.sub(lambda match: match[0] if match[0] in kept else self._swaps[match[0]], value)
        if isinstance(value, dict):
            return {self.escape(key, kept): self.escape(member, kept) for key, member in value.items()}
        return [self.escape(item, kept) for item in value] if isinstance(value, list) else value

    @cached_property
    def _copy(self) -> tuple[Tokenizer, NDArray[np.int32]]:
        """The tokenizer that matches aliases, and the original's id for each of its own."""
        tokenizer = Tokenizer.from_str(self._original.to_str())
        tokenizer.add_special_tokens([token.content for token in self.special.values() if not token.special])
        tokenizer.encode_special_tokens = True
        aliases = []
        for token in self.special.values():
            alias = self._aliases[token.content]
            aliases.append(AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized))
        tokenizer.add_tokens(aliases)
        new_ids = {token.content: token_id for token_id, token in tokenizer.get_added_tokens_decoder().items()}
        real_ids = np.arange(max(tokenizer.get_vocab().values()) + 1, dtype=np.int32)
        for token_id, token in self.special.items():
            real_ids[new_ids[self._aliases[token.content]]] = token_id
        return tokenizer, real_ids

    def tokenise(self, escaped: str, spans: Sequence[tuple[int, int]] = ()) -> tuple[NDArray[np.int32], list[slice]]:
        """As `tokenising.tokenise`, for text in which what `escape` changed is to be spelt out."""
        tokenizer, real_ids = self._copy
        swapped = self.escape(escaped)
        ids, slices = tokenise(tokenizer, swapped, spans)
        for token_id in np.unique(ids[np.isin(ids, list(self.special))]).tolist():
            content = self.special[token_id].content
            if content in swapped:
                raise BadRowError(f"holds {content}, which this tokenizer cannot spell as ordinary text")
        return real_ids[ids], slices
