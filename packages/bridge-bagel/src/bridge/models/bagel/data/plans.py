"""The entries of a sample's plan, and the rules that a plan must keep."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from bridge.models.bagel.data.batches import image_shape
from bridge.models.bagel.data.energon import BagelSample

TYPES = ("text", "vit_image", "vae_image")
_FLAGS = ("enable_cfg", "loss", "special_token_loss")


def entry(kind: str, *, droppable: bool = False, loss: bool = False) -> dict[str, Any]:
    """One entry of a plan, in the official keys. A `droppable` one may be dropped for classifier-free guidance."""
    flags = {"enable_cfg": int(droppable), "loss": int(loss), "special_token_loss": 0}
    return {"type": kind, **flags, "special_token_label": None}


def cost(sample: BagelSample) -> int:
    """The sample's length if nothing is dropped."""
    return sample.num_tokens + 2 * len(sample.sequence_plan)


def split_edges(item: Mapping[str, Any]) -> tuple[bool, bool]:
    """Whether an entry opens a split, and whether it closes one."""
    return bool(item.get("split_start", True)), bool(item.get("split_end", True))


def _is_image(image: Any) -> bool:
    has_shape = isinstance(image, Tensor) or (isinstance(image, Mapping) and isinstance(image.get("shape"), list))
    return has_shape and len(image_shape(image)) == 3


def plan_problem(sample: BagelSample) -> str | None:
    """What is wrong with a sample's plan, as the rest of a sentence about the sample. None if nothing is."""
    in_split = False
    for number, item in enumerate(sample.sequence_plan):
        if item.get("type") not in TYPES:
            return f"has the type {item.get('type')!r} in entry {number}, which is none of {', '.join(TYPES)}"
        for flag in _FLAGS:
            if item.get(flag, 0) not in (0, 1):
                return f"has {flag}={item[flag]!r} in entry {number}, where 0 or 1 belongs"
        if item.get("special_token_loss") and item.get("special_token_label") is None:
            return f"has special_token_loss in entry {number}, but no special_token_label"
        opens, closes = split_edges(item)
        is_frame = in_split or not closes
        if opens == in_split or (is_frame and item["type"] != "vae_image"):
            return f"breaks a split at entry {number}: frames are vae_image entries from a split_start to a split_end"
        in_split = not closes
    if in_split:
        return "ends inside a split: its last frame needs split_end"
    texts = sum(item["type"] == "text" for item in sample.sequence_plan)
    images = len(sample.sequence_plan) - texts
    held_texts = len(sample.text_ids_list)
    held_images = len(sample.image_tensor_list)
    if (texts, images) != (held_texts, held_images):
        return f"plans {texts} texts and {images} images, but holds {held_texts} and {held_images}"
    if not all(map(_is_image, sample.image_tensor_list)):
        return "holds an image that is no [channels, height, width] tensor"
    return None
