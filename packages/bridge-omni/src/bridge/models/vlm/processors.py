"""What `omni` and `vlm` both need around transformers' processors."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from PIL import Image

from bridge.data import media
from bridge.data.attachments import Media
from bridge.data.rows import BadRowError
from bridge.errors import ConfigError, did_you_mean

MAX_ASPECT_RATIO = 200
MOST_PICTURE_PIXELS = 1 << 24
"""A larger image shrinks as it is read, since a processor would hold copies of it in fp32. No model takes more."""
SHORTEST_CLIP_SECONDS = 0.025  # two mel frames, the fewest that can be standardised


def check_shape(source: media.Source, width: int, height: int) -> None:
    """Refuses a thin strip. Processors scale the shorter side up, so a file of a few bytes could fill the memory."""
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise BadRowError(
            f"has {media.describe(source)} of {width:,} x {height:,} pixels; "
            f"one side may be at most {MAX_ASPECT_RATIO} times the other"
        )


def side_multiple(processor: Any) -> int:
    """The pixels along one side of a token, for processors that keep an image's size."""
    patch = getattr(processor, "patch_size", None)
    return patch * (getattr(processor, "merge_size", None) or 1) if isinstance(patch, int) else 1


def requested_size(item: Media, width: int, height: int, multiple: int) -> tuple[int, int]:
    """The size that the item's own options ask for. It is rounded here, as a processor might round past a limit."""
    options = dict(item.options)
    if "resized_width" in options:
        return int(options["resized_width"]), int(options["resized_height"])
    pixels = width * height
    wanted = min(max(pixels, options.get("min_pixels", 0)), options.get("max_pixels", math.inf))
    if wanted == pixels:
        return width, height
    scale = math.sqrt(wanted / pixels)
    rounded = math.floor if wanted < pixels else math.ceil
    width, height = (max(rounded(side * scale / multiple), 1) * multiple for side in (width, height))
    return width, height


def picture_size(item: Media, multiple: int = 1) -> tuple[int, int]:
    """The size that `read_picture` gives, from the file's header."""
    source = item.source()
    width, height = media.shrunk(media.probe_image(source), MOST_PICTURE_PIXELS)
    size = requested_size(item, width, height, multiple)
    check_shape(source, *size)
    return size


def read_picture(item: Media, multiple: int = 1) -> Image.Image:
    """Decodes an image, at the size that its own options ask for."""
    if item.is_blank:
        return Image.new("RGB", picture_size(item, multiple))
    source = item.source()
    picture = media.read_image(source, MOST_PICTURE_PIXELS)
    size = requested_size(item, *picture.size, multiple)
    check_shape(source, *size)
    return picture if size == picture.size else picture.resize(size, Image.Resampling.BICUBIC)


def recording_seconds(item: Media) -> float:
    """The length of a recording, or of a video's soundtrack. Refuses one that is too short to use."""
    seconds = media.probe_audio(item.source(), item.excerpt).seconds
    if seconds < SHORTEST_CLIP_SECONDS:
        raise BadRowError(f"has a recording of {seconds:.3f} s; the shortest usable is {SHORTEST_CLIP_SECONDS} s")
    return seconds


def has_soundtrack(video: Media) -> bool:
    return not video.is_frame_list and media.has_sound(video.source())


def settings_of(*processors: Any) -> list[dict[str, Any]]:
    return [processor.to_dict() for processor in processors if processor is not None]


def option_names(processor: Any) -> set[str]:
    """The options that a part of a processor, or its class, declares."""
    declared = getattr(processor, "valid_kwargs", None)
    return set(getattr(declared, "__annotations__", ()))


def require_known_options(options: Mapping[str, Any], known: set[str]) -> None:
    """Refuses an unknown option, which transformers would ignore."""
    unknown = sorted(options.keys() - known)
    if unknown:
        advice = did_you_mean(unknown[0], known) if known else "This model has no processor for images."
        raise ConfigError(f"model.processor_options: {unknown[0]} is no option of the processor. {advice}")


@contextmanager
def refusing_failures() -> Iterator[None]:
    """Reports a processor's exception as a bad row."""
    try:
        yield
    except (ValueError, TypeError, ArithmeticError, RuntimeError, IndexError) as error:
        reason = " ".join(str(error).split())[:200]
        raise BadRowError(f"has media that the model's processor refuses: {reason}") from None
