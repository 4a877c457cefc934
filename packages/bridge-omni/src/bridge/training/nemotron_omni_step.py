"""The training step for text, images, video and sound: from one batch to the model's keyword arguments and its loss.

A batch is a dict, described in `docs/omni.md`. Nothing here changes it or the precision of its tensors.
"""

import copy
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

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


def _on_device(value: Any) -> Any:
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
    return {**batch, "cu_seqlens": slots} | ({} if padded is None else {"cu_seqlens_unpadded": real})


def _agree(given: Tensor | None, boundaries: Tensor | None) -> bool:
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
    """The next batch, with what this pipeline stage needs on the device and None for every other key."""
    batch = _with_packing_keys(next(iter(data_iterator)))
    is_packed = batch.get("cu_seqlens") is not None
    needed = {*_VISION_KEYS, *_SOUND_KEYS, *(_BOUNDARY_KEYS if is_packed else ())}
    if is_first_pp_stage:
        needed |= {*_TOKEN_KEYS, "position_ids"}
    if is_last_pp_stage:
        needed |= {*_TOKEN_KEYS, "labels", "loss_mask"}
    if not skip_getting_attention_mask_from_dataset:
        needed.add("attention_mask")
    on_host = _HOST_KEYS if is_packed else ()
    return {
        key: _on_device(value) if key in needed else torch.as_tensor(value).cpu() if key in on_host else None
        for key, value in batch.items()
        if value is not None
    } | {key: None for key, value in batch.items() if value is None}


def _resolve_images(batch: dict[str, Any]) -> Tensor | None:
    """The raw `pixel_values` if there are any, and otherwise those of `visual_inputs`."""
    if (pixels := batch.get("pixel_values")) is not None:
        return pixels
    return getattr(batch.get("visual_inputs"), "pixel_values", None)


def _build_vision_packed_seq_params(imgs_sizes: Tensor | None) -> PackedSeqParams | None:
    """Where each frame's patches begin, before class tokens are added and frames are joined in tubelets."""
    if imgs_sizes is None or not imgs_sizes.numel():
        return None
    patches = (imgs_sizes // _VISION_PATCH_DIM).prod(-1).flatten().int()
    boundaries, longest = F.pad(patches.cumsum(0, dtype=torch.int32), (1, 0)), patches.max()
    return PackedSeqParams(
        qkv_format="thd", cu_seqlens_q=boundaries, cu_seqlens_kv=boundaries, max_seqlen_q=longest, max_seqlen_kv=longest
    )


def _token_ids(batch: dict[str, Any]) -> Tensor | None:
    return next((batch[key] for key in _TOKEN_KEYS if batch.get(key) is not None), None)


def _with_boundaries(batch: dict[str, Any]) -> dict[str, Any]:
    """A stage that gets no token ids must still learn where unpacked rows end."""
    batch = _with_packing_keys(batch)
    if batch.get("cu_seqlens") is not None or (ids := _token_ids(batch)) is None:
        return batch
    return batch | {"cu_seqlens": torch.arange(0, ids.numel() + 1, ids.shape[-1], dtype=torch.int32)}


def get_batch(data_iterator: Iterable[dict[str, Any]], cfg: ConfigContainer, *, pg_collection: Any) -> tuple[Any, ...]:
    """18 items, each None where the batch or this stage lacks it.

    images, num_patches, input_ids, labels, loss_mask, attention_mask, position_ids,
    cu_seqlens, cu_seqlens_unpadded, cu_seqlens_argmin, cu_seqlens_unpadded_argmin, max_seqlen,
    sound_clips, sound_length, imgs_sizes, num_frames, vision_packed_seq_params, num_image_tiles.

    The model, not this function, divides the tokens for context parallelism.
    """
    stage, stages = pg_collection.pp.rank(), pg_collection.pp.size()
    is_first, is_last = stage == 0, stage == stages - 1
    skips_mask = getattr(getattr(cfg, "dataset", None), "skip_getting_attention_mask_from_dataset", True)
    if not (is_first or is_last):
        if skips_mask and not hasattr(cfg, "data"):  # a config without Bridge's data section never packs
            return (None,) * 18
        data_iterator = map(_with_boundaries, data_iterator)
    batch = get_batch_from_iterator(data_iterator, skips_mask, is_first_pp_stage=is_first, is_last_pp_stage=is_last)
    input_ids = _token_ids(batch)
    if input_ids is None and (is_first or is_last):
        raise AssertionError(f"The batch has neither tokens nor input_ids, only {', '.join(batch)}.")
    return (
        _resolve_images(batch),
        batch.get("num_patches"),
        input_ids,
        *map(batch.get, ("labels", "loss_mask", "attention_mask", "position_ids", *_BOUNDARY_KEYS, *_HOST_KEYS)),
        *map(batch.get, (*_SOUND_KEYS, "imgs_sizes", "num_frames")),
        _build_vision_packed_seq_params(batch.get("imgs_sizes")),
        batch.get("num_image_tiles"),
    )


def _without_filler(boundaries: Tensor, count: Tensor | None) -> Tensor:
    flat = boundaries.flatten().int()
    return flat[flat >= 0] if count is None else flat[: int(count)]


def _text_packing(
    padded: Tensor, real: Tensor | None, padded_count: Tensor | None, real_count: Tensor | None, longest: Tensor | None
) -> PackedSeqParams:
    held = _without_filler(padded, padded_count)
    used = held if real is None else _without_filler(real, real_count)
    most = int(held.diff().max() if longest is None else longest)
    slots = {} if real is None else {"cu_seqlens_q_padded": held, "cu_seqlens_kv_padded": held}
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
    total, count = (losses.float().masked_fill(weights == 0, 0) * weights).sum(), weights.count_nonzero().int()
    _check_loss(state, total.detach())
    return total, count, {LOSS: torch.stack([total.detach(), count.float()])}


@contextmanager
def _timed(state: GlobalState, name: str) -> Iterator[None]:
    """In a profiler's trace, and on Megatron's timers if the state has them."""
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
    """The model's output for one batch, and the function that sums it. `return_schedule_plan` has no effect."""
    groups = state.runtime.groups if hasattr(state, "runtime") else get_attr_wrapped_model(model, "pg_collection")
    with _timed(state, "batch-generator"):
        items = get_batch(data_iterator, state.cfg, pg_collection=groups)
    images, _, input_ids, labels, loss_mask, attention_mask, position_ids = items[:7]
    optional = (*_SOUND_KEYS, "imgs_sizes", "num_frames", "vision_packed_seq_params", "num_image_tiles")
    arguments = {name: value for name, value in zip(optional, items[12:], strict=True) if value is not None}
    if items[7] is not None:
        arguments["packed_seq_params"] = _text_packing(*items[7:12])

    output = model(
        images=torch.empty(0, 0, 0, device=device_type()) if images is None else images,
        input_ids=input_ids,
        position_ids=position_ids,
        attention_mask=attention_mask,
        labels=labels,
        loss_mask=loss_mask,
        **arguments,
    )
    if isinstance(output, tuple):
        output, loss_mask = output
    elif loss_mask is None and labels is not None:
        loss_mask = labels >= 0
    return output, partial(_masked_loss, state, loss_mask)
