"""Finds the text that stands for a picture without decoding it.

That text follows from the picture's size. So the processor is given a black picture, once for all the sizes that it
says it lays out alike.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from bridge.data.attachments import Media
from bridge.data.media import MAX_DECODED_BYTES
from bridge.models.vlm.processors import picture_size

_REMEMBERED = 1 << 12


def _answer(owner: Any, method: str, *arguments: Any, **named: Any) -> str | None:
    try:
        return repr(getattr(owner, method)(*arguments, **named))
    except Exception:  # many processors lack the method, and some fail in it
        return None


def layout_of(processor: Any, size: tuple[int, int]) -> Hashable:
    """Equal for two sizes that get the same text. It is the size itself, unless the processor can count its tokens."""
    width, height = size
    tokens = _answer(processor, "_get_num_multimodal_tokens", image_sizes=[[height, width]])
    tiles = _answer(processor.image_processor, "get_number_of_image_patches", height, width, {})
    return (tokens, tiles) if tokens or tiles else size


class ExpanderBySize:
    """Gives what `expand` does for a row's media. `multiple` is what the processor rounds a picture's sides to."""

    def __init__(
        self,
        expand: Callable[[list[Media]], list[str]],
        layout: Callable[[tuple[int, int]], Hashable],
        multiple: int = 1,
    ) -> None:
        self._expand = expand
        self._layout = layout
        self._multiple = multiple
        self._texts: dict[Hashable, list[str]] = {}

    def __call__(self, media: list[Media]) -> list[str]:
        blanks = [replace(item, is_blank=True) for item in media]
        if any(item.kind != "image" for item in media):
            return self._expand(blanks)
        sizes = [picture_size(item, self._multiple) for item in media]
        if 3 * sum(map(math.prod, sizes)) > MAX_DECODED_BYTES:  # `expand` may refuse these, whatever their layout
            return self._expand(blanks)
        layouts = tuple(map(self._layout, sizes))  # a picture's text may depend on how many there are
        if layouts not in self._texts:
            if len(self._texts) >= _REMEMBERED:
                self._texts.clear()
            self._texts[layouts] = self._expand(blanks)
        return self._texts[layouts]
