"""The columns of a row that makes a target image from reference images and an instruction."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

TARGET_COLUMNS = ("target", "target_image", "edited_image", "output_image")
INSTRUCTION_COLUMNS = ("instruction", "instructions", "edit_prompt", "edit_instruction")
CAPTION_COLUMNS = ("captions", "caption", "text", "prompt")
_REFERENCE_COLUMN = re.compile(r"(?:(?:source|reference|ref)(?:_image)?|(?:input|original|control)_image)s?_?(\d{0,4})")


def reference_columns(names: Iterable[str]) -> list[str]:
    """The columns of reference images, such as `source`, or `source_1` and `source_2`, in their numbers' order."""
    matches = filter(None, map(_REFERENCE_COLUMN.fullmatch, names))
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1] or 0))]


def picture_columns(cells: Mapping[str, Any]) -> list[str]:
    """The columns with an edit's images, if the row is an edit. Other rows use `source` and `target` for text."""
    filled = [name for name, cell in cells.items() if cell not in (None, "", [])]
    targets = [name for name in filled if name in TARGET_COLUMNS]
    references = reference_columns(filled)
    has_instruction = any(name in INSTRUCTION_COLUMNS for name in filled)
    is_other_kind = any(name in filled for name in ("messages", "conversations", "instruction_list"))
    may_be_labelled_image = targets == ["target"] and "image" in filled and not has_instruction
    if not targets or is_other_kind or may_be_labelled_image:
        return []
    return [*references, *targets]
