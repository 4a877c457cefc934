"""From a record to the samples that it gives within `data.max_length`."""

from dataclasses import dataclass, field

import numpy as np

from bridge.data.attachments import Media
from bridge.data.details import Details
from bridge.data.encoder import Encoder
from bridge.data.records import Chat, Document, Preference, Record
from bridge.data.rows import BadRowError
from bridge.data.sequence import Sequence
from bridge.data.uses import details_of


class OverlongRowError(BadRowError):
    """A row that is refused for its length. `excess` counts its tokens past the limit."""

    def __init__(self, message: str, excess: int = 0) -> None:
        super().__init__(message)
        self.excess = excess


@dataclass
class FittedRow:
    samples: list[list[Sequence]]
    """One sample, or the windows of a long document. A sample is one sequence, or the two of a pair."""
    excess: int
    """Tokens past `data.max_length`, which were cut or moved to further samples."""
    is_document: bool
    media: list[Media] = field(default_factory=list)
    details: Details | None = None


def media_of(record: Record) -> list[Media]:
    chat = record.prompt if isinstance(record, Preference) else record
    return chat.media if isinstance(chat, Chat) else []


def _overlong_error(encoder: Encoder, sequences: list[Sequence], excess: int, cuts_media: bool) -> OverlongRowError:
    if cuts_media:
        remedy = ", and media are never cut (raise it)"
    elif encoder.use.kind == "prompts":
        remedy = ", and prompts are never cut (raise it)"
    elif encoder.config.overlong == "truncate":
        remedy = ", and nothing before the limit is trained"
    else:
        remedy = " (raise it, or set data.overlong=truncate)"
    longest = max(map(len, sequences))
    limit = encoder.config.max_length
    return OverlongRowError(f"has {longest:,} tokens, more than data.max_length={limit}{remedy}", excess)


def _shortened(encoder: Encoder, sequences: list[Sequence], excess: int, is_document: bool) -> list[list[Sequence]]:
    limit = encoder.config.max_length
    policy = encoder.config.overlong
    if policy == "split" and is_document:
        # Windows overlap by one token, so that every token is still predicted once.
        starts = range(0, len(sequences[0]) - 1, limit - 1)
        return [[sequences[0].window(start, start + limit)] for start in starts]
    cut = [sequence.window(0, limit) for sequence in sequences]
    if policy == "truncate" and len(cut) == 2 and np.array_equal(cut[0].tokens, cut[1].tokens):
        raise BadRowError(f"chosen and rejected are the same within data.max_length={limit}")
    cuts_media = any(span.stop > limit for sequence in sequences for span in sequence.media)
    if policy == "truncate" and not cuts_media and all(sequence.trained.any() for sequence in cut):
        return [cut]
    raise _overlong_error(encoder, sequences, excess, cuts_media)


def _fitted(encoder: Encoder, record: Record, sequences: list[Sequence]) -> FittedRow:
    limit = encoder.config.max_length
    needs_labels = encoder.use.kind != "prompts"
    excess = 0
    for sequence in sequences:
        if needs_labels and not np.count_nonzero(sequence.trained):
            is_chat = isinstance(record, Chat)
            raise BadRowError("has no assistant reply to train on" if is_chat else "has nothing to train on")
        excess += max(len(sequence) - limit, 0)
    is_document = isinstance(record, Document)
    samples = _shortened(encoder, sequences, excess, is_document) if excess else [sequences]
    return FittedRow(samples, excess, is_document, media_of(record), details_of(record))


def _drop_unread_settings(encoder: Encoder, record: Record) -> None:
    items = media_of(record)
    if items and not encoder.config.reads_item_settings:
        items[:] = [Media(item.kind, item.location) for item in items]


def fit_row(encoder: Encoder, record: Record) -> FittedRow:
    """Raises `BadRowError` for a record that gives no sample."""
    _drop_unread_settings(encoder, record)
    return _fitted(encoder, record, encoder(record))


def fit_rows(encoder: Encoder, records: list[Record]) -> list[FittedRow | BadRowError]:
    """As `fit_row` for each, with one call of the tokenizer for all."""
    for record in records:
        _drop_unread_settings(encoder, record)
    outcomes: list[FittedRow | BadRowError] = []
    for record, sequences in zip(records, encoder.encode_all(records), strict=True):
        try:
            outcomes.append(sequences if isinstance(sequences, BadRowError) else _fitted(encoder, record, sequences))
        except BadRowError as error:
            outcomes.append(error)
    return outcomes
