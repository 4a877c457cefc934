"""Tokenises once the opening that many chats share, such as a system prompt or a list of tools.

A tokenizer first cuts a text at its special tokens, and then takes each piece alone. So the text before such a token
has the same tokens whatever follows.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from bridge.data.token_widths import by_widths, token_widths
from bridge.data.tokenising import Spans, Tokenised, in_batches, tokenise_together, touching

_REMEMBERED = 16


@dataclass(frozen=True)
class _Opening:
    characters: int
    ids: NDArray[np.int32]
    encoding: Encoding
    """Of a somewhat longer text."""

    def later_spans(self, spans: Spans) -> Spans:
        """Their parts after the opening, counted from its end."""
        cut = self.characters
        return [(start - cut if start > cut else 0, stop - cut if stop > cut else 0) for start, stop in spans]

    def followed_by(self, rest: Tokenised, spans: Spans) -> Tokenised:
        ids, later_slices = rest
        count = len(self.ids)
        slices = []
        for (start, stop), later in zip(spans, later_slices, strict=True):
            first = count + later.start
            last = count + later.stop
            if start < self.characters:
                own = touching(self.encoding, start, min(stop, self.characters))
                first = own.start
                last = own.stop if stop <= self.characters else last
            slices.append(slice(first, last))
        return np.concatenate([self.ids, ids]), slices


class OpeningTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        # Whether the others match depends on the text before them.
        self._cutting = {n for n, token in added.items() if not (token.lstrip or token.normalized or token.single_word)}
        self._known: dict[str, _Opening | None] = {}

    def _opening(self, shared: str) -> _Opening | None:
        if shared not in self._known:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[shared] = self._find_opening(shared)
        return self._known[shared]

    def _find_opening(self, shared: str) -> _Opening | None:
        """What comes before the last special token in `shared`."""
        encoding = self._tokenizer.encode(shared, add_special_tokens=False)
        ids = encoding.ids
        for place in reversed(range(1, len(ids))):
            start, _ = encoding.token_to_chars(place) or (0, 0)
            # A model may also give such an id, for what it does not know.
            if ids[place] in self._cutting and shared.startswith(self._tokenizer.id_to_token(ids[place]) or "", start):
                return _Opening(start, np.array(ids[:place], np.int32), encoding)
        return None

    @cached_property
    def _widths(self) -> NDArray[np.int64] | None:
        return token_widths(self._tokenizer)

    def _together(self, texts: list[tuple[str, Spans]]) -> list[Tokenised]:
        """Only those texts are given offsets for which the tokens' widths do not serve."""
        results: dict[int, Tokenised | None] = {}
        measurable = [place for place, (text, spans) in enumerate(texts) if spans and text.isascii()]
        if measurable and self._widths is not None:
            encode = self._tokenizer.encode_batch_fast
            encodings = encode([texts[place][0] for place in measurable], add_special_tokens=False)
            for place, encoding in zip(measurable, encodings, strict=True):
                results[place] = by_widths(encoding.ids, self._widths, *texts[place])
            if not any(results.values()):  # or every text would be tokenised twice
                self._widths = None
        others = iter(tokenise_together(self._tokenizer, [one for n, one in enumerate(texts) if not results.get(n)]))
        return [results.get(place) or next(others) for place in range(len(texts))]

    def __call__(self, texts: list[tuple[str, Spans, int]]) -> list[Tokenised]:
        """As `tokenise` for each short text. With its spans comes how much of it other texts may begin with."""
        openings = [self._opening(text[:shared]) if shared else None for text, _, shared in texts]
        rests = [
            (text[opening.characters :], opening.later_spans(spans)) if opening else (text, spans)
            for (text, spans, _), opening in zip(texts, openings, strict=True)
        ]
        tokenised = [result for batch in in_batches(rests) for result in self._together(batch)]
        return [
            opening.followed_by(rest, spans) if opening else rest
            for (_, spans, _), opening, rest in zip(texts, openings, tokenised, strict=True)
        ]
