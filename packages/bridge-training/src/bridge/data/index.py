"""A source, tokenised once into files that training reads by position.

Every row is checked before the first step, any row can be fetched by number, and memory does not
grow with the data. The price is one pass before the first run, and 5 bytes of disk per token.
"""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.checksums import checksum
from bridge.data import cache, details, media_index
from bridge.data.attachments import KINDS, Media
from bridge.data.details import Details
from bridge.data.encoder import Encoder, Sequence
from bridge.data.held_file import HeldFile, read_entries
from bridge.data.records import Chat, Document, Preference, Record
from bridge.data.rows import BadRowError, Position, origin_of
from bridge.data.scan import Findings, scan
from bridge.data.sources import Part
from bridge.data.uses import details_of
from bridge.settings import user_path

# Part of the cache key: raise it with any change to what a row becomes.
INDEX_VERSION = 5

_ENTRY = np.dtype(
    [
        ("start", "<i8"),
        ("number", "<i8"),
        ("part", "<i4"),
        ("length", "<i4"),
        ("first", "<i4"),
        ("labels", "<i4"),
        ("checksum", "<u8"),
    ]
)
_CHECKED_BY_ROW = ("tokens", "trained", *media_index.CHECKED_BY_ROW, *details.CHECKED_BY_ROW)
_FILES: dict[str, np.dtype[Any]] = {"entries": _ENTRY, "tokens": np.dtype("<i4"), "trained": np.dtype(np.bool_)}


@dataclass
class Sample:
    """What one row contributes to a step: one sequence, or the two of a preference pair."""

    sequences: list[Sequence]
    origin: str
    details: Details | None = None


@dataclass
class IndexFindings(Findings):
    documents: int = 0
    overlong_rows: int = 0
    overlong_tokens: int = 0
    """Tokens past `data.max_length`, whether they were cut, moved to further samples or refused."""
    remarks: dict[str, int] = field(default_factory=dict)
    fingerprint: str = ""
    parts_by_position: list[int] = field(default_factory=list)
    """The parts whose rows have a `Position` for a number."""


@dataclass
class _Fitted:
    samples: list[list[Sequence]]
    excess: int
    is_document: bool
    media: list[Media] = field(default_factory=list)
    media_digests: dict[Media, bytes] = field(default_factory=dict)
    details: Details | None = None


def _fit(encoder: Encoder, excesses: list[int], record: Record) -> _Fitted:
    """Applies the length limit. `excesses` collects what it costs in rows that are refused."""
    sequences, limit, policy = encoder(record), encoder.config.max_length, encoder.config.overlong
    is_document = isinstance(record, Document)
    is_prompt = encoder.use.kind == "prompts"
    if not is_prompt and not all(sequence.trained.any() for sequence in sequences):
        raise BadRowError(
            "has no assistant reply to train on" if isinstance(record, Chat) else "has nothing to train on"
        )
    if not (excess := sum(max(len(sequence) - limit, 0) for sequence in sequences)):
        return _Fitted([sequences], 0, is_document)
    if policy == "split" and is_document:
        # Windows overlap by one token, so that every token is still predicted once.
        starts = range(0, len(sequences[0]) - 1, limit - 1)
        return _Fitted([[sequences[0].window(start, start + limit)] for start in starts], excess, True)
    cut = [sequence.window(0, limit) for sequence in sequences]
    if policy == "truncate" and len(cut) == 2 and np.array_equal(cut[0].tokens, cut[1].tokens):
        raise BadRowError(f"chosen and rejected are the same within data.max_length={limit}")
    cuts_media = any(span.stop > limit for sequence in sequences for span in sequence.media)
    if policy == "truncate" and not cuts_media and all(sequence.trained.any() for sequence in cut):
        return _Fitted([cut], excess, is_document)
    excesses.append(excess)
    if cuts_media:
        remedy = ", and media are never cut (raise it)"
    elif is_prompt:
        remedy = ", and prompts are never cut (raise it)"
    elif policy == "truncate":
        remedy = ", and nothing before the limit is trained"
    else:
        remedy = " (raise it, or set data.overlong=truncate)"
    raise BadRowError(f"has {max(map(len, sequences)):,} tokens, more than data.max_length={limit}{remedy}")


def _write(folder: Path, parts: list[Part], encoder: Encoder, budget: int | None) -> IndexFindings:
    findings, digest, start = IndexFindings(), hashlib.sha256(), 0
    refused_excesses: list[int] = []
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
        media = media_index.MediaWriter(folder, stack) if encoder.media else None
        details_writer = details.DetailsWriter(folder, stack) if encoder.use.keeps_details else None

        def convert(record: Record) -> _Fitted:
            chat = record.prompt if isinstance(record, Preference) else record
            items = chat.media if isinstance(chat, Chat) else []
            if not encoder.config.reads_item_settings:
                items[:] = [Media(item.kind, item.location) for item in items]
            if media:
                media.watch(items)
            fitted = _fit(encoder, refused_excesses, record)
            fitted.media = items
            fitted.media_digests = media_index.content_digests(items)
            fitted.details = details_of(record)
            return fitted

        scanned = scan(parts, encoder.config, convert, findings, budget, media is not None, encoder.use.read)
        for part, number, fitted in scanned:
            digest.update(media_index.fingerprint(fitted.media, fitted.media_digests))
            if isinstance(number, Position) and findings.parts_by_position[-1:] != [part]:
                findings.parts_by_position.append(part)
            findings.documents += fitted.is_document
            for remark in {remark for sequence in fitted.samples[0] for remark in sequence.remarks}:
                findings.remarks[remark] = findings.remarks.get(remark, 0) + 1
            findings.overlong_rows += fitted.excess > 0
            findings.overlong_tokens += fitted.excess
            for sequences in fitted.samples:
                length, labels = sum(map(len, sequences)), sum(np.count_nonzero(s.trained) for s in sequences)
                sizes = start, number, part, length, len(sequences[0]), labels
                tokens = [sequence.tokens.astype("<i4").tobytes() for sequence in sequences]
                trained = [sequence.trained.tobytes() for sequence in sequences]
                files["entries"].write(np.array((*sizes, checksum(*tokens, *trained)), _ENTRY).data)
                files["tokens"].writelines(tokens)
                files["trained"].writelines(trained)
                start += length
                if media:
                    media.add(sequences, fitted.media_digests)
                if details_writer:
                    stored = details_writer.add(fitted.details)
                    digest.update(stored if encoder.use.learns_from_details else b"")
                for sequence_tokens, sequence_trained in zip(tokens, trained, strict=True):
                    digest.update(sequence_tokens + sequence_trained)
    findings.overlong_rows += len(refused_excesses)
    findings.overlong_tokens += sum(refused_excesses)
    findings.fingerprint = digest.hexdigest()
    return findings


def _folder_for(parts: list[Part], encoder: Encoder) -> Path:
    config = encoder.config
    described = [[part.place, part.identity] for part in parts], config.columns.named(), config.encoding
    media_root = config.media_root and str(user_path(config.media_root).absolute())
    return cache.folder_for(
        "index", [INDEX_VERSION, encoder.identity, described, media_root, config.reads_item_settings]
    )


class Index:
    """Opens the cached index of `parts`, building it first if need be."""

    def __init__(self, parts: list[Part], encoder: Encoder, bad_row_budget: int | None) -> None:
        self._places = [part.place for part in parts]
        self.folder = folder = _folder_for(parts, encoder)
        findings = cache.stored_findings(folder, IndexFindings, _CHECKED_BY_ROW)
        self.was_cached = findings is not None
        self.findings = findings or cache.cached_index(
            folder, IndexFindings, lambda new: _write(new, parts, encoder, bad_row_budget), _CHECKED_BY_ROW
        )
        self._parts_by_position = set(self.findings.parts_by_position)
        self.entries = read_entries(folder / "entries", _ENTRY)
        self._media = media_index.MediaReader(folder) if encoder.media else None
        self._details = details.DetailsReader(folder) if encoder.use.keeps_details else None
        # Read rather than mapped: shuffled access would soon make the whole file count as resident memory.
        self._held = {name: HeldFile(folder / name) for name in ("tokens", "trained")}

    @property
    def files(self) -> list[Path]:
        paths = (Path(place.rpartition(",")[0]) for place in self._places)
        return [path for path in paths if path.is_file()]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, row: int) -> Sample:
        start, number, part, length, first, _, expected = self.entries[row].tolist()
        tokens, trained = (self._read(name, start, length) for name in ("tokens", "trained"))
        if checksum(tokens.data, trained.data) != expected:
            raise cache.damaged(self.folder)
        spans = [slice(first), slice(first, None)] if length > first else [slice(None)]
        media = self._media[row] if self._media else [()] * len(spans)
        sequences = [Sequence(tokens[span], trained[span], media=own) for span, own in zip(spans, media, strict=True)]
        is_position = part in self._parts_by_position
        origin = origin_of(self._places[part], Position(number) if is_position else number)
        return Sample(sequences, origin, self._details[row] if self._details else None)

    def column(self, name: str) -> NDArray[Any]:
        """Each sample's `length`, `labels` or the length of its `first` sequence, or its tokens of a kind of media."""
        if name not in KINDS:
            return self.entries[name]
        return self._media.entries[name] if self._media else np.zeros(len(self), np.int32)

    def _read(self, name: str, start: int, count: int) -> NDArray[Any]:
        kind = _FILES[name]
        content = self._held[name].read(start * kind.itemsize, count * kind.itemsize)
        return np.frombuffer(content, kind, len(content) // kind.itemsize).copy()
