"""Records to token ids, and which of them carry a loss."""

import hashlib
import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from bridge.data.attachments import ANY_MARK, KINDS, MARKS, Kind, Media, split_at_marks
from bridge.data.config import DataConfig
from bridge.data.literal import LiteralTokenizer
from bridge.data.records import Chat, Document, Preference, Record
from bridge.data.rows import BadRowError
from bridge.data.template import MARKER, PLAIN_TEMPLATE, ChatTemplate, PartsTemplate, Span
from bridge.errors import ConfigError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# No real text averages more characters per token, so a row this long is over-long without tokenising it.
MAX_CHARS_PER_TOKEN = 256
MEDIA_VERSION = 2
"""Part of the cache key of indexes with media alone."""
_LITERAL = "special-token text was tokenised as ordinary characters"
_LOST_REASONING = "the chat template leaves out the reasoning of earlier turns"


class MediaExpander(Protocol):
    """What a model with media tells the encoder."""

    @property
    def placeholders(self) -> Mapping[Kind, str]:
        """For each kind that the model takes, what a chat template writes in an item's place."""

    @property
    def adds_bos(self) -> bool:
        """Whether a chat gets the tokenizer's opening token where the template writes none, as in a processor."""

    @property
    def identity(self) -> Any:
        """Plain values that change whenever `expand` may give other text."""

    def expand(self, media: list[Media]) -> list[str]:
        """The text of each item, with a token for each of its features. Decodes it, so that damage shows now."""


class MediaSpan(NamedTuple):
    media: Media
    start: int
    stop: int


@dataclass
class Sequence:
    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]
    """Whether each token is predicted from those before it. Never true for the first."""
    remarks: tuple[str, ...] = ()
    """What the user may not expect about it. Counted while indexing, and not stored."""
    media: tuple[MediaSpan, ...] = ()
    """Each item and its tokens, in order."""

    def __len__(self) -> int:
        return len(self.tokens)

    def window(self, start: int, stop: int) -> "Sequence":
        trained = self.trained[start:stop].copy()
        trained[:1] = False
        return Sequence(self.tokens[start:stop], trained, self.remarks, self.media)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


def chat_template_source(tokenizer: "PreTrainedTokenizerFast", config: DataConfig, tools: bool = False) -> str:
    if config.chat_template is not None:
        try:
            return Path(config.chat_template).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"data.chat_template should be a Jinja file: {error}") from None
    if tokenizer.chat_template is None:
        return PLAIN_TEMPLATE
    return tokenizer.get_chat_template(tools=[] if tools else None)


class Encoder:
    """Safe to call from several threads; the tokenizer releases the interpreter while it works."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerFast",
        config: DataConfig,
        vocab_size: int,
        pairs: bool,
        media: MediaExpander | None = None,
    ) -> None:
        self.config, self.vocab_size, self.pairs, self.media = config, vocab_size, pairs, media
        self.has_own_template = tokenizer.chat_template is not None or config.chat_template is not None
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None  # it only adds tokens and trims offsets, and neither is wanted

        opening = [token for token in tokenizer("x")["input_ids"][:1] if token == tokenizer.bos_token_id]
        self._document_frame = opening, [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        variables = tokenizer.special_tokens_map | config.template_options
        sources = [chat_template_source(tokenizer, config, tools) for tools in (False, True)]
        template = partial(PartsTemplate, placeholders=media.placeholders) if media else ChatTemplate
        try:
            self._templates = [template(source, variables, tokenizer.get_added_vocab()) for source in sources]
        except BadRowError as error:
            raise ConfigError(f"A chat of one question and one reply cannot be rendered: {error}") from None

        reserved = self._templates[0].turn_tokens | set(media.placeholders.values() if media else ())
        self._literal = LiteralTokenizer(self._backend, reserved)
        self._added_ids: dict[str, int] = tokenizer.get_added_vocab()

        settings = config.model_dump(include={"loss_on", "max_length", "overlong"})
        described = [self._backend.to_str(), sources, variables, settings, self._document_frame, vocab_size, pairs]
        described += [media.identity, MEDIA_VERSION] if media else []
        self.identity = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()

    def __call__(self, record: Record) -> list[Sequence]:
        """One sequence, or the chosen and the rejected one. Their length is not limited yet."""
        if isinstance(record, Preference) != self.pairs:
            wanted = (
                "needs the columns chosen and rejected" if self.pairs else "is a preference pair: use the dpo recipe"
            )
            raise BadRowError(wanted)
        if isinstance(record, Document):
            sequences = [self._document(record.text)]
        elif isinstance(record, Chat):
            sequences = [self._chat(record, first_trained_turn=0)]
        else:
            prompt = record.prompt
            sides = (Chat(prompt.messages + side, prompt.tools) for side in (record.chosen, record.rejected))
            sequences = [self._chat(side, first_trained_turn=len(prompt.messages)) for side in sides]
        for sequence in sequences:
            embedded = sequence.tokens.copy()
            for _, start, stop in sequence.media:  # features take the place of these
                embedded[start:stop] = 0
            if (highest := int(embedded.max(initial=0))) >= self.vocab_size:
                token = self._backend.id_to_token(highest)
                raise BadRowError(
                    f"holds the token {token} ({highest}), beyond the model's {self.vocab_size} embeddings"
                )
        return sequences

    def prompt(self, text: str) -> list[int]:
        """A user's message ready for a reply or, without a chat template, the start of a document."""
        self._check(text)
        if not self.has_own_template:
            return [*self._document_frame[0], *self._literal.encode(text)[0]] or self._document_frame[1]
        chat = Chat([{"role": "user", "content": self._literal.swap(text)}])
        return self._literal.encode(self._literal.swap(self._templates[0].render(chat, add_generation_prompt=True)))[0]

    def media_prompt(self, chat: Chat) -> Sequence:
        """A chat and its media, ready for a reply."""
        self._check("\n".join(_strings(chat.messages)))
        swapped = replace(chat, messages=self._literal.swap(chat.messages))
        return self._tokenised(chat, self._templates[0].render(swapped, add_generation_prompt=True), [], True)

    @property
    def end_of_turn_tokens(self) -> list[int]:
        return sorted(self._added_ids[token] for token in self._templates[0].end_of_turn)

    @property
    def stop_tokens(self) -> list[int]:
        return [*self._document_frame[1], *self.end_of_turn_tokens]

    def _check(self, text: str) -> None:
        if self.config.overlong == "error" and len(text) > max(MAX_CHARS_PER_TOKEN * self.config.max_length, 1 << 20):
            raise BadRowError(f"has {len(text):,} characters, far beyond data.max_length={self.config.max_length}")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRowError("holds invalid Unicode: stray bytes or half a surrogate pair") from None
        if "\0" in text:
            raise BadRowError("holds a NUL character, a sign of binary data or a wrong encoding")

    def _document(self, text: str) -> Sequence:
        self._check(text)
        if is_literal := self._literal.mentions_special(text):
            ids, _ = self._literal.encode(text)
        else:
            ids = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        opening, closing = self._document_frame
        tokens = np.array([*opening, *ids, *closing], np.int32)
        return Sequence(tokens, np.arange(len(tokens)) > 0, (_LITERAL,) * is_literal)

    def _trained_turns(self, chat: Chat, first: int) -> list[int]:
        turns = [
            n for n, m in enumerate(chat.messages) if n >= first and m["role"] == "assistant" and m.get("weight", 1)
        ]
        turns = turns[-1:] if self.config.loss_on == "last" else turns
        for turn in turns:
            if not (chat.messages[turn]["content"].strip() or "tool_calls" in chat.messages[turn]):
                raise BadRowError(f"message {turn + 1} is an empty reply")
        return turns

    def _chat(self, chat: Chat, first_trained_turn: int) -> Sequence:
        said = "\n".join(_strings([chat.messages, chat.tools]))
        self._check(said)
        if MARKER in said:
            raise BadRowError("holds U+10FFFD, which Bridge reserves for locating replies")
        is_literal = self._literal.mentions_special(said)
        if is_literal:
            chat = Chat(self._literal.swap(chat.messages), self._literal.swap(chat.tools), chat.media)

        template = self._templates[bool(chat.tools)]
        text = template.render(chat)
        lost_reasoning = template.check_nothing_is_dropped(chat, text)
        replies: list[Span] = []
        if self.config.loss_on != "all":
            turns = self._trained_turns(chat, first_trained_turn)
            replies = [span for turn in turns for span in template.reply_spans(chat, text, turn)]
        sequence = self._tokenised(chat, text, replies, is_literal)
        return replace(sequence, remarks=(_LITERAL,) * is_literal + (_LOST_REASONING,) * lost_reasoning)

    def _expanded(self, chat: Chat, text: str) -> tuple[str, list[tuple[Media, Span]]]:
        """`text` with each mark replaced by its item's tokens, and where those are."""
        assert self.media is not None
        for kind in KINDS:
            given = sum(item.kind == kind for item in chat.media)
            if given and kind not in self.media.placeholders:
                raise BadRowError(f"has {kind}, which this model does not take")
            if (written := text.count(MARKS[kind])) != given:
                raise BadRowError(f"the chat template writes {written} {kind} placeholders for {given}")
        waiting = list(zip(chat.media, self.media.expand(chat.media) if chat.media else (), strict=True))
        expanded, placed = "", []
        for words, following in split_at_marks(text):
            expanded += words
            if following:  # a template may move one kind ahead of another
                item, tokens = waiting.pop(next(n for n, (item, _) in enumerate(waiting) if item.kind == following))
                placed.append((item, (len(expanded), len(expanded := expanded + tokens))))
        return expanded, placed

    def _tokenised(self, chat: Chat, text: str, replies: list[Span], is_literal: bool) -> Sequence:
        placed: list[tuple[Media, Span]] = []
        if self.media:
            marks = [mark.start() for mark in ANY_MARK.finditer(text)]
            text, placed = self._expanded(chat, text)
            shifts = [0, *(stop - mark - 1 for mark, (_, (_, stop)) in zip(marks, placed, strict=True))]
            replies = [(a + shifts[bisect_left(marks, a)], b + shifts[bisect_left(marks, b)]) for a, b in replies]
        if is_literal:
            ids, encoding = self._literal.encode(self._literal.swap(text))
        else:
            encoding = self._backend.encode_batch([text], add_special_tokens=False)[0]
            ids = encoding.ids

        trained = np.full(len(ids), self.config.loss_on == "all")
        for span in replies:
            trained[_tokens_touching(encoding, span)] = True
        opening = self._document_frame[0] if self.media and self.media.adds_bos else []
        added, spans = 0 if ids[:1] == opening else len(opening), []
        for item, span in placed:
            trained[held := _tokens_touching(encoding, span)] = False
            spans.append(MediaSpan(item, added + held.start, added + held.stop))
        trained = np.pad(trained, (added, 0)) if added else trained
        trained[:1] = False
        return Sequence(np.array(opening[:added] + ids, np.int32), trained, media=tuple(spans))


def _tokens_touching(encoding: Any, span: Span) -> slice:
    places = range(len(encoding))
    first = bisect_right(places, span[0], key=lambda place: encoding.token_to_chars(place)[1])
    return slice(first, bisect_left(places, span[1], key=lambda place: encoding.token_to_chars(place)[0]))
