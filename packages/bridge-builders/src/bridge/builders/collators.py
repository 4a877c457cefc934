"""The text collators, and the two functions that build any collator."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from bridge.builders.configs import DatasetSplitParams, TrainingConfig
from bridge.builders.configs.data import COLLATORS, COMPLETIONS_COLLATOR
from bridge.builders.data.settings import MARKER_OPTIONS, NO_LIMIT, collator_options
from bridge.builders.errors import OumiConfigError, warn
from bridge.builders.processing import IGNORE_INDEX
from bridge.builders.text_collators import TextCollatorWithPadding, TextCompletionsCollatorWithPadding
from bridge.errors import did_you_mean


def collator_class(name: str) -> Callable[..., Any]:
    if name not in COLLATORS:
        raise OumiConfigError(f"No collator is named {name!r}. Choose from: {', '.join(COLLATORS)}.")
    from bridge.builders.vision import VisionLanguageCollatorWithPadding, VisionLanguageSftCollator

    kinds = (
        TextCollatorWithPadding,
        TextCompletionsCollatorWithPadding,
        VisionLanguageCollatorWithPadding,
        VisionLanguageSftCollator,
    )
    return kinds[COLLATORS.index(name)]


def check_options(name: str, options: Mapping[str, Any]) -> None:
    known = inspect.signature(collator_class(name)).parameters.keys() - {"tokenizer"}
    unknown = sorted(options.keys() - known)
    if unknown:
        raise OumiConfigError(f"The collator {name} has no option {unknown[0]}. {did_you_mean(unknown[0], known)}")


def build_data_collator(
    collator_name: str,
    tokenizer: Any,
    *,
    max_length: int | None,
    label_ignore_index: int | None = IGNORE_INDEX,
    **kwargs: Any,
) -> Callable[..., Any]:
    """One of the four collators. `kwargs` go to its constructor, and a positive `max_length` turns cutting on."""
    check_options(collator_name, kwargs)
    own_limit = getattr(tokenizer, "model_max_length", NO_LIMIT)
    if max_length and max_length > 0 and max_length != own_limit:
        warn(f"The collator's max_length is {max_length}, unlike the tokenizer's model_max_length of {own_limit}.")
    kind = collator_class(collator_name)
    return kind(tokenizer, max_length=max_length, label_ignore_index=label_ignore_index, **kwargs)


def build_collator_from_config(config: TrainingConfig, tokenizer: Any) -> Callable[..., Any] | None:
    """The collator of `data.train`, or None where it names none."""
    split = config.data.train
    model = config.model
    ignore_index = config.training.label_ignore_index
    if not split.collator_name:
        return None
    if tokenizer is None:
        raise OumiConfigError(f"The collator {split.collator_name} needs a tokenizer.")
    derived: dict[str, Any] = {
        "max_length": model.model_max_length,
        "label_ignore_index": IGNORE_INDEX if ignore_index is None else ignore_index,
    }
    if split.collator_name == "vision_language_sft":
        derived |= {
            "processor_name": model.tokenizer_name or model.model_name,
            "processor_kwargs": model.processor_kwargs,
            "trust_remote_code": model.trust_remote_code,
        }
    return build_data_collator(split.collator_name, tokenizer, **derived | collator_options(split))


def reply_collator(split: DatasetSplitParams, tokenizer: Any) -> TextCompletionsCollatorWithPadding:
    """Masks as the split's collator does, and cuts nothing."""
    options = collator_options(split)
    chosen = {name: options.get(name) for name in ("train_target", *MARKER_OPTIONS)}
    return TextCompletionsCollatorWithPadding(tokenizer, **chosen)


def marker_collator(split: DatasetSplitParams, tokenizer: Any) -> TextCompletionsCollatorWithPadding | None:
    """For a split that gives its own markers. They can only narrow what Bridge's masks leave trained."""
    options = collator_options(split)
    is_masked = split.collator_name == COMPLETIONS_COLLATOR or options.get("train_on_completions_only")
    return reply_collator(split, tokenizer) if is_masked and any(map(options.get, MARKER_OPTIONS)) else None
