"""The groups of a run. The sample at any position of a group follows from the seed and that position."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from random import Random
from typing import Any, Protocol, Self

import numpy as np
from PIL import Image
from torch import Tensor

from bridge.data import media
from bridge.data.order import Integers, permute
from bridge.data.rows import BadRowError
from bridge.data.scan import bad_rows_error, late_damage_error
from bridge.data.sources import expand_sources
from bridge.diffusion.data.buckets import MOST_DECODED_PIXELS
from bridge.errors import ConfigError, DataError
from bridge.models.bagel.architecture import BagelArchitecture
from bridge.models.bagel.config import BagelConfig, GroupConfig
from bridge.models.bagel.data.energon import BagelSample
from bridge.models.bagel.data.files import Fetcher
from bridge.models.bagel.data.images import resized, to_pixels
from bridge.models.bagel.data.index import BagelIndex, Summary
from bridge.models.bagel.data.packing import BagelPacker
from bridge.models.bagel.data.plans import cost
from bridge.models.bagel.data.records import Record
from bridge.models.bagel.data.samples import SampleBuilder
from bridge.models.bagel.tokens import BagelTokenizer

_BLOCK = 1024
_ESTIMATE_ROWS = 512


def shuffled_rows(positions: Integers, unit_starts: list[int], rows: int, key: str) -> Integers:
    """The row at each position of a group's stream.

    Each epoch shuffles the units, and the rows within each, so a Parquet row group is read once per epoch.
    """
    sizes = np.diff([*unit_starts, rows])
    epochs, places = np.divmod(positions, rows)
    result = np.empty_like(places)
    for epoch in np.unique(epochs):
        units = permute(np.arange(len(sizes)), len(sizes), f"{key}/{epoch}")
        ends = np.cumsum(sizes[units])
        turns = np.where(epochs == epoch, np.searchsorted(ends, places, side="right"), -1)
        for turn in np.unique(turns[turns >= 0]):
            unit = units[turn]
            size = int(sizes[unit])
            chosen = turns == turn
            within = places[chosen] - (ends[turn] - size)
            result[chosen] = unit_starts[unit] + permute(within, size, f"{key}/{epoch}/{unit}")
    return result


class RecordIndex(Protocol):
    """A group's usable rows, by number."""

    @property
    def summary(self) -> Summary: ...

    @property
    def notices(self) -> list[str]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, row: int) -> Record: ...

    def discard(self) -> None: ...

    def earlier_fingerprint(self) -> str: ...


class BagelGroup:
    """One source of `data.train` or `data.validation`, as an endless stream of samples."""

    def __init__(
        self, number: int, config: GroupConfig, index: RecordIndex, sampler: SampleBuilder, seed: int, shuffle: bool
    ) -> None:
        self.number = number
        self.config = config
        self.index = index
        self._sampler = sampler
        self._key = f"{seed}/{number}"
        self._shuffle = shuffle
        self._fetch = Fetcher()
        # A sample may show an image three times, and a video's frames are decoded together.
        self._decoded = lru_cache(2)(self._decode)
        self._block = lru_cache(1)(self._rows_of_block)

    def _rows_of_block(self, block: int) -> list[int]:
        positions = np.arange(block * _BLOCK, (block + 1) * _BLOCK)
        return shuffled_rows(positions, self.index.summary.unit_starts, len(self.index), self._key).tolist()

    def at(self, position: int) -> BagelSample:
        """The sample at a position of the group's stream."""
        if self._shuffle:
            block, place = divmod(position, _BLOCK)
            row = self._block(block)[place]
        else:
            row = position % len(self.index)
        return self.sample(row, position)

    def sample(self, row: int, draw: int = 0) -> BagelSample:
        """A row's sample. `draw` decides its choices among captions, steps and frames."""
        address = {"group": self.number, "row": row}
        choices = Random(f"{self._key}/{row}/{draw}")
        return self._sampler(self.index[row], address, self.config.path, choices)

    def sample_of(self, record: Record, draw: int) -> BagelSample:
        """The sample of a streamed record. No index will have it later, so each image carries its own place."""
        choices = Random(f"{self._key}/streamed/{draw}")
        sample = self._sampler(record, {"group": self.number, "origin": record["origin"]}, self.config.path, choices)
        for image in sample.image_tensor_list:
            image["place"] = record["images"][image["number"]]
        return sample

    @property
    def _spread_rows(self) -> list[int]:
        count = min(len(self.index), _ESTIMATE_ROWS)
        return [n * len(self.index) // count for n in range(count)]

    @cached_property
    def costs(self) -> list[int]:
        """The lengths of the samples of some rows, spread evenly over the group."""
        return [cost(self.sample(row)) for row in self._spread_rows]

    @property
    def seems_to_draw(self) -> bool:
        """Whether any of those rows has an image for the generation expert."""
        plans = (self.sample(row).sequence_plan for row in self._spread_rows)
        return any(item["type"] == "vae_image" for plan in plans for item in plan)

    def _decode(self, origin: str, place: tuple[tuple[str, Any], ...], frames: tuple[int, ...]) -> list[Image.Image]:
        try:
            source = self._fetch(dict(place))
        except BadRowError as error:
            self.index.discard()
            raise DataError(
                f"{origin} has changed since it was checked, and {error}. Restore it, and start the run again."
            ) from None
        try:
            if frames:
                return list(map(Image.fromarray, media.read_frames(source, frames)))
            return [media.read_image(source, MOST_DECODED_PIXELS)]
        except BadRowError as error:
            raise late_damage_error(origin, error) from None

    def pixels(self, image: Mapping[str, Any]) -> Tensor:
        """Decodes and resizes an image that a sample gave as a mapping."""
        if "place" in image:
            origin = image["origin"]
            place = image["place"]
        else:
            record = self.index[image["row"]]
            origin = record["origin"]
            place = record["images"][image["number"]]
        pictures = self._decoded(origin, tuple(place.items()), tuple(image.get("frames", ())))
        _, height, width = image["shape"]
        return to_pixels(resized(pictures[image.get("frame", 0)], (width, height)))


@dataclass
class Reader(Iterator[BagelSample]):
    """Reads a group's samples in order, from a position that can be saved."""

    group: BagelGroup
    position: int = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> BagelSample:
        self.position += 1
        return self.group.at(self.position - 1)


class BagelDataset:
    """The groups of a run, each with its index. With `enforce_budget` off, bad rows are only counted."""

    def __init__(
        self, config: BagelConfig, shape: BagelArchitecture, tokens: BagelTokenizer, enforce_budget: bool = True
    ) -> None:
        data = config.data
        if data.train is None:
            raise ConfigError("data.train is not set. Add data.train=PATH.")
        self.config = config
        self.shape = shape
        self.tokens = tokens
        self.sampler = SampleBuilder(data, shape, tokens)
        self.groups: list[BagelGroup] = []
        budget = data.max_bad_rows if enforce_budget else None
        self.train = self._add_groups(False, budget)
        self.validation = self._add_groups(True, budget)
        error = self.error() if enforce_budget else None
        if error:
            raise error

    def _open(self, group: GroupConfig, validation: bool, budget: int | None) -> RecordIndex:
        return BagelIndex(group, self.config.data, validation, budget)

    def _add_groups(self, validation: bool, budget: int | None) -> list[BagelGroup]:
        data = self.config.data
        first = len(self.groups)
        for group in expand_sources(data.groups(validation), validation):
            index = self._open(group, validation, budget)
            self.groups.append(
                BagelGroup(len(self.groups), group, index, self.sampler, self.config.train.seed, data.shuffle)
            )
        return self.groups[first:]

    @property
    def longest_sample(self) -> int:
        return min(self.config.data.max_length, self.config.packing.limit)

    def error(self) -> DataError | None:
        """Why training would refuse this data, if it would."""
        summaries = [group.index.summary for group in self.groups]
        budget = self.config.data.max_bad_rows
        if sum(summary.bad_rows for summary in summaries) > budget:
            return bad_rows_error([example for summary in summaries for example in summary.bad_examples], budget)
        for group in self.groups:
            # The packer refuses a mandatory sample that is exactly at the limit.
            longest = self.longest_sample - 1 if group.config.mandatory else self.longest_sample
            if min(group.costs) > longest:
                return DataError(
                    f"{group.config.path}: its samples have {min(group.costs):,} tokens or more, {self._over()}."
                )
        return None

    def _over(self) -> str:
        key = "data.max_length" if self.longest_sample == self.config.data.max_length else "packing.max_tokens"
        return f"over {key}={self.longest_sample:,}. Raise that, or lower the image sizes"

    def notices(self) -> list[str]:
        notices = []
        for group in self.groups:
            path = group.config.path
            summary = group.index.summary
            notices += group.index.notices
            if summary.bad_rows:
                notices.append(
                    f"{path}: skipped {summary.bad_rows:,} bad rows, the first being {summary.bad_examples[0]}"
                )
            share = float(np.mean(np.array(group.costs) > self.longest_sample))
            if share:
                notices.append(f"{path}: about {share:.1%} of its samples will be skipped, being {self._over()}")
        return notices

    @property
    def weights(self) -> list[float]:
        """Each training group's weight. Groups without weights count by their rows."""
        return [len(group.index) if group.config.weight is None else group.config.weight for group in self.train]

    @property
    def packs_per_epoch(self) -> int:
        """About how many packs hold as many tokens as the rows do."""
        tokens = sum(len(group.index) * float(np.mean(group.costs)) for group in self.train)
        return max(round(tokens / self.config.packing.expected_tokens), 1)

    @property
    def fingerprint(self) -> str:
        return self._fingerprint([group.index.summary.fingerprint for group in self.train])

    def earlier_fingerprint(self) -> str:
        """What a checkpoint of a release before 0.2 has for these rows."""
        return self._fingerprint([group.index.earlier_fingerprint() for group in self.train])

    def _fingerprint(self, of_groups: list[str]) -> str:
        groups = [
            [own, group.index.summary.unit_starts, group.config.mandatory]
            for own, group in zip(of_groups, self.train, strict=True)
        ]
        return "sha256:" + hashlib.sha256(json.dumps([groups, self.weights]).encode()).hexdigest()

    def packer(self, readers: Sequence[Iterator[BagelSample]], dropout: bool = True) -> BagelPacker:
        """A packer with the run's settings, over one reader for each training group."""
        packing = self.config.packing
        shape = self.shape
        preferred = packing.prefer_buffer_before
        return BagelPacker(
            readers,
            self.weights,
            [group.config.mandatory for group in self.train],
            self.tokens.special,
            expected_num_tokens=packing.expected_tokens,
            max_num_tokens_per_sample=self.longest_sample,
            max_num_tokens=packing.limit,
            prefer_buffer_before=packing.expected_tokens // 2 if preferred is None else preferred,
            max_buffer_size=packing.buffer_size,
            text_cond_dropout_prob=packing.text_dropout * dropout,
            vit_cond_dropout_prob=packing.vit_dropout * dropout,
            vae_cond_dropout_prob=packing.vae_dropout * dropout,
            vae_image_downsample=shape.slot_pixels,
            max_latent_size=shape.latent_grid,
            vit_patch_size=shape.vit.patch_size,
            max_num_patch_per_side=shape.vit_grid,
            dense_masks=False,
            keep_overflow=True,
            seed=self.config.train.seed % 2**32,
            load_image=self.load_image,
        )

    def load_image(self, image: Mapping[str, Any]) -> Tensor:
        return self.groups[image["group"]].pixels(image)
