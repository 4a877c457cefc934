"""BAGEL's packer. With the official arguments it gives the official stream, bit for bit.

That stream builds 4 L² bytes of mask for a sample of L tokens, loses most samples that close a batch
by not fitting, and draws from the process's generators. `dense_masks`, `keep_overflow` and `seed`
each remove one of these.
"""

import logging
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from bridge.errors import DataError
from bridge.models.bagel.data import batches, saving
from bridge.models.bagel.data.batches import Block, ImageLoader, Mode, PlacedSample, image_shape
from bridge.models.bagel.data.energon import BagelSample
from bridge.models.bagel.data.plans import cost, plan_problem, split_edges

logger = logging.getLogger(__name__)

MAX_FRUITLESS_DRAWS = 10_000
"""Samples in a row that may add no token to a batch."""

_checkpoint_safe_value = saving.checkpoint_safe_value
_serialize_buffered_sample = saving.serialize_buffered_sample
_restore_buffered_sample = saving.restore_buffered_sample
_patchify = batches.patchify
_position_ids = batches.position_ids
_attention_mask = batches.attention_mask


class PackingError(DataError, ValueError):
    """A sample cannot be packed, or the groups can never fill a batch."""


class BagelPacker:
    """An endless iterator of batches, each drawn from weighted groups of samples."""

    def __init__(
        self,
        group_iters: Sequence[Iterator[BagelSample]],
        group_weights: Sequence[float],
        is_mandatory: Sequence[bool],
        special_tokens: Mapping[str, int],
        *,
        expected_num_tokens: int = 32768,
        max_num_tokens_per_sample: int = 16384,
        max_num_tokens: int = 36864,
        prefer_buffer_before: int = 16384,
        max_buffer_size: int = 50,
        text_cond_dropout_prob: float = 0.1,
        vit_cond_dropout_prob: float = 0.4,
        vae_cond_dropout_prob: float = 0.1,
        vae_image_downsample: int = 16,
        max_latent_size: int = 32,
        vit_patch_size: int = 14,
        max_num_patch_per_side: int = 70,
        dense_masks: bool = True,
        keep_overflow: bool = False,
        seed: int | None = None,
        load_image: ImageLoader | None = None,
    ) -> None:
        """The last four arguments are Bridge's own.

        dense_masks: if off, batches have `split_lens` and `attn_modes` in place of `nested_attention_masks`.
        keep_overflow: the sample that closes a batch by not fitting opens the next one.
        seed: for generators of the packer's own.
        load_image: turns an image given as a mapping into its tensor, once a batch needs the pixels.
        """
        if not len(group_iters) == len(group_weights) == len(is_mandatory):
            raise ValueError("group_iters, group_weights and is_mandatory must have the same length")
        if not 0 < sum(group_weights) < math.inf or min(group_weights) < 0:
            raise ValueError("group_weights must have a positive sum, and none may be negative")
        try:
            text = special_tokens["bos_token_id"], special_tokens["eos_token_id"]
            image = special_tokens["start_of_image"], special_tokens["end_of_image"]
        except KeyError as error:
            raise ValueError(f"special_tokens lacks {error}") from None
        self.group_iters = list(group_iters)
        self.is_mandatory = list(is_mandatory)
        self.expected_num_tokens = expected_num_tokens
        self.max_num_tokens = max_num_tokens
        self.max_num_tokens_per_sample = max_num_tokens_per_sample
        self.prefer_buffer_before = prefer_buffer_before
        self.max_buffer_size = max_buffer_size
        self.dense_masks = dense_masks
        self.keep_overflow = keep_overflow
        self.load_image = load_image
        self._thresholds = [sum(group_weights[: n + 1]) / sum(group_weights) for n in range(len(group_weights))]
        self._delimiters = {"text": text, "vit_image": image, "vae_image": image}
        self._dropout = {
            "text": text_cond_dropout_prob,
            "vit_image": vit_cond_dropout_prob,
            "vae_image": vae_cond_dropout_prob,
        }
        self._grids = {
            "text": (0, 0),
            "vit_image": (vit_patch_size, max_num_patch_per_side),
            "vae_image": (vae_image_downsample, max_latent_size),
        }
        self._generators = saving.Generators(seed)
        self._status = self._new_status()
        self._fruitless = 0
        self.buffer: deque[BagelSample] = deque()
        self.carried: BagelSample | None = None
        """Under `keep_overflow`, the sample that will open the next batch."""
        self.counts: dict[Any, int] = dict.fromkeys(("drawn", "packed", "oversize", "lost"), 0)
        """Every sample drawn is packed, oversize or lost, or else waits in `buffer` or `carried`."""

    @staticmethod
    def _new_status() -> dict[str, Any]:
        """An open batch with nothing in it."""
        return {"samples": [], "fill": 0}

    @staticmethod
    def _source_id(sample: BagelSample) -> dict[str, object]:
        return {"dataset_name": sample.metadata.get("dataset_group"), "source": sample.metadata.get("source")}

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, object]:
        return self.collate(self.next_placed())

    def collate(self, samples: Sequence[PlacedSample]) -> dict[str, Any]:
        """The tensors of a batch of placed samples."""
        return batches.collate(samples, self.dense_masks, self.load_image)

    @staticmethod
    def _to_tensor(status: dict[str, Any]) -> dict[str, object]:
        """The official batch for a finished status."""
        return batches.collate(status["samples"], True, None)

    def next_placed(self) -> list[PlacedSample]:
        """The next batch before `collate`. All of its random draws are made, and no pixel is touched."""
        self._fruitless = 0
        while not self._fill_further():
            pass
        finished = self._status
        self._status = self._new_status()
        return finished["samples"]

    def _fill_further(self) -> bool:
        """Takes one more sample, from the buffer or from a group. Returns whether that closed the batch."""
        status = self._status
        if status["fill"] == 0:
            carried = self.carried
            if carried:
                self.carried = None
                self._append(carried)
            for group, is_mandatory in enumerate(self.is_mandatory):
                if is_mandatory:
                    self._append(self._draw_mandatory(group))

        is_buffered = bool(self.buffer) and status["fill"] < self.prefer_buffer_before
        sample = self.buffer.popleft() if is_buffered else self._draw(self._choose_group())
        if cost(sample) > self.max_num_tokens_per_sample or (self.keep_overflow and cost(sample) > self.max_num_tokens):
            self._skip(sample, "oversize")
            return False
        if status["fill"] + cost(sample) <= self.max_num_tokens:
            self._append(sample)
            return bool(status["fill"] >= self.expected_num_tokens)
        if not is_buffered and len(self.buffer) < self.max_buffer_size:
            self.buffer.append(sample)
            return False
        if self.keep_overflow:
            self.carried = sample
        else:
            self._skip(sample, "lost")
        return True

    def _choose_group(self) -> int:
        draw = self._generators.python.random()
        return next((group for group, threshold in enumerate(self._thresholds) if draw < threshold), 0)

    def _draw(self, group: int) -> BagelSample:
        if self._fruitless >= MAX_FRUITLESS_DRAWS + len(self.buffer):
            raise PackingError(
                f"{MAX_FRUITLESS_DRAWS:,} samples in a row added nothing to a batch (drawing from group {group}). "
                f"They are oversize, or dropped whole. The limit for a sample is {self.max_num_tokens_per_sample:,} "
                "tokens: raise it, or make the samples smaller."
            )
        sample = next(self.group_iters[group])
        self._fruitless += 1
        self.counts["drawn"] += 1
        return sample

    def _draw_mandatory(self, group: int) -> BagelSample:
        # Unlike any other, a mandatory sample exactly at the limit is refused.
        while True:
            sample = self._draw(group)
            if cost(sample) < self.max_num_tokens_per_sample:
                return sample
            self._skip(sample, "oversize")

    def _skip(self, sample: BagelSample, reason: str) -> None:
        self.counts[reason] += 1
        level = logging.WARNING if self.counts[reason] == 1 else logging.DEBUG
        group, source = self._source_id(sample).values()
        logger.log(level, "Skipped %s (%s, %d tokens) in the group %s", source, reason, cost(sample), group)

    def _append(self, sample: BagelSample) -> None:
        self._pack_sequence(sample, self._status)
        self.counts["packed"] += 1
        if self._status["samples"][-1]["length"]:
            self._fruitless = 0

    def _pack_sequence(self, sample: BagelSample, status: dict[str, Any]) -> None:
        """Adds a sample to an open batch."""
        placed = self.place(sample)
        status["samples"].append(placed)
        status["fill"] += placed["length"]

    def place(self, sample: BagelSample) -> PlacedSample:
        """Draws a sample's dropout and timesteps, and gives what is left its positions and splits."""
        problem = plan_problem(sample) or self._fit_problem(sample)
        if problem:
            raise PackingError(f"The sample {self._source_id(sample)} {problem}.")
        texts = iter(sample.text_ids_list)
        images = iter(sample.image_tensor_list)
        blocks: list[Block] = []
        split_lens: list[int] = []
        modes: list[Mode] = []
        position = 0
        timestep = -math.inf  # before the sigmoid, so this is a clean image's
        for item in sample.sequence_plan:
            kind = item["type"]
            has_loss = bool(item.get("loss"))
            opens, _ = split_edges(item)
            ids = next(texts) if kind == "text" else []
            image = None if kind == "text" else next(images)
            if item.get("enable_cfg") and self._generators.python.random() < self._dropout[kind]:
                if kind != "text":  # a dropped image still takes up its position
                    position += 1
                continue
            opening, closing = self._delimiters[kind]
            size, side = self._grids[kind]
            if image is None:
                length = 2 + len(ids)
            else:
                _, height, width = image_shape(image)
                length = 2 + (height // size) * (width // size)
            mode: Mode = "causal" if kind == "text" else "full"
            advance = length if kind == "text" else 1
            if kind == "vae_image":
                if opens or not has_loss:
                    timestep = float(self._generators.numpy.randn()) if has_loss else -math.inf
                mode = "noise" if has_loss and "frame_delta" not in item else "full"
                advance = item.get("frame_delta", int(not has_loss))
            blocks.append({
                "type": kind,
                "length": length,
                "position": position,
                "ids": [opening, *ids, closing],
                "loss": has_loss,
                "closing_label": item["special_token_label"] if item.get("special_token_loss") else None,
                "image": image,
                "patch_size": size,
                "grid_side": side,
                "timestep": timestep,
            })  # fmt: skip
            position += advance
            if opens:
                split_lens.append(0)
                modes.append(mode)
            split_lens[-1] += length
        return {
            "source_id": self._source_id(sample),
            "length": sum(split_lens),
            "blocks": blocks,
            "split_lens": split_lens,
            "attn_modes": modes,
        }

    def _fit_problem(self, sample: BagelSample) -> str | None:
        """What is wrong with a well-formed sample under this packer's settings, whatever dropout will draw."""
        entries = (item for item in sample.sequence_plan if item["type"] != "text")
        for item, image in zip(entries, sample.image_tensor_list, strict=True):
            _, height, width = image_shape(image)
            size, side = self._grids[item["type"]]
            described = f"has a {item['type']} of {width} x {height} pixels"
            setting = "max_latent_size" if item["type"] == "vae_image" else "max_num_patch_per_side"
            if max(height, width) // size > side:
                return f"{described}, but {setting}={side} covers only {side * size} a side"
            if item["type"] == "vit_image" and (height % size or width % size):
                return f"{described}, which vit_patch_size={size} does not divide"
            opens, closes = split_edges(item)
            if item.get("enable_cfg") and self._dropout[item["type"]] and opens != closes:
                return "lets dropout take the first or last frame of a split; give those enable_cfg=0"
            if self.load_image is None and not isinstance(image, Tensor):
                return "gives an image as a mapping, which needs load_image"
        return None

    def state_dict(self) -> dict[str, object]:
        """The packer's state, as plain values and tensors. The owner of `group_iters` saves their positions."""
        return {
            "format": saving.STATE_FORMAT,
            "status": _checkpoint_safe_value(self._status),
            "source_ids": _checkpoint_safe_value([sample["source_id"] for sample in self._status["samples"]]),
            "buffer": [_serialize_buffered_sample(sample) for sample in self.buffer],
            "carried": self.carried and _serialize_buffered_sample(self.carried),
            "counts": dict(self.counts),
            **self._generators.state(),
        }

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Restores a saved state, and without a `seed` the process's generators. A damaged one changes nothing."""
        checked = saving.checked_state(state)
        buffer = deque(map(_restore_buffered_sample, checked["buffer"]))
        carried = None if checked["carried"] is None else _restore_buffered_sample(checked["carried"])
        self._generators.restore(checked)
        self._status = dict(checked["status"])
        self.buffer = buffer
        self.carried = carried
        self.counts = dict.fromkeys(self.counts, 0) | checked["counts"]
