"""Records to token ids, and which of them carry a loss."""

import copy
import datetime
import hashlib
import json
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from bridge.data.attachments import ANY_MARK, KINDS, MARKS, Kind, Media, split_at_marks
from bridge.data.chat.locating import THINK_TAGS, Span
from bridge.data.chat.masks import RenderedChat, check_mask
from bridge.data.chat.sources import chat_template_source
from bridge.data.chat.stops import Stops
from bridge.data.chat.template import MARKER, ChatTemplate, PartsTemplate, prints_date
from bridge.data.config import DataConfig
from bridge.data.literal import LiteralTokenizer
from bridge.data.openings import OpeningTokenizer
from bridge.data.records import Chat, Document, Preference, Record
from bridge.data.rows import BadRowError
from bridge.data.sequence import MediaSpan as MediaSpan
from bridge.data.sequence import Sequence as Sequence
from bridge.data.token_rows import TokenRecord
from bridge.data.tokenising import Tokenised, is_short, tokenise
from bridge.data.uses import RowUse

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# No real text averages more characters per token, so a row this long is over-long without tokenising it.
MAX_CHARS_PER_TOKEN = 256
MEDIA_VERSION = 2
"""Part of the cache key of indexes with media alone."""
_SPELT_OUT = "special-token text was tokenised as ordinary characters (data.special_tokens=keep keeps it)"
_KEPT = "special tokens in the text were kept as tokens"
_PARTLY_TRAINED = "the chat template's generation prompt or markers keep a part of a reply out of the loss"
_LOST_REASONING = "the chat template leaves out the reasoning of earlier turns"


class MediaExpander(Protocol):
    """What a model with media tells the encoder."""

    @property
    def placeholders(self) -> Mapping[Kind, str]:
        """For each kind that the model takes, what a chat template writes in an item's place."""

    @property
    def reserved(self) -> tuple[str, ...]:
        """Further tokens by which the model finds its media, such as their delimiters."""

    @property
    def adds_bos(self) -> bool:
        """Whether a chat gets the tokenizer's opening token where the template writes none, as in a processor."""

    @property
    def identity(self) -> Any:
        """Plain values that change whenever `expand` may give other text."""

    def expand(self, media: list[Media]) -> list[str]:
        """The text of each item, with a token for each of its features. Decodes it, so that damage shows now."""

    def expand_by_size(self, media: list[Media]) -> list[str]:
        """The same text, from the headers of images and videos."""


@dataclass(slots=True, eq=False)
class _Draft:
    """A sequence that waits for the tokenizer."""

    text: str
    spans: list[Span]
    is_escaped: bool
    finish: Callable[[Tokenised], Sequence]
    shared: int = 0
    """How many of its first characters other rows are likely to begin with."""


def _collect_strings(values: Iterable[Any], found: list[str]) -> None:
    for value in values:
        if isinstance(value, str):
            found.append(value)
        elif isinstance(value, dict):
            _collect_strings([*value, *value.values()], found)
        elif isinstance(value, list):
            _collect_strings(value, found)


def _all_text(values: Iterable[Any]) -> str:
    """Every string and key within JSON-like values, one to a line."""
    found: list[str] = []
    _collect_strings(values, found)
    return "\n".join(found)


def _outcome[T](function: Callable[..., T], *arguments: Any) -> T | BadRowError:
    try:
        return function(*arguments)
    except BadRowError as error:
        return error


class Encoder:
    """Safe to call from several threads, except for `encode_all`."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerFast",
        config: DataConfig,
        vocab_size: int,
        pairs: bool,
        media: MediaExpander | None = None,
    ) -> None:
        self.config = config
        self.vocab_size = vocab_size
        self.pairs = pairs
        self.media = media
        self._decodes_media = True
        self.use = RowUse("pairs" if pairs else "replies")
        self.has_own_template = tokenizer.chat_template is not None or config.chat_template is not None
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None  # it only adds tokens and trims offsets, and neither is wanted
        self._tokenise_batch = OpeningTokenizer(self._backend)

        opening = [token for token in tokenizer("x")["input_ids"][:1] if token == tokenizer.bos_token_id]
        self._document_frame = opening, [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._added_ids: dict[str, int] = tokenizer.get_added_vocab()
        variables = tokenizer.special_tokens_map | config.template_options
        sources = [chat_template_source(tokenizer, config, tools) for tools in (False, True)]
        self.date = (config.template_date or datetime.date.today()) if any(map(prints_date, sources)) else None
        """What the template takes for today, if it asks."""
        new_template = partial(PartsTemplate, placeholders=media.placeholders) if media else ChatTemplate
        templates = {source: new_template(source, variables, self._added_ids, self.date) for source in set(sources)}
        stops = {source: Stops(template) for source, template in templates.items()}
        # Each has one entry for chats without tools, and one for chats with.
        self._templates = [templates[source] for source in sources]
        self._stops = [stops[source] for source in sources]

        placeholders = set(media.placeholders.values()) if media else set()
        self.literal = LiteralTokenizer(self._backend, self._stops[0].turn_tokens | placeholders)
        special = {token.content for token in self.literal.special.values()}
        # A placeholder with no item behind it would break the model, so it is always spelt out.
        self._kept = special - placeholders if config.special_tokens == "keep" else set()

        settings = config.model_dump(include={"loss_on", "max_length", "overlong", "special_tokens"})
        described = [self._backend.to_str(), sources, variables, settings, self._document_frame, vocab_size, pairs]
        described += [self.date]
        described += [media.identity, MEDIA_VERSION] if media else []
        self.identity = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()

    def for_use(self, use: RowUse) -> Self:
        encoder = copy.copy(self)
        encoder.use = use
        encoder.pairs = use.kind == "pairs"
        if use.kind == "labelled":  # the verdict is on the last reply
            encoder.config = self.config.model_copy(update={"loss_on": "last"})
        if use != self.use:
            encoder.identity = hashlib.sha256(f"{self.identity} {use}".encode()).hexdigest()
        return encoder

    def measuring_media(self) -> Self:
        """A copy that reads the headers of images and videos, and does not decode them."""
        encoder = copy.copy(self)
        encoder._decodes_media = False
        return encoder

    def __call__(self, record: Record) -> list[Sequence]:
        """One sequence, or the chosen and the rejected one. Their length is not limited yet."""
        return self._finished(self._drafts(record), {})

    def encode_all(self, records: list[Record]) -> list[list[Sequence] | BadRowError]:
        """What calling it with each record gives or raises. Their texts go through the tokenizer in batches."""
        if type(self).__call__ is not Encoder.__call__:  # a subclass has its own way with each record
            return [_outcome(self, record) for record in records]
        drafted = [_outcome(self._drafts, record) for record in records]
        batch = [
            draft
            for drafts in drafted
            if not isinstance(drafts, BadRowError)
            for draft in drafts
            if isinstance(draft, _Draft) and not draft.is_escaped and is_short(draft.text)
        ]
        results = self._tokenise_batch([(draft.text, draft.spans, draft.shared) for draft in batch])
        tokenised = dict(zip(batch, results, strict=True))
        return [
            drafts if isinstance(drafts, BadRowError) else _outcome(self._finished, drafts, tokenised)
            for drafts in drafted
        ]

    def _drafts(self, record: Record) -> list[_Draft | Sequence]:
        if isinstance(record, Preference) != self.pairs and self.use.kind != "labelled":
            wanted = (
                "needs the columns chosen and rejected" if self.pairs else "is a preference pair: use the dpo recipe"
            )
            raise BadRowError(wanted)
        if isinstance(record, Document):
            return [self._document_draft(record.text)]
        if isinstance(record, TokenRecord):
            return [record.sequence]
        if isinstance(record, Chat) and self.use.kind == "prompts":
            return [self.media_prompt(record)]
        if isinstance(record, Chat):
            return [self._chat_draft(record, first_trained_turn=0)]
        prompt = record.prompt
        sides = (Chat(prompt.messages + side, prompt.tools, prompt.media) for side in (record.chosen, record.rejected))
        return [self._chat_draft(side, first_trained_turn=len(prompt.messages)) for side in sides]

    def _encoded(self, draft: _Draft) -> Sequence:
        if draft.is_escaped:
            return draft.finish(self.literal.tokenise(draft.text, draft.spans))
        return draft.finish(tokenise(self._backend, draft.text, draft.spans))

    def _finished(self, drafts: list[_Draft | Sequence], tokenised: Mapping[_Draft, Tokenised]) -> list[Sequence]:
        """`tokenised` has those drafts that have been through the tokenizer already."""
        sequences = []
        for draft in drafts:
            if isinstance(draft, Sequence):
                sequence = draft
            else:
                sequence = draft.finish(tokenised[draft]) if draft in tokenised else self._encoded(draft)
            self._require_embeddings(sequence)
            sequences.append(sequence)
        return sequences

    def _require_embeddings(self, sequence: Sequence) -> None:
        embedded = sequence.tokens.copy() if sequence.media else sequence.tokens
        for _, start, stop in sequence.media:  # features take the place of these
            embedded[start:stop] = 0
        highest = int(embedded[embedded.argmax()]) if len(embedded) else 0
        if highest >= self.vocab_size:
            token = self._backend.id_to_token(highest) or "id"
            raise BadRowError(f"holds the token {token} ({highest}), beyond the model's {self.vocab_size} embeddings")

    def prompt(self, text: str) -> list[int]:
        """A user's message ready for a reply or, without a chat template, the start of a document."""
        if self.has_own_template:
            return self.media_prompt(Chat([{"role": "user", "content": text}])).tokens.tolist()
        self._check(text)
        ids, _ = self.literal.tokenise(self.literal.escape(text, self._kept))
        return self._with_opening(ids).tolist() or self._document_frame[1]

    def media_prompt(self, chat: Chat) -> Sequence:
        """A chat and any media, ready for a reply."""
        self._check(_all_text([chat.messages, chat.tools]))
        escaped = self._escaped(chat)
        text = self._templates[bool(chat.tools)].render(escaped, add_generation_prompt=True)
        sequence = self._encoded(self._text_draft(chat, text, [], is_escaped=escaped != chat))
        sequence.trained[:] = False
        return sequence

    def last_reply_text(self, chat: Chat) -> str:
        """What a model would write to give the chat's last reply, with its calls as the template spells them."""
        encoder = self.for_use(RowUse("labelled"))
        sequence = encoder._encoded(encoder._chat_draft(chat, first_trained_turn=0))
        ids = sequence.tokens[sequence.trained].tolist()
        stops = self.stop_tokens(None)
        return self.reply_text(list(takewhile(lambda token: token not in stops, ids)))

    @cached_property
    def reply_header(self) -> str:
        """What the model itself writes before the words of a reply, in templates that name a channel or a recipient."""
        words = "Bridge"
        with suppress(BadRowError):
            chat = Chat([{"role": "user", "content": "?"}, {"role": "assistant", "content": words}])
            header, found, _ = self.last_reply_text(chat).partition(words)
            return header.strip() if found else ""
        return ""

    @property
    def placeholder_tokens(self) -> list[int]:
        """Those that stand for media, and that a model therefore may not write."""
        placeholders = [*self.media.placeholders.values(), *self.media.reserved] if self.media else []
        ids = (token for text in placeholders for token in self._backend.encode(text).ids)
        return sorted(set(ids) & set(self._added_ids.values()))

    @property
    def end_of_turn_tokens(self) -> list[int]:
        return sorted({self._added_ids[token] for stops in self._stops for token in stops.tokens})

    def stop_tokens(self, own: int | list[int] | None) -> list[int]:
        """The model's `own` and those that end a turn, less any that it must write in the middle of one."""
        within = {self._added_ids[token] for stops in self._stops for token in stops.within_turn}
        listed = own if isinstance(own, list) else [own]
        kept = [token for token in listed if token is not None and token not in within]
        return list(dict.fromkeys([*kept, *self.end_of_turn_tokens]))

    def reply_text(self, ids: list[int]) -> str:
        """What a model wrote before it stopped. Special tokens stay, since they mark its reasoning and its calls."""
        return str(self._backend.decode(ids, skip_special_tokens=False)).removesuffix(self._stops[0].before_stop)

    def _check(self, text: str) -> None:
        if self.config.overlong == "error" and len(text) > max(MAX_CHARS_PER_TOKEN * self.config.max_length, 1 << 20):
            raise BadRowError(f"has {len(text):,} characters, far beyond data.max_length={self.config.max_length}")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRowError("holds invalid Unicode: stray bytes or half a surrogate pair") from None
        if "\0" in text:
            raise BadRowError("holds a NUL character, a sign of binary data or a wrong encoding")

    def _with_opening(self, ids: NDArray[np.int32]) -> NDArray[np.int32]:
        opening = self._document_frame[0]
        if not opening or ids[:1].tolist() == opening:
            return ids
        return np.concatenate([np.array(opening, np.int32), ids])

    def _special_token_remarks(self, said: str, is_escaped: bool) -> tuple[str, ...]:
        if is_escaped:
            return (_SPELT_OUT,)
        return (_KEPT,) if self._kept and self.literal.special_text.search(said) else ()

    def _document(self, text: str) -> Sequence:
        return self._encoded(self._document_draft(text))

    def _document_draft(self, text: str) -> _Draft:
        self._check(text)
        escaped = self.literal.escape(text, self._kept) if self.literal.special_text.search(text) else text
        is_escaped = escaped != text
        remarks = self._special_token_remarks(text, is_escaped)
        return _Draft(escaped, [], is_escaped, partial(self._framed, remarks))

    def _framed(self, remarks: tuple[str, ...], tokenised: Tokenised) -> Sequence:
        """A document's tokens, between the tokenizer's opening and closing ones."""
        ids, _ = tokenised
        tokens = self._with_opening(ids)
        closing = self._document_frame[1]
        if tokens[-1:].tolist() != closing or len(tokens) == 1:  # text that is already formatted may bring its own
            tokens = np.concatenate([tokens, np.array(closing, np.int32)])
        trained = np.ones(len(tokens), np.bool_)
        trained[:1] = False
        return Sequence(tokens, trained, remarks)

    def _trained_turns(self, chat: Chat, first: int) -> list[int]:
        turns = [
            n for n, m in enumerate(chat.messages) if n >= first and m["role"] == "assistant" and m.get("weight", 1)
        ]
        turns = turns[-1:] if self.config.loss_on == "last" else turns
        for turn in turns:
            if not (chat.messages[turn]["content"].strip() or "tool_calls" in chat.messages[turn]):
                raise BadRowError(f"message {turn + 1} is an empty reply")
        return turns

    def _escaped(self, chat: Chat) -> Chat:
        """Tags around a reply's reasoning are meant for the template, even where they are special tokens."""
        kept_in_replies = self._kept.union(THINK_TAGS)
        messages = [
            self.literal.escape(message, kept_in_replies if message["role"] == "assistant" else self._kept)
            for message in chat.messages
        ]
        return replace(chat, messages=messages, tools=self.literal.escape(chat.tools, self._kept))

    def _chat_draft(self, chat: Chat, first_trained_turn: int) -> _Draft:
        said = _all_text([chat.messages, chat.tools])
        self._check(said)
        if MARKER in said:
            raise BadRowError("holds U+10FFFD, which Bridge reserves for locating replies")
        escaped = self._escaped(chat) if self.literal.special_text.search(said) else chat
        is_escaped = escaped is not chat and escaped != chat
        stops = self._stops[bool(chat.tools)]
        rendered = RenderedChat(self._templates[bool(chat.tools)], stops, escaped)
        remarks = self._special_token_remarks(said, is_escaped)
        if rendered.lost_reasoning:
            remarks += (_LOST_REASONING,)
        if self.config.loss_on == "all":
            return self._text_draft(chat, rendered.text, [], is_escaped, remarks)

        turns = self._trained_turns(chat, first_trained_turn)
        for turn in turns if self._kept else []:
            stop = stops.pattern.search(_all_text([escaped.messages[turn]]))
            if stop:
                raise BadRowError(f"message {turn + 1} holds {stop[0]}, at which the model would stop")
        replies = [span for turn in turns for span in rendered.reply_spans(turn)]

        def check(sequence: Sequence, passages: list[slice]) -> None:
            is_trained = [
                (turn, bool(np.count_nonzero(sequence.trained[tokens])))
                for (_, turn), tokens in zip(rendered.places, passages, strict=True)
            ]
            check_mask(chat, turns, is_trained)
            if any(turn in turns and not trained for turn, trained in is_trained):
                sequence.remarks += (_PARTLY_TRAINED,)

        passages = [span for span, _ in rendered.places]
        draft = self._text_draft(chat, rendered.text, replies, is_escaped, remarks, passages, check)
        said_first = (place.start for place in rendered.places if chat.messages[place.turn]["role"] != "system")
        draft.shared = next(said_first, 0)
        return draft

    def _expanded(self, chat: Chat, text: str) -> tuple[str, list[tuple[Media, Span]]]:
        """`text` with each mark replaced by its item's tokens, and where those are."""
        assert self.media is not None
        for kind in KINDS:
            given = sum(item.kind == kind for item in chat.media)
            if given and kind not in self.media.placeholders:
                raise BadRowError(f"has {kind}, which this model does not take")
            written = text.count(MARKS[kind])
            if written != given:
                raise BadRowError(f"the chat template writes {written} {kind} placeholders for {given}")
        expand = self.media.expand if self._decodes_media else self.media.expand_by_size
        waiting = list(zip(chat.media, expand(chat.media) if chat.media else (), strict=True))
        expanded = ""
        placed = []
        for words, following in split_at_marks(text):
            expanded += words
            if following:  # a template may move one kind ahead of another
                item, tokens = waiting.pop(next(n for n, (item, _) in enumerate(waiting) if item.kind == following))
                placed.append((item, (len(expanded), len(expanded) + len(tokens))))
                expanded += tokens
        return expanded, placed

    def _text_draft(
        self,
        chat: Chat,
        text: str,
        replies: list[Span],
        is_escaped: bool,
        remarks: tuple[str, ...] = (),
        passages: list[Span] | None = None,
        check: Callable[[Sequence, list[slice]], None] | None = None,
    ) -> _Draft:
        """Of the sequence that trains `replies` in a rendered chat. `check` gets it, and the tokens of `passages`."""
        spans = replies + (passages or [])
        placed: list[tuple[Media, Span]] = []
        if self.media:
            marks = [mark.start() for mark in ANY_MARK.finditer(text)]
            text, placed = self._expanded(chat, text)
            shifts = [0, *(stop - mark - 1 for mark, (_, (_, stop)) in zip(marks, placed, strict=True))]
            spans = [(a + shifts[bisect_left(marks, a)], b + shifts[bisect_left(marks, b)]) for a, b in spans]

        def finish(tokenised: Tokenised) -> Sequence:
            ids, held = tokenised
            tokens = self._with_opening(ids) if self.media and self.media.adds_bos else ids
            if len(tokens) > len(ids):
                held = [slice(part.start + 1, part.stop + 1) for part in held]
            trained = np.zeros(len(tokens), np.bool_)
            for part in [slice(None)] if self.config.loss_on == "all" else held[: len(replies)]:
                trained[part] = True
            media = []
            for (item, _), part in zip(placed, held[len(spans) :], strict=True):
                trained[part] = False
                media.append(MediaSpan(item, part.start, part.stop))
            trained[:1] = False
            sequence = Sequence(tokens, trained, remarks, tuple(media))
            if check:
                check(sequence, held[len(replies) : len(spans)])
            return sequence

        return _Draft(text, spans + [span for _, span in placed], is_escaped, finish)
