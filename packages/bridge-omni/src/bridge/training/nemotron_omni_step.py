"""The training step for text, images, video and sound: from one batch to the model's keyword arguments and its loss.

A batch is a dict in the format that `collate` gives. Nothing here changes it or the precision of its tensors.
"""

import copy
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor

from bridge.errors import NonFiniteError
from bridge.nn.segments import send
from bridge.training.config import ConfigContainer
from bridge.training.runtime.hardware import device_type
from bridge.training.state import GlobalState
from bridge.training.task import LOSS

logger = logging.getLogger(__name__)

_VISION_PATCH_DIM = 16
_SPIKE_FACTOR = 10
_TOKEN_KEYS = ("tokens", "input_ids")
_SOUND_KEYS = ("sound_clips", "sound_length")
_VISION_KEYS = ("pixel_values", "visual_inputs", "num_patches", "imgs_sizes", "num_frames", "num_image_tiles")
_BOUNDARY_KEYS = ("cu_seqlens", "cu_seqlens_unpadded")
_HOST_KEYS = ("cu_seqlens_argmin", "cu_seqlens_unpadded_argmin", "max_seqlen")
_OPTIONAL_ARGUMENTS = (*_SOUND_KEYS, "imgs_sizes", "num_frames", "vision_packed_seq_params", "num_image_tiles")


class _BatchItems(NamedTuple):
    """What `get_batch` returns, in its order."""

    images: Tensor | None = None
    num_patches: Tensor | None = None
    input_ids: Tensor | None = None
    labels: Tensor | None = None
    loss_mask: Tensor | None = None
    attention_mask: Tensor | None = None
    position_ids: Tensor | None = None
    cu_seqlens: Tensor | None = None
    cu_seqlens_unpadded: Tensor | None = None
    cu_seqlens_argmin: Tensor | None = None
    cu_seqlens_unpadded_argmin: Tensor | None = None
    max_seqlen: Tensor | None = None
    sound_clips: Tensor | None = None
    sound_length: Tensor | None = None
    imgs_sizes: Tensor | None = None
    num_frames: Tensor | None = None
    vision_packed_seq_params: PackedSeqParams | None = None
    num_image_tiles: Tensor | None = None


def _on_device(value: Any) -> Any:
    """A tensor on the device, or a copy of an object such as `GenericVisualInputs` with its tensors there."""
    if isinstance(value, Tensor):
        return send(value, torch.device(device_type())) if value.is_cpu else value
    if not hasattr(value, "__dict__"):
        return value
    moved = copy.copy(value)
    vars(moved).update({name: _on_device(field) for name, field in vars(value).items() if isinstance(field, Tensor)})
    return moved


def _with_packing_keys(batch: dict[str, Any]) -> dict[str, Any]:
    """Megatron-Bridge's newer batches name their boundaries as `PackedSeqParams` does. Adds the older names."""
    real = batch.get("cu_seqlens_q")
    padded = batch.get("cu_seqlens_q_padded")
    for name, queries in (("cu_seqlens_kv", real), ("cu_seqlens_kv_padded", padded)):
        if not _agree(batch.get(name), queries):
            raise ValueError(f"{name} must equal {name.replace('_kv', '_q')}, since each row attends to itself")
    if real is None and padded is None:
        return batch
    slots = real if padded is None else padded
    if not _agree(batch.get("cu_seqlens"), slots):
        raise ValueError("cu_seqlens and cu_seqlens_q describe different rows. Give one of them.")
    renamed = {**batch, "cu_seqlens": slots}
    if padded is not None:
        renamed["cu_seqlens_unpadded"] = real
    return renamed


def _agree(given: Tensor | None, boundaries: Tensor | None) -> bool:
    """Whether `given` is absent, or describes the same rows as `boundaries`."""
    if given is None:
        return True
    return boundaries is not None and torch.equal(_without_filler(given, None), _without_filler(boundaries, None))


def get_batch_from_iterator(
    data_iterator: Iterable[dict[str, Any]],
    skip_getting_attention_mask_from_dataset: bool = True,
    *,
    is_first_pp_stage: bool,
    is_last_pp_stage: bool,
) -> dict[str, Any]:
    """Takes the next batch, and moves what this pipeline stage needs to the device. Every other key becomes None."""
    batch = _with_packing_keys(next(iter(data_iterator)))
    is_packed = batch.get("cu_seqlens") is not None
    needed = {*_VISION_KEYS, *_SOUND_KEYS}
    if is_packed:
        needed.update(_BOUNDARY_KEYS)
    if is_first_pp_stage:
        needed |= {*_TOKEN_KEYS, "position_ids"}
    if is_last_pp_stage:
        needed |= {*_TOKEN_KEYS, "labels", "loss_mask"}
    if not skip_getting_attention_mask_from_dataset:
        needed.add("attention_mask")

    placed: dict[str, Any] = dict.fromkeys(batch)
    for key, value in batch.items():
        if value is None:
            continue
        if key in needed:
            placed[key] = _on_device(value)
        elif is_packed and key in _HOST_KEYS:
            placed[key] = torch.as_tensor(value).cpu()
    return placed


def _resolve_images(batch: dict[str, Any]) -> Tensor | None:
    """The raw `pixel_values` if there are any, and otherwise those of `visual_inputs`."""
    pixels = batch.get("pixel_values")
    if pixels is not None:
        return pixels
    return getattr(batch.get("visual_inputs"), "pixel_values", None)


def _build_vision_packed_seq_params(imgs_sizes: Tensor | None) -> PackedSeqParams | None:
    """Where each frame's patches begin, before class tokens are added and frames are joined in tubelets."""
    if imgs_sizes is None or not imgs_sizes.numel():
        return None
    patches = (imgs_sizes // _VISION_PATCH_DIM).prod(-1).flatten().int()
    boundaries = F.pad(patches.cumsum(0, dtype=torch.int32), (1, 0))
    longest = patches.max()
    return PackedSeqParams(
        qkv_format="thd", cu_seqlens_q=boundaries, cu_seqlens_kv=boundaries, max_seqlen_q=longest, max_seqlen_kv=longest
    )


def _token_ids(batch: dict[str, Any]) -> Tensor | None:
    return next((batch[key] for key in _TOKEN_KEYS if batch.get(key) is not None), None)


def _with_boundaries(batch: dict[str, Any]) -> dict[str, Any]:
    """Adds `cu_seqlens` to an unpacked batch. A stage that gets no token ids must still learn where rows end."""
    batch = _with_packing_keys(batch)
    ids = _token_ids(batch)
    if ids is None or batch.get("cu_seqlens") is not None:
        return batch
    return batch | {"cu_seqlens": torch.arange(0, ids.numel() + 1, ids.shape[-1], dtype=torch.int32)}


def get_batch(data_iterator: Iterable[dict[str, Any]], cfg: ConfigContainer, *, pg_collection: Any) -> tuple[Any, ...]:
    """Takes the next batch as a tuple of 18 items, each None where the batch or this pipeline stage lacks it.

    images, num_patches, input_ids, labels, loss_mask, attention_mask, position_ids,
    cu_seqlens, cu_seqlens_unpadded, cu_seqlens_argmin, cu_seqlens_unpadded_argmin, max_seqlen,
    sound_clips, sound_length, imgs_sizes, num_frames, vision_packed_seq_params, num_image_tiles.

    The model, not this function, divides the tokens for context parallelism.
    """
    stage = pg_collection.pp.rank()
    is_first = stage == 0
    is_last = stage == pg_collection.pp.size() - 1
    skips_mask = getattr(getattr(cfg, "dataset", None), "skip_getting_attention_mask_from_dataset", True)
    if not (is_first or is_last):
        if skips_mask and not hasattr(cfg, "data"):  # a config without Bridge's data section never packs
            return tuple(_BatchItems())
        data_iterator = map(_with_boundaries, data_iterator)
    batch = get_batch_from_iterator(data_iterator, skips_mask, is_first_pp_stage=is_first, is_last_pp_stage=is_last)
    input_ids = _token_ids(batch)
    if input_ids is None and (is_first or is_last):
        raise AssertionError(f"The batch has neither tokens nor input_ids, only {', '.join(batch)}.")
    items = {name: batch.get(name) for name in _BatchItems._fields}
    items["images"] = _resolve_images(batch)
    items["input_ids"] = input_ids
    items["vision_packed_seq_params"] = _build_vision_packed_seq_params(batch.get("imgs_sizes"))
    return tuple(items.values())


def _without_filler(boundaries: Tensor, count: Tensor | None) -> Tensor:
    """The first `count` boundaries, or else those before the filler of negative numbers."""
    flat = boundaries.flatten().int()
    return flat[flat >= 0] if count is None else flat[: int(count)]


def _text_packing(items: _BatchItems) -> PackedSeqParams:
    """Where each packed row begins. `cu_seqlens` counts a row's padding, and `cu_seqlens_unpadded` does not."""
    assert items.cu_seqlens is not None
    held = _without_filler(items.cu_seqlens, items.cu_seqlens_argmin)
    most = int(held.diff().max() if items.max_seqlen is None else items.max_seqlen)
    used = held
    slots = {}
    if items.cu_seqlens_unpadded is not None:
        used = _without_filler(items.cu_seqlens_unpadded, items.cu_seqlens_unpadded_argmin)
        slots = {"cu_seqlens_q_padded": held, "cu_seqlens_kv_padded": held}
    return PackedSeqParams(
        qkv_format="thd", cu_seqlens_q=used, cu_seqlens_kv=used, max_seqlen_q=most, max_seqlen_kv=most, **slots
    )


def _check_loss(state: GlobalState, loss: Tensor) -> None:
    """For configs with a `rerun_state_machine` section. Bridge's own loop checks each step without waiting here."""
    flags = getattr(state.cfg, "rerun_state_machine", None)
    if getattr(flags, "check_for_nan_in_loss", False) and not loss.isfinite():
        raise NonFiniteError(f"A micro-batch has the loss {float(loss)}.")
    if getattr(flags, "check_for_spiky_loss", False):
        largest = vars(state).get("largest_loss", 0.0)
        if largest and float(loss) > _SPIKE_FACTOR * largest:
            logger.warning("A micro-batch has the loss %g; the largest before it was %g.", float(loss), largest)
        vars(state)["largest_loss"] = max(largest, float(loss))


def _masked_loss(state: GlobalState, mask: Tensor | None, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The weighted sum of the losses and the number of labels. What the mask hides may even be NaN."""
    weights = torch.ones_like(losses).float() if mask is None else mask.view_as(losses).float()
    total = (losses.float().masked_fill(weights == 0, 0) * weights).sum()
    count = weights.count_nonzero().int()
    _check_loss(state, total.detach())
    return total, count, {LOSS: torch.stack([total.detach(), count.float()])}


@contextmanager
def _timed(state: GlobalState, name: str) -> Iterator[None]:
    """Times a block in a profiler's trace, and on Megatron's timers if the state has them."""
    timers = getattr(state, "timers", None)
    with torch.profiler.record_function(name):
        if timers:
            timers(name, log_level=2).start()
        yield
        if timers:
            timers(name).stop()


def forward_step(
    state: GlobalState, data_iterator: Iterable[dict[str, Any]], model: Any, return_schedule_plan: bool = False
) -> tuple[Tensor, partial[tuple[Tensor, Tensor, dict[str, Tensor]]]]:
    """Runs the model on the next batch, as Megatron's schedule asks.

    Returns the model's output, and the function that turns it into the loss. `return_schedule_plan` has no effect.
    """
    groups = state.runtime.groups if hasattr(state, "runtime") else get_attr_wrapped_model(model, "pg_collection")
    with _timed(state, "batch-generator"):
        items = _BatchItems(*get_batch(data_iterator, state.cfg, pg_collection=groups))
    arguments = {name: getattr(items, name) for name in _OPTIONAL_ARGUMENTS if getattr(items, name) is not None}
    if items.cu_seqlens is not None:
        arguments["packed_seq_params"] = _text_packing(items)

    output = model(
        images=torch.empty(0, 0, 0, device=device_type()) if items.images is None else items.images,
        input_ids=items.input_ids,
        position_ids=items.position_ids,
        attention_mask=items.attention_mask,
        labels=items.labels,
        loss_mask=items.loss_mask,
        **arguments,
    )
    loss_mask = items.loss_mask
    if isinstance(output, tuple):
        output, loss_mask = output
    elif loss_mask is None and items.labels is not None:
        loss_mask = items.labels >= 0
    return output, partial(_masked_loss, state, loss_mask)
