"""What a row may say about an item beside its file: which excerpt is meant, and at which size and rate."""

import math
import re
from collections.abc import Mapping
from typing import Any

from bridge.data.media_files import Excerpt
from bridge.data.rows import BadRowError

type Options = tuple[tuple[str, float], ...]
"""Names from `SIZE_KEYS` and `FRAME_KEYS`, with their values."""

SIZE_KEYS = ("min_pixels", "max_pixels", "resized_width", "resized_height")
FRAME_KEYS = ("fps", "nframes")
TIME_KEY = re.compile(r"(?:(?:video|audio)_)?(offset|duration|start|end)(?:_time|_seconds|_sec)?")
_OPTIONS_OF = {"image": SIZE_KEYS, "video": SIZE_KEYS + FRAME_KEYS, "audio": ()}
_LIMITS = {"fps": 1000, "nframes": 4096, "resized_width": 1 << 12, "resized_height": 1 << 12, "min_pixels": 1 << 24}
_CLOCK = re.compile(r"(?:(\d+):)??(?:(\d+):)?(\d*\.?\d+(?:[eE][-+]?0?\d)?)")
_ABOUT_CUTTING = re.compile(r"(^|_)(start|end|offset|duration|n?frames|fps|pixels)($|_)")


def as_seconds(value: Any) -> float | None:
    """Reads a number, or text such as `2.5` or `01:02.5`, as seconds. None if it is neither."""
    if isinstance(value, str):
        clock = _CLOCK.fullmatch(value.strip())
        if clock is None:
            return None
        hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        return sum([seconds, 60 * minutes, 3600 * hours])
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return float(value) if is_number and 0 <= value < 1e9 else None


def excerpt_of(fields: Mapping[str, Any]) -> Excerpt:
    """The excerpt that an item's fields give, by `offset` or `start`, and `duration` or `end`."""
    times: dict[str, float] = {}
    for key, value in fields.items():
        known = TIME_KEY.fullmatch(key)
        if known is None or value == "":
            continue
        seconds = as_seconds(value)
        if seconds is None:
            raise BadRowError(f"has the {key} {value!r:.40}; give seconds, as in 62.5 or 01:02.5")
        name = known[1].replace("offset", "start")
        if times.setdefault(name, seconds) != seconds:
            raise BadRowError(f"gives two different times for the {name} of its excerpt")
    start = times.get("start", 0.0)
    end = times.get("end", start + times.get("duration", math.inf))
    if "duration" in times and abs(end - start - times["duration"]) > 0.1:
        raise BadRowError(f"has an excerpt from {start:g} s to {end:g} s, but the duration {times['duration']:g}")
    if end <= start:
        raise BadRowError(f"has an excerpt from {start:g} s to {end:g} s, which is empty")
    return Excerpt(start, end)


def is_setting(key: str) -> bool:
    """Whether a key of an item is about its excerpt, its size or its rate."""
    return key in SIZE_KEYS + FRAME_KEYS or TIME_KEY.fullmatch(key) is not None


def options_of(kind: str, fields: Mapping[str, Any]) -> Options:
    """An item's options for size and rate. Refuses a key that would cut or size it in a way that Bridge does not."""
    options = {}
    for key, value in fields.items():
        if key in _OPTIONS_OF[kind]:
            limit = _LIMITS.get(key, 1 << 40)
            least = 1e-3 if key == "fps" else 1
            if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= limit:
                raise BadRowError(
                    f"has the {key} {value!r:.40} for its {kind}; give a number from {least:g} to {limit:,}"
                )
            options[key] = float(value)
        elif kind != "image" and TIME_KEY.fullmatch(key):
            continue  # `excerpt_of` reads it
        elif is_setting(key) or _ABOUT_CUTTING.search(key):
            times = () if kind == "image" else ("start", "end", "offset", "duration")
            raise BadRowError(f"has {key!r} for its {kind}, which takes only {', '.join(times + _OPTIONS_OF[kind])}")
    if ("resized_width" in options) != ("resized_height" in options):
        raise BadRowError(f"gives its {kind} only one of resized_width and resized_height")
    if options.keys() >= set(FRAME_KEYS):
        raise BadRowError("gives its video both fps and nframes")
    return tuple(sorted(options.items()))


def as_fields(excerpt: Excerpt, options: Options) -> dict[str, float]:
    """The inverse of `excerpt_of` and `options_of`."""
    fields = dict(options)
    if excerpt.start:
        fields["start"] = excerpt.start
    if excerpt.end < math.inf:
        fields["end"] = excerpt.end
    return fields
