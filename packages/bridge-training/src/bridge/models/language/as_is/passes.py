"""One call of a transformers model on a batch of rows."""

import inspect
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from bridge.models.language.as_is.rows import RowBatch, passing


class _ReachedHeadError(Exception):
    """Ends the model's forward pass before it forms any logits."""


def _stop(module: Any, inputs: tuple[Tensor, ...]) -> NoReturn:
    raise _ReachedHeadError(inputs[0])


def decoder_of(model: Any) -> Any:
    """The model without its towers, if it has any."""
    return model.base_model if model.config.get_text_config() is model.config else model.get_decoder()


def size_of(config: Any, key: str, default: int = 0) -> int:
    """Not by `getattr`, which raises for a size that some layers override."""
    value = vars(config).get(config.attribute_map.get(key, key))
    return value if isinstance(value, int) and value > 0 else default


def _positions(model: Any, rows: RowBatch, inputs: Mapping[str, Any]) -> Tensor:
    """They restart at each row. Models like Qwen2-VL number an image's tokens by time, row and column."""
    assert rows.segments is not None
    number = getattr(model.base_model, "get_rope_index", None)
    if number is None or not any(name.endswith("grid_thw") for name in inputs):
        return rows.segments.positions[None]
    if "feature_attention_mask" in inputs:  # Qwen's omni models take these two under other names
        inputs = {**inputs, "audio_seqlens": inputs["feature_attention_mask"].sum(1)}
    if "video_second_per_grid" in inputs:
        inputs = {**inputs, "second_per_grids": inputs["video_second_per_grid"]}
    known = inspect.signature(number).parameters
    through_the_pack = number(**{name: value for name, value in inputs.items() if name in known})[0]
    first_of_row = through_the_pack[..., rows.segments.boundaries[:-1].long()].amin(0)
    return through_the_pack - first_of_row[..., rows.segments.ids]


def run_model(model: Any, rows: RowBatch, inputs: Mapping[str, Any], until_head: bool = False) -> list[Tensor]:
    """Each row's logits, or with `until_head` the output layer's input. `inputs` hold the joined rows."""
    # A mask of ones stops transformers from deriving a packing of its own from the positions.
    arguments = {**inputs, "attention_mask": torch.ones(rows.shape, dtype=torch.long, device=model.device)}
    if rows.segments:
        arguments["position_ids"] = _positions(model, rows, arguments)
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        arguments["output_router_logits"] = False
    hook = model.get_output_embeddings().register_forward_pre_hook(_stop, prepend=True) if until_head else None
    try:
        with passing(rows):
            output = model(**arguments, use_cache=False)
        return rows.split(output["logits"] if isinstance(output, Mapping) else output[0])
    except _ReachedHeadError as reached:
        return rows.split(reached.args[0])
    finally:
        if hook is not None:
            hook.remove()
