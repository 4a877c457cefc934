"""Which rows make one epoch of a split: each data set's sample, then the mixture, then any blocks."""

import hashlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bridge.builders.collators import reply_collator
from bridge.builders.configs import DatasetParams, DatasetSplitParams, MixtureStrategy
from bridge.builders.configs.data import COMPLETIONS_COLLATOR
from bridge.builders.data.encoding import Finished, OumiEncoder
from bridge.builders.data.opening import Opened, open_dataset
from bridge.builders.data.settings import block_lengths
from bridge.builders.errors import DatasetError
from bridge.data.dataset import Dataset, Rows, fingerprint_of
from bridge.data.index import Index, Sample
from bridge.data.order import Integers, Mixture, cycle, permute
from bridge.data.packing import plan_packs
from bridge.data.sources import Part
from bridge.errors import DataError

MAX_EPOCH_ROWS = 500_000_000
SAMPLES_PACKED_TOGETHER = 4096
_HOW_TO_MASK = {
    False: "data.train.collator_name to text_completions_only_with_padding",
    True: "data.train.collator_name to vision_language_sft, with train_on_completions_only in its collator_kwargs",
}


def _require_at_most(rows: float, remedy: str) -> None:
    if rows > MAX_EPOCH_ROWS:
        raise DatasetError(f"An epoch would have {rows:,.0f} rows, over the limit of {MAX_EPOCH_ROWS:,}. {remedy}.")


def _sample(params: DatasetParams, size: int, key: str) -> Integers:
    """Shuffled if asked, then cut or repeated to `sample_count`."""
    count = size if params.sample_count is None or not size else params.sample_count
    _require_at_most(count, "Lower sample_count")
    rows = np.arange(count) % max(size, 1)
    return permute(rows, size, key if params.seed is None else str(params.seed)) if params.shuffle else rows


def _interleaved(sizes: Integers, shares: list[float], strategy: MixtureStrategy, key: str) -> Integers:
    """The data set of each row. Their counts follow the shares exactly; only their order is random."""
    used = np.flatnonzero((np.array(shares) > 0) & (sizes > 0))
    stops_at_first = strategy == MixtureStrategy.FIRST_EXHAUSTED
    first_or_last = min if stops_at_first else max
    mixture = Mixture([shares[number] for number in used])
    horizon = first_or_last(sizes[number] / shares[number] for number in used)
    _require_at_most(horizon, "Raise the smallest mixture_proportion, or set sample_count")

    # Looks further and further ahead, until enough data sets have given their last row.
    ends_needed = 1 if stops_at_first else len(used)
    ends: Integers = np.zeros(0, np.int64)
    while len(ends) < ends_needed:
        horizon = horizon * 1.25 + len(used)
        sources, draws = mixture.locate(np.arange(int(horizon)))
        ends = np.flatnonzero(draws == sizes[used][sources] - 1)
    total = int(first_or_last(ends)) + 1
    return used[sources[permute(np.arange(total), total, key)]]


def draw(split: DatasetSplitParams, sizes: Sequence[int], seed: int) -> tuple[Integers, Integers]:
    """The data set and the row in it, for each row of the mixture."""
    samples = [_sample(params, sizes[number], f"{seed}/{number}") for number, params in enumerate(split.datasets)]
    counts = np.array(list(map(len, samples)))
    shares = [params.mixture_proportion for params in split.datasets]
    if not any(count and share != 0 for count, share in zip(counts, shares, strict=True)):
        raise DatasetError(f"{', '.join(params.dataset_name for params in split.datasets)}: there is no row to use.")
    if None in shares:
        return np.repeat(np.arange(len(samples)), counts), np.concatenate(samples)
    sources = _interleaved(counts, [share or 0.0 for share in shares], split.mixture_strategy, f"{seed}/mixture")
    rows = np.zeros_like(sources)
    for number, sample in enumerate(samples):
        rows[sources == number] = np.resize(sample, np.count_nonzero(sources == number))
    return sources, rows


def _ranges(starts: Integers, counts: Integers) -> Integers:
    """`range(start, start + count)` for each pair, one after the other."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def _row_starts(index: Index) -> Integers:
    """A long document, or a packed row, is several samples of an index. The last value is the index's end."""
    part = index.entries["part"]
    number = index.entries["number"]
    return np.flatnonzero(np.r_[True, (part[1:] != part[:-1]) | (number[1:] != number[:-1]), True])


class MixedStream:
    """Has the interface of Bridge's `Stream`. One position is a row or a block, and may be several samples."""

    def __init__(self, samples: Rows[Sample], counts: Integers, seed: int | None, block_length: int | None) -> None:
        if block_length:
            blocks = list(_blocks(samples.column("length"), block_length))
            order = np.concatenate(blocks)
            counts = np.array(list(map(len, blocks)))
            samples = replace(samples, sources=samples.sources[order], rows=samples.rows[order])
        self.block_length = block_length
        self._samples = samples
        self._counts = counts
        self._seed = seed
        self._starts = np.cumsum(counts) - counts
        self.fingerprint = self._fingerprint(earlier=False)

    def _fingerprint(self, earlier: bool) -> str:
        samples = self._samples
        sources = [fingerprint_of(index, earlier) for index in samples.indexes]
        digest = hashlib.sha256(repr([self._seed, *sources]).encode())
        for values in (samples.sources, samples.rows, self._counts):
            digest.update(values.astype("<i8").data)
        return digest.hexdigest()

    def earlier_fingerprint(self) -> str:
        return self._fingerprint(earlier=True)

    def __len__(self) -> int:
        return len(self._counts)

    def take(self, start: int, count: int) -> Rows[Sample]:
        places = cycle(np.arange(start, start + count), len(self), None if self._seed is None else str(self._seed))
        chosen = _ranges(self._starts[places], self._counts[places])
        return Rows(self._samples.indexes, self._samples.sources[chosen], self._samples.rows[chosen])

    def in_batches(self, size: int) -> Iterator[Rows[Sample]]:
        """One epoch. The last batch may be smaller."""
        return (self.take(start, min(size, len(self) - start)) for start in range(0, len(self), size))


def _blocks(lengths: Integers, capacity: int) -> Iterator[Integers]:
    for start in range(0, len(lengths), SAMPLES_PACKED_TOGETHER):
        (packs,) = plan_packs(lengths[start : start + SAMPLES_PACKED_TOGETHER].tolist(), capacity, 1)
        yield from (start + np.array(pack) for pack in sorted(packs) if pack)


def open_split(
    split: DatasetSplitParams, tokenizer: object, spare: int, for_grpo: bool = False, in_place: bool = False
) -> list[Opened]:
    return [open_dataset(params, tokenizer, split.stream, spare, for_grpo, in_place) for params in split.datasets]


def find_replies(sources: list[Opened], train: DatasetSplitParams, tokenizer: object) -> list[Opened]:
    """Rows that are already tokens have no turns, so the completions collator has to search them."""
    for source in sources:
        if train.collator_name == COMPLETIONS_COLLATOR and source.kind == "tokens":
            source.parts = [Finished(part, reply_collator(train, tokenizer)) for part in source.parts]
    return sources


class MixedDataset(Dataset):
    """Starts empty. Its owner sets `train` and `validation` from `mix`."""

    encoder: OumiEncoder

    def __init__(self, encoder: OumiEncoder, enforce_budget: bool = True) -> None:
        self.config = encoder.config
        self.encoder = encoder
        self._enforce_budget = enforce_budget
        self.indexes = []
        self._notices = []
        self.validation = None

    def encoder_for(self, split: DatasetSplitParams, sources: list[Opened]) -> tuple[OumiEncoder, int | None]:
        """And the length of the split's blocks, if it has any."""
        documents = [source.name for source in sources if source.kind == "document"]
        others = [source.name for source in sources if source.kind in ("chat", "pair")]
        if documents and others:
            raise DatasetError(
                f"{documents[0]} is a pretraining set and {others[0]} is not. One split cannot mix the two kinds."
            )
        lengths = block_lengths(split.datasets)
        if not (split.pack or (documents and lengths)):
            return self.encoder, None
        block_length = min([self.config.max_length, *lengths])
        overlong = "split" if documents else self.config.overlong
        return self.encoder.changed({"max_length": block_length, "overlong": overlong}), block_length

    @staticmethod
    def finished_parts(source: Opened, encoder: OumiEncoder) -> list[Part]:
        parts = [part if isinstance(part, Finished) else Finished(part, encoder.collator) for part in source.parts]
        return [replace(part, reads_pairs=not encoder.use.learns_from_details) for part in parts]

    def mix(
        self, split: DatasetSplitParams, sources: list[Opened], seed: int, order_seed: int | None = None
    ) -> MixedStream:
        """Without `order_seed`, every epoch is in the mixture's own order."""
        encoder, block_length = self.encoder_for(split, sources)
        indexes = [self._index(source, encoder) for source in sources]
        starts = list(map(_row_starts, indexes))
        chosen, rows = draw(split, [len(edges) - 1 for edges in starts], seed)
        firsts = np.zeros_like(rows)
        counts = np.zeros_like(rows)
        for number, edges in enumerate(starts):
            own = chosen == number
            firsts[own] = edges[rows[own]]
            counts[own] = np.diff(edges)[rows[own]]
        samples = Rows[Sample](list(indexes), np.repeat(chosen, counts), _ranges(firsts, counts))
        return MixedStream(samples, counts, order_seed, block_length)

    def _index(self, source: Opened, encoder: OumiEncoder) -> Index:
        budget = self.config.max_bad_rows - self.bad_rows if self._enforce_budget else None
        try:
            workers = 1 if source.is_passing else None  # such rows may differ each time they are read
            index = Index(self.finished_parts(source, encoder), encoder, budget, workers)
            if source.is_passing:
                weakref.finalize(index, index.table.remove)
            self._notices += source.notices
            self.admit(source.name, index)
        except DataError as error:
            raise DatasetError(str(error)) from None
        if encoder.config.overlong == "split":  # nothing was cut, whatever `self.config` says
            index.findings.overlong_rows = index.findings.overlong_tokens = 0
        return index

    def prompt_notices(self) -> list[str]:
        """One, if there are chats and every token but the first of each has a label."""
        text = sum(int(index.column("length").sum() - index.column("image").sum()) for _, index in self.indexes)
        labels = sum(int(index.column("labels").sum()) + len(index) for _, index in self.indexes)
        if not self.has_chats or labels < text or self.config.loss_on != "all":
            return []
        remedy = _HOW_TO_MASK[self.encoder.media is not None]
        return [f"as in Oumi, the loss covers prompts as well as replies. To train on replies alone, set {remedy}"]
