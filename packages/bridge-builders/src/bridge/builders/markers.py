"""Finds replies among bare token ids, by the text around them.

Rows from the data set builders carry exact masks and need none of this. The search is in the decoded text,
since a marker's last character often shares a token with the reply.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream

from bridge.builders.errors import OumiConfigError
from bridge.data.chat.stops import Stops
from bridge.data.chat.template import ChatTemplate
from bridge.data.literal import any_of


@dataclass(frozen=True)
class Markers:
    response: str
    ends: tuple[str, ...] = ()
    """Close a reply, and are trained."""
    following: tuple[str, ...] = ()
    """Open the next turn, and are not."""

    @classmethod
    def of_template(cls, tokenizer: Any) -> Self | None:
        if tokenizer.chat_template is None:
            return None
        template = ChatTemplate(
            tokenizer.get_chat_template(), tokenizer.special_tokens_map, tokenizer.get_added_vocab()
        )
        stops = Stops(template)
        if not stops.reply_header.strip():
            return None
        between = stops.between_reply_and_user
        following = (between,) if between and not stops.pattern.search(between) else ()
        return cls(stops.reply_header, tuple(sorted(stops.tokens)), following)


def choose_markers(tokenizer: Any, *given: str | Sequence[int] | None, to_the_end: bool) -> Markers:
    """`given` are the response, end-of-turn and instruction markers. The template supplies what is missing."""
    response, end, instruction = (m if m is None or isinstance(m, str) else tokenizer.decode(m) for m in given)
    if response and (end or instruction or to_the_end):
        return Markers(response, (end,) if end else (), (instruction,) if instruction else ())
    found = Markers.of_template(tokenizer)
    if found is None:
        raise OumiConfigError(
            "The chat template does not show where a reply starts. "
            "Give the collator response_template and end_of_turn_template."
        )
    following = (instruction,) if instruction else found.following
    return Markers(response or found.response, (end,) if end else found.ends, following)


class ReplyFinder:
    def __init__(self, tokenizer: Any, markers: Markers) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._markers = markers
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        self._added_text = any_of(token for token in self._added if token.strip())

    def replies(self, tokens: NDArray[np.int64]) -> list[slice]:
        stream = DecodeStream(skip_special_tokens=False)
        pieces = [stream.step(self._backend, token) or "" for token in tokens.tolist()]
        text = "".join(pieces)
        stops = np.cumsum([0, *map(len, pieces)])[1:]

        def after(character: int) -> int:
            """The number of tokens that end by this character. Those of half a character belong to what follows."""
            count = int(np.searchsorted(stops, character, side="right"))
            return int(np.searchsorted(stops, stops[count - 1], side="left")) + 1 if count else 0

        def places(markers: Sequence[str]) -> Iterator[re.Match[str]]:
            for match in any_of(markers).finditer(text):
                held = set(tokens[after(match.start()) : after(match.end()) + 1].tolist())
                if held.issuperset(self._added[token] for token in self._added_text.findall(match[0])):
                    yield match  # and not a message that only spells a special token

        closings = [(m.start(), m.end()) for m in places(self._markers.ends)]
        closings = sorted(closings + [(m.start(), m.start()) for m in places(self._markers.following)])
        found = []
        done = 0
        for opening in places([self._markers.response]):
            if opening.start() >= done or not closings:
                done = next((stop for start, stop in closings if start >= opening.end()), len(text))
                found.append(slice(after(opening.end()), after(done) if done < len(text) else len(tokens)))
        return found
