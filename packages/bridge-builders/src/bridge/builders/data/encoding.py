"""What Oumi adds to Bridge's encoder: rows that are already tokens, collators, and pairs of plain text."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bridge.builders.data.opening import Derived
from bridge.builders.processing import IGNORE_INDEX
from bridge.data.cells import with_plain_names
from bridge.data.encoder import Encoder, Sequence
from bridge.data.records import Chat, Preference, Record
from bridge.data.rows import BadRowError, ReadOptions, Row

type Collator = Callable[[list[Any]], Mapping[str, Any]]

MASK_COLUMNS = ("assistant_masks", "completion_mask")
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids", *MASK_COLUMNS)
_PAIR_COLUMNS = ("prompt", "chosen", "rejected")
_PLAIN_PAIR = "the pair is plain text, so it gets EOS and no chat template"
_PROMPT_CUT = "the start of the prompt was cut to fit max_prompt_length"


@dataclass
class Tokens(Chat):
    sequence: Sequence = field(kw_only=True)


@dataclass
class PlainPair(Preference):
    texts: tuple[str, ...]


def integers(values: Any, name: str) -> NDArray[np.int64]:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        array = np.zeros(())
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise BadRowError(f"has {name} that are not a flat list of whole numbers")
    return array.astype(np.int64)


def sequences_of(row: Mapping[str, Any], ignore_index: int = IGNORE_INDEX) -> list[Sequence]:
    """A row's samples, without padding. A packed row has one for each time that its positions start again."""
    columns = {name: integers(row[name], name) for name in TOKEN_COLUMNS if row.get(name) is not None}
    tokens = columns["input_ids"]
    if uneven := [name for name, values in columns.items() if len(values) != len(tokens)]:
        raise BadRowError(f"has {len(tokens)} input_ids but {len(columns[uneven[0]])} {uneven[0]}")
    labels = columns.get("labels", tokens)
    trained = (labels >= 0) & ((labels != ignore_index) | ("labels" not in columns))
    for mask in columns.keys() & MASK_COLUMNS:
        trained &= columns[mask] != 0
    real = columns.get("attention_mask", np.ones_like(tokens)) != 0
    if (labels != tokens)[trained & real].any():
        raise BadRowError("has labels other than its input_ids. Give them unshifted, with -100 where not trained")
    tokens, trained = tokens[real], trained[real]
    restarts = np.flatnonzero(columns.get("position_ids", np.ones(len(real)))[real][1:] == 0) + 1
    whole = Sequence(tokens.astype(np.int32), trained)
    samples = [whole.window(start, stop) for start, stop in pairwise([0, *restarts, len(tokens)])]
    return [sample for sample in samples if sample.trained.any()] or samples[:1]  # padding is a sample with no label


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

    @property
    def identity(self) -> Any:
        return ["oumi", self.part.identity, repr(getattr(self.collator, "markers", None))]

    def _records(self, row: dict[str, Any]) -> list[Any]:
        if self.collates_text or row.get("input_ids") is not None:
            tokens = collated(row, self.collator) if self.collator else row
            return [Tokens([], sequence=sequence) for sequence in sequences_of(tokens, self.ignore_index)]
        cells = with_plain_names(row)
        texts = tuple(cell for name in _PAIR_COLUMNS if isinstance(cell := cells.get(name), str))
        if len(texts) < len(_PAIR_COLUMNS) or cells.get("system") or any(text.startswith("[{") for text in texts):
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
        if isinstance(record, Tokens):
            return [self._checked(record.sequence)]
        if isinstance(record, PlainPair) and self.pairs:
            sequences = [self._answered(record.texts[0], answer) for answer in record.texts[1:]]
        else:
            sequences = super().__call__(record)
        if self.pairs:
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
        if outside := sequence.tokens[(sequence.tokens < 0) | (sequence.tokens >= self.vocab_size)].tolist():
            raise BadRowError(f"holds the token {outside[0]}, beyond the model's {self.vocab_size} embeddings")
        if self.config.loss_on != "all" and len(sequence) > 1 and sequence.trained[1:].all():
            raise BadRowError("is already tokenised and marks no reply. Give it labels or assistant_masks")
        return sequence

    def _answered(self, prompt: str, answer: str) -> Sequence:
        """As TRL tokenises a pair. A token that spans the join belongs to the answer."""
        whole, opening = self._document(prompt + answer), self._document(prompt).tokens
        opening = opening[: min(len(opening) - len(self._document_frame[1]), len(whole))]
        differing = np.flatnonzero(opening != whole.tokens[: len(opening)])
        whole.trained[: differing[0] if len(differing) else len(opening)] = False
        return replace(whole, remarks=(*whole.remarks, _PLAIN_PAIR))

    def _with_shorter_prompt(self, pair: list[Sequence]) -> list[Sequence]:
        prompt_length = min(int(sequence.trained.argmax()) for sequence in pair)
        if (excess := prompt_length - (self.max_prompt_length or prompt_length)) <= 0:
            return pair
        return [replace(s.window(excess, len(s)), remarks=(*s.remarks, _PROMPT_CUT)) for s in pair]
