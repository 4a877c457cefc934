"""What Oumi adds to Bridge's encoder: rows that are already tokens, collators, and pairs of plain text."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bridge.builders.data.opening import Derived
from bridge.builders.data.plain_text import PlainText
from bridge.builders.processing import IGNORE_INDEX
from bridge.data.attachments import KINDS
from bridge.data.cells import with_plain_names
from bridge.data.encoder import Encoder, Sequence
from bridge.data.records import Chat, Preference, Record
from bridge.data.rows import BadRowError, ReadOptions, Row
from bridge.data.token_rows import TOKEN_COLUMNS, TokenRecord, sequences_of
from bridge.data.uses import details_of

type Collator = Callable[[list[Any]], Mapping[str, Any]]

_PAIR_COLUMNS = ("prompt", "chosen", "rejected")
_PLAIN_PAIR = "the row is plain text, so it gets EOS and no chat template"
_PLAIN_PROMPT = "the prompt is a plain string, so it gets no chat template, as in TRL"
_PROMPT_CUT = "the start of the prompt was cut to fit max_prompt_length"


@dataclass
class PlainPair(Preference):
    texts: tuple[str, ...]


def as_token_row(sequence: Sequence, is_masked: bool, ignore_index: int = IGNORE_INDEX) -> dict[str, Any]:
    tokens = sequence.tokens.astype(np.int64)
    trained = sequence.trained.copy()
    trained[:1] = not is_masked
    row = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "labels": np.where(trained, tokens, ignore_index),
    }
    return row | ({"assistant_masks": trained.astype(np.int64)} if is_masked else {})


def collated(row: Any, collator: Collator) -> dict[str, Any]:
    """What a collator makes of one row, so that its masks hold whatever the batch."""
    batch = collator([row])
    return {name: batch[name][0] for name in TOKEN_COLUMNS if batch.get(name) is not None}


@dataclass(frozen=True)
class Finished(Derived):
    """A part whose tokenised rows and plain pairs have become records, which Bridge passes to `OumiEncoder`."""

    collator: Collator | None = None
    collates_text: bool = False
    ignore_index: int = IGNORE_INDEX
    reads_pairs: bool = True
    """KTO and GRPO read a pair's row themselves."""

    @property
    def identity(self) -> Any:
        return ["oumi", self.part.identity, repr(getattr(self.collator, "markers", None))]

    def _records(self, row: dict[str, Any]) -> list[Any]:
        if self.collates_text or row.get("input_ids") is not None:
            tokens = collated(row, self.collator) if self.collator else row
            return [TokenRecord([], sequence=sequence) for sequence in sequences_of(tokens, self.ignore_index)]
        cells = with_plain_names(row)
        texts = tuple(cells[name] for name in _PAIR_COLUMNS if isinstance(cells.get(name), str))
        if not self.reads_pairs or len(texts) < len(_PAIR_COLUMNS):
            return [row]
        has_media = any(name.startswith(KINDS) for name in cells)
        if has_media or cells.get("system") or any(text.startswith("[{") for text in texts):
            return [row]
        if texts[1] == texts[2]:
            raise BadRowError("chosen and rejected are the same")
        return [PlainPair(Chat([]), [], [], texts)]

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        for number, value in self.part.rows(options):
            try:
                records = self._records(value) if isinstance(value, dict) else [value]
            except BadRowError as error:
                records = [error]
            yield from (Row(number, record) for record in records)


class OumiEncoder(Encoder):
    collator: Collator | None = None
    """Has the last word on which tokens of a chat or a document are trained."""
    ignore_index = IGNORE_INDEX
    max_prompt_length: int | None = None

    def changed(self, settings: Mapping[str, Any] | None = None, **attributes: Any) -> Self:
        """A copy with other values of the `data` section or of this class."""
        other = copy.copy(self)
        vars(other).update(attributes, config=self.config.model_copy(update=settings))
        described = self.identity, settings, other.max_prompt_length, getattr(other.collator, "markers", None)
        other.identity = hashlib.sha256(repr(described).encode()).hexdigest()
        return other

    def __call__(self, record: Record) -> list[Sequence]:
        if self.use.keeps_details and details_of(record) is None:
            raise BadRowError("is already tokenised or a pair of plain strings, and this run needs its messages")
        if isinstance(record, TokenRecord):
            return [self._checked(record.sequence)]
        if isinstance(record, PlainPair) and self.pairs:
            sequences = [self._answered(record.texts[0], answer) for answer in record.texts[1:]]
        elif isinstance(record, PlainText):
            sequences = [self._answered(record.prompt, reply) for reply in record.replies] or [
                self._open(record.prompt)
            ]
        else:
            sequences = super().__call__(record)
        if self.use.kind != "replies":
            return self._with_shorter_prompt(sequences)
        if self.collator is None:
            return sequences
        row = {name: values.tolist() for name, values in as_token_row(sequences[0], False).items()}
        masked = sequences_of(collated(row, self.collator), self.ignore_index)[0]
        trained = masked.trained & sequences[0].trained[: len(masked)]
        return [replace(sequences[0], tokens=masked.tokens, trained=trained)]

    def _checked(self, sequence: Sequence) -> Sequence:
        if self.pairs:
            raise BadRowError("is already tokenised, and DPO needs the columns prompt, chosen and rejected")
        outside = sequence.tokens[sequence.tokens >= self.vocab_size].tolist()
        if outside:
            raise BadRowError(f"holds the token {outside[0]}, beyond the model's {self.vocab_size} embeddings")
        if self.config.loss_on != "all" and len(sequence) > 1 and sequence.trained[1:].all():
            raise BadRowError("is already tokenised and marks no reply. Give it labels or assistant_masks")
        return sequence

    def _answered(self, prompt: str, answer: str) -> Sequence:
        """As TRL tokenises a pair. A token that spans the join belongs to the answer."""
        whole = self._document(prompt + answer)
        opening = self._document(prompt).tokens
        opening = opening[: min(len(opening) - len(self._document_frame[1]), len(whole))]
        differing = np.flatnonzero(opening != whole.tokens[: len(opening)])
        whole.trained[: differing[0] if len(differing) else len(opening)] = False
        return replace(whole, remarks=(*whole.remarks, _PLAIN_PAIR))

    def _open(self, prompt: str) -> Sequence:
        """A document that the model is to continue."""
        document = self._document(prompt)
        opened = document.window(0, len(document) - len(self._document_frame[1]))
        return replace(opened, trained=np.zeros(len(opened), bool), remarks=(*document.remarks, _PLAIN_PROMPT))

    def _with_shorter_prompt(self, sequences: list[Sequence]) -> list[Sequence]:
        is_prompt = self.use.kind == "prompts"
        prompt_length = min(len(sequence) if is_prompt else int(sequence.trained.argmax()) for sequence in sequences)
        excess = prompt_length - (self.max_prompt_length or prompt_length)
        if excess <= 0:
            return sequences
        if any(span.start < excess for span in sequences[0].media):
            raise BadRowError(f"has a prompt of {prompt_length:,} tokens, and max_prompt_length would cut its media")
        return [replace(s.window(excess, len(s)), remarks=(*s.remarks, _PROMPT_CUT)) for s in sequences]
