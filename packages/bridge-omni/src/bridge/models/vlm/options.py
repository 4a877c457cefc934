"""Makes `model.processor_options` take effect. transformers ignores some, and lets stored settings win."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from bridge.errors import ConfigError
from bridge.models.vlm.config import MediaDataConfig
from bridge.models.vlm.processors import option_names, require_known_options

# Each part of a processor, and the attribute in which a processor's class may overrule the part's settings.
PARTS = {"image_processor": "images_kwargs", "video_processor": "videos_kwargs"}
_SAMPLING = {"fps": "video_fps", "max_frames": "video_max_frames", "num_frames": "video_num_frames"}
_PIXEL_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


def shared_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that apply to every part of a processor. They are copies, as a processor may write into `size`."""
    return {key: copy.deepcopy(value) for key, value in options.items() if key not in PARTS}


def options_for(part: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for `image_processor` or `video_processor`: the shared ones, and those under its own name."""
    own = options.get(part, {})
    if not isinstance(own, dict):
        raise ConfigError(f"model.processor_options: {part} takes options of its own, as in {{{part}: {{size: ...}}}}.")
    return shared_options(options) | own


def with_sampling_options[D: MediaDataConfig](data: D, options: Mapping[str, Any]) -> D:
    """`data`, with the processor options `fps`, `max_frames` and `num_frames` as its own `video_` settings."""
    options = options_for("video_processor", options)
    if options.get("do_sample_frames") is False:
        raise ConfigError("model.processor_options: frames are always sampled. Raise data.video_fps to keep more.")
    for option, key in _SAMPLING.items():
        value = options.get(option)
        if value is None:
            continue
        default = MediaDataConfig.model_fields[key].default
        if getattr(data, key) not in (value, default):
            raise ConfigError(f"data.{key} and {option} in model.processor_options disagree. Set one of them.")
        try:
            checked = getattr(MediaDataConfig.model_validate({key: value}), key)
        except ValueError:
            raise ConfigError(f"model.processor_options: {option} cannot be {value!r}.") from None
        data = data.model_copy(update={key: checked})
    return data


def _with_options(part: Any, options: dict[str, Any]) -> Any:
    """A part of a processor, rebuilt with options. Qwen's `min_pixels` and `max_pixels` become limits in `size`."""
    settings = {key: value for key, value in (part.to_dict() | options).items() if key not in _PIXEL_LIMITS}
    limits = {edge: options[key] for key, edge in _PIXEL_LIMITS.items() if key in options}
    if limits:
        settings["size"] = dict(settings["size"]) | limits
    return type(part).from_dict(settings)


def _forget_overruling_settings(processor: Any, attribute: str, options: Iterable[str]) -> None:
    """Removes stored settings that would win over these options: the processor's own, and its tokenizer's."""
    changed = {"size" if key in _PIXEL_LIMITS else key for key in options}
    kept = {key: value for key, value in getattr(processor, attribute, {}).items() if key not in changed}
    setattr(processor, attribute, kept)
    if "size" in changed:
        changed |= _PIXEL_LIMITS.keys()
    for key in changed:
        processor.tokenizer.init_kwargs.pop(key, None)


def apply_options(processor: Any, options: Mapping[str, Any]) -> None:
    """Gives each part of a processor the options that it knows, and refuses an option that none knows."""
    known = processor.to_dict().keys() - PARTS.keys()
    for name, overruling in PARTS.items():
        part = getattr(processor, name, None)
        if part is None:
            continue
        names = option_names(part)
        if name == "video_processor":
            names |= _SAMPLING.keys()
        known |= names | {name}
        own = {key: value for key, value in options_for(name, options).items() if key in names - _SAMPLING.keys()}
        require_known_options(options.get(name, {}), names)
        if own:
            setattr(processor, name, _with_options(part, own))
            _forget_overruling_settings(processor, overruling, own)
    require_known_options(options, known)
