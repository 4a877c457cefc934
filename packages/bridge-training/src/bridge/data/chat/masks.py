"""Finds the text of a chat that is trained: a token is, if and only if the model must generate it at inference.

So a reply's span starts where the generation prompt for that turn ends, and runs through the token that stops it.
"""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from bridge.data.chat.locating import (
    Passage,
    Span,
    Tagged,
    closing_tag,
    generation_blocks,
    locate,
    shared_prefix,
    without_tags,
)
from bridge.data.chat.stops import Stops
from bridge.data.chat.template import MARKER, ChatTemplate
from bridge.data.records import Chat
from bridge.data.rows import BadRowError

# No template writes a longer header, and comparing two of them takes quadratic time.
_MAX_HEADER_CHARS = 2000


class _Place(NamedTuple):
    """Where a passage is in the rendered text, and the message that it belongs to."""

    span: Span
    turn: int

    @property
    def start(self) -> int:
        return self.span[0]

    @property
    def end(self) -> int:
        return self.span[1]


class RenderedChat:
    """A chat's text, and whose words are where. Refuses a chat that the template would not write out in full."""

    def __init__(self, template: ChatTemplate, stops: Stops, chat: Chat) -> None:
        self._template = template
        self._stops = stops
        self._chat = chat
        self.text = template.render(chat)
        self._passages = locate(template, chat, self.text)
        self._blocks = generation_blocks(template, chat, self.text)
        self.lost_reasoning = False
        """Whether earlier turns lost their reasoning, which some templates leave out by design."""
        self._check_nothing_is_dropped()

        self.places: list[_Place] = []
        """Where each passage is, and its turn, in the order of the text."""
        for passage in self._passages:
            # A call's name comes again in the header of its result, which the model does not write.
            spans = passage.spans[:1] if self._role(passage.turn) == "assistant" else passage.spans
            self.places += [_Place(span, passage.turn) for span in spans]
        self.places.sort()
        self._add_missing_stop()

    @cached_property
    def _tagged(self) -> Tagged:
        return Tagged(self._chat)

    def _role(self, turn: int) -> str:
        return str(self._chat.messages[turn]["role"])

    def _check_nothing_is_dropped(self) -> None:
        if self._chat.tools and self._template.try_render(Chat(self._chat.messages)) == self.text:
            raise BadRowError("has tools, which the chat template leaves out. Set data.chat_template")
        for number, passage in enumerate(self._passages):
            if passage.is_whole:
                continue
            if not self._is_dropped_by_design(passage, number):
                what = f"part of the {passage.kind}" if passage.spans else f"the {passage.kind}"
                raise BadRowError(
                    f"the chat template leaves out {what} of message {passage.turn + 1} ({self._role(passage.turn)}). "
                    "Set data.chat_template"
                )
            self.lost_reasoning = True

    def _is_dropped_by_design(self, passage: Passage, number: int) -> bool:
        """Whether a missing passage is reasoning, which templates forget once it is history."""
        message, *later = self._chat.messages[passage.turn :]
        if passage.kind == "reasoning" and any(other["role"] == "user" for other in later):
            return True
        if message["role"] != "assistant" or passage.kind == "tool call" or not later:
            return False
        # To some templates, the words before a call are reasoning too.
        may_be_reasoning = passage.kind == "reasoning" or "tool_calls" in message or bool(passage.spans)
        if not may_be_reasoning:
            return False
        as_last_turn = self._template.try_render(self._tagged.up_to(passage.turn + 1)) or ""
        return passage.words in without_tags(as_last_turn) and closing_tag(number) in as_last_turn

    def _add_missing_stop(self) -> None:
        last = self._chat.messages[-1]
        if last["role"] != "assistant" or not self.places:
            return
        if not self._stops.pattern.search(self.text, self.places[-1].end):
            self.text += self._stops.missing_after(last)

    def reply_spans(self, turn: int) -> list[Span]:
        """The characters of `text` that the model writes in one assistant message."""
        own = [number for number, place in enumerate(self.places) if place.turn == turn]
        if not own:
            raise BadRowError(f"message {turn + 1} is an empty reply")
        spans = []
        start = self._prompt_end(turn, own[0])
        for place, following in pairwise(own):
            between = self.places[place + 1 : following]
            if any(self._role(other.turn) == "tool" for other in between):
                # The template nests results in the turn. The model stops for them, and then goes on.
                spans.append((start, self._turn_end(turn, place)))
                start = self.places[following].start
        spans.append((start, self._turn_end(turn, own[-1])))
        return spans if self._blocks is None else self._as_marked(spans, self._blocks)

    def _prompt_end(self, turn: int, first_place: int) -> int:
        """Where the model starts to write in a turn, whose first passage is `self.places[first_place]`."""
        history = Chat(self._chat.messages[:turn], self._chat.tools)
        prompt = self._template.try_render(history, add_generation_prompt=True)
        if prompt is not None and self.text.startswith(prompt):
            return len(prompt)

        # The template rewrote history, or opens this reply otherwise than it prompts for one. The reply starts after
        # as much of the prompt's ending as stands between the words before it and its own.
        tagged_prompt = self._template.try_render(self._tagged.up_to(turn), add_generation_prompt=True)
        ending = self._stops.prompt_ending if tagged_prompt is None else tagged_prompt.rpartition(MARKER)[2]
        words_start = self.places[first_place].start
        previous_end = self.places[first_place - 1].end if first_place else 0
        gap_start = max(previous_end, words_start - _MAX_HEADER_CHARS)
        gap = self.text[gap_start:words_start]
        matcher = SequenceMatcher(None, self._letters(gap), self._letters(ending[-_MAX_HEADER_CHARS:]), autojunk=False)
        match = matcher.find_longest_match()
        is_stray_space = match.a > 0 and gap[match.a : match.a + match.size].isspace()
        return gap_start if is_stray_space else gap_start + match.a + match.size

    def _turn_end(self, turn: int, last_place: int) -> int:
        """Where the model stops writing after the passage `self.places[last_place]`."""
        words_end = self.places[last_place].end
        is_last = last_place + 1 == len(self.places)
        next_words = len(self.text) if is_last else self.places[last_place + 1].start
        stop = self._stops.pattern.search(self.text, words_end, next_words)
        if stop:
            return stop.end()

        # No stop token is here. The model writes what would also follow these words if they ended the chat.
        number = next(
            number
            for number, passage in enumerate(self._passages)
            if passage.turn == turn and passage.spans and passage.spans[0][1] == words_end
        )
        as_last_turn = self._template.try_render(self._tagged.up_to(turn + 1)) or ""
        _, found, closing = as_last_turn.partition(closing_tag(number))
        if not found and self._passages[number].kind == "tool call":
            raise BadRowError(f"the chat template does not show where the tool call of message {turn + 1} ends")
        here = self._units(self.text[words_end:next_words])
        at_end_of_chat = self._units(without_tags(closing))
        shared = "".join(here[: shared_prefix(here, at_end_of_chat)])
        return words_end + len(shared.rstrip())

    def _units(self, text: str) -> list[str]:
        """Splits a text into tokens, tags, words and characters, so `<think>` and `</think>` do not begin alike."""
        return re.findall(self._template.added_token.pattern + r"|<[^<>\s]+>|\w+|.", text, re.DOTALL)

    def _letters(self, text: str) -> list[tuple[str, int]]:
        """An item for each character, equal only to the same character of the same unit."""
        return [(unit, place) for unit in self._units(text) for place in range(len(unit))]

    def _as_marked(self, spans: list[Span], blocks: list[Span]) -> list[Span]:
        """A reply's spans as the template's `generation` blocks mark them, without the prompt and with the stop."""
        prompt_end = spans[0][0]
        marked = []
        for block_start, block_end in blocks:
            if any(block_start < end and start < block_end for start, end in spans):
                marked.append((max(block_start, prompt_end), block_end))
        for start, end in spans:
            marked += [stop.span() for stop in self._stops.pattern.finditer(self.text, start, end) if stop.end() == end]
        return marked


def check_mask(chat: Chat, trained_turns: Iterable[int], is_trained: Iterable[tuple[int, bool]]) -> None:
    """Refuses a finished mask unless it trains exactly the `trained_turns`.

    `is_trained` has each passage's turn, and whether any of its tokens is trained.
    """
    wanted = set(trained_turns)
    found = {turn for turn, trained in is_trained if trained}
    foreign = found - wanted
    if foreign:
        turn = min(foreign)
        raise BadRowError(
            f"the chat template puts message {turn + 1} ({chat.messages[turn]['role']}) inside a reply, "
            "so the model would learn to write it. Set data.chat_template"
        )
    untrained = wanted - found
    if untrained:
        raise BadRowError(
            f"the chat template leaves nothing of the reply in message {min(untrained) + 1} for the model to write. "
            "Check its generation prompt and its generation markers"
        )
