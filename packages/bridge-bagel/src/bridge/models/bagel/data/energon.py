"""The sample that BAGEL's packer takes."""

from dataclasses import dataclass
from typing import Any

from megatron.energon import Sample


@dataclass(slots=True, kw_only=True)
class BagelSample(Sample):
    """Texts and images, and the plan that interleaves them. `docs/bagel-reference.md` lists a plan's keys."""

    image_tensor_list: list[Any]
    """One for each image entry: float32 [3, height, width], or a mapping with that `shape` for `load_image`."""
    text_ids_list: list[list[int]]
    """One for each text entry, without special tokens."""
    sequence_plan: list[dict[str, Any]]
    num_tokens: int
    """Text ids and image patches, without delimiters."""
    metadata: dict[str, Any]
    """The packer reads `dataset_group` and `source`."""

    __key__: str = ""
    __restore_key__: tuple[Any, ...] = ()
