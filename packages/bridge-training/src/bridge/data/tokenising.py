"""Tokenises text of any length in bounded memory.

A tokenizer needs some hundred bytes for each character that it is given at once. So long text goes through it in
windows that overlap, and the windows are joined at a place where both cut the text into the same tokens.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from bridge.data.rows import BadRowError

WINDOW_CHARS = 1 << 18
OVERLAP_CHARS = 1 << 12
MAX_WINDOW_CHARS = 1 << 22
_AGREEING_TOKENS = 8

type Spans = Sequence[tuple[int, int]]
"""Ranges of characters."""
type Tokenised = tuple[NDArray[np.int32], list[slice]]
"""The token ids, and for each span the tokens that touch it."""


@dataclass
class _Window:
    encoding: Encoding
    start: int
    stop: int
    """The characters of the text that it holds."""

    def _chars(self, token: int) -> tuple[int, int]:
        chars = self.encoding.token_to_chars(token)
        assert chars is not None  # only the tokens that a post-processor adds have none
        first, last = chars
        return self.start + first, self.start + last

    def token_start(self, token: int) -> int:
        return self._chars(token)[0]

    def starting_before(self, position: int) -> int:
        return bisect_left(range(len(self.encoding)), position, key=self.token_start)

    def ending_by(self, position: int) -> int:
        return bisect_right(range(len(self.encoding)), position, key=lambda token: self._chars(token)[1])

    def cuts_from(self, position: int) -> list[tuple[int, int]]:
        first = self.starting_before(position)
        return [self._chars(token) for token in range(first, min(first + _AGREEING_TOKENS, len(self.encoding)))]


def _window(tokenizer: Tokenizer, text: str, start: int, size: int) -> _Window:
    piece = text[start : start + size]
    # Only the batch methods release the interpreter.
    return _Window(tokenizer.encode_batch([piece], add_special_tokens=False)[0], start, start + len(piece))


def _windows(tokenizer: Tokenizer, text: str) -> Iterator[tuple[_Window, int, int]]:
    """Each window, and the range of its tokens that counts."""
    window = _window(tokenizer, text, 0, WINDOW_CHARS)
    first = 0
    while window.stop < len(text):
        restart = window.cuts_from(window.stop - OVERLAP_CHARS)
        join = window.stop - OVERLAP_CHARS // 2
        following = _window(tokenizer, text, restart[0][0], WINDOW_CHARS) if restart else None
        if following and following.start < join and following.cuts_from(join) == window.cuts_from(join) != []:
            yield window, first, window.starting_before(join)
            window = following
            first = following.starting_before(join)
            continue
        size = 2 * (window.stop - window.start)
        if size > MAX_WINDOW_CHARS:
            raise BadRowError(f"has no break between words in the {size // 2:,} characters after {window.start:,}")
        window = _window(tokenizer, text, window.start, size)
    yield window, first, len(window.encoding)


def touching(encoding: Encoding, start: int, stop: int) -> slice:
    """The tokens that touch a span. Listing all offsets takes far longer than asking for two characters' tokens."""
    first = encoding.char_to_token(start)
    following = encoding.char_to_token(stop)
    if first is not None and following and _is_boundary(encoding, following, stop):
        return slice(first, following)
    window = _Window(encoding, 0, stop)
    return slice(window.ending_by(start) if first is None else first, window.starting_before(stop))


def _is_boundary(encoding: Encoding, token: int, position: int) -> bool:
    """Whether `token` is the first that starts at or after a position."""
    before = encoding.token_to_chars(token - 1)
    own = encoding.token_to_chars(token)
    return before is not None and own is not None and before[0] < position <= own[0]


def _with_slices(encoding: Encoding, spans: Spans) -> Tokenised:
    slices = [touching(encoding, start, stop) for start, stop in spans]
    return np.fromiter(encoding.ids, np.int32, len(encoding)), slices


def tokenise_together(tokenizer: Tokenizer, texts: list[tuple[str, Spans]]) -> list[Tokenised]:
    needs_offsets = any(spans for _, spans in texts)
    encode = tokenizer.encode_batch if needs_offsets else tokenizer.encode_batch_fast
    encodings = encode([text for text, _ in texts], add_special_tokens=False)
    return [_with_slices(encoding, spans) for encoding, (_, spans) in zip(encodings, texts, strict=True)]


def in_batches(texts: list[tuple[str, Spans]]) -> Iterator[list[tuple[str, Spans]]]:
    """Of short texts, as many at a time as fit into a window."""
    first = 0
    characters = 0
    for place, (text, _) in enumerate(texts):
        characters += len(text)
        if characters > WINDOW_CHARS:
            yield texts[first:place]
            first = place
            characters = len(text)
    yield texts[first:]


def is_short(text: str) -> bool:
    return len(text) <= WINDOW_CHARS


def tokenise(tokenizer: Tokenizer, text: str, spans: Spans = ()) -> Tokenised:
    if is_short(text):
        return tokenise_together(tokenizer, [(text, spans)])[0]
    pieces = []
    starts = [0] * len(spans)
    stops = [0] * len(spans)
    for window, first, last in _windows(tokenizer, text):
        pieces.append(np.array(window.encoding.ids[first:last], np.int32))
        for number, (start, stop) in enumerate(spans):
            starts[number] += min(max(window.ending_by(start), first), last) - first
            stops[number] += min(max(window.starting_before(stop), first), last) - first
    return np.concatenate(pieces), [slice(start, stop) for start, stop in zip(starts, stops, strict=True)]
