"""Rows with images, and their two collators. Reading images takes the `vision` extra, which adds bridge-omni."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from bridge.builders.configs import DatasetSplitParams, TrainingConfig
from bridge.builders.data import encoding
from bridge.builders.data.mixing import MixedStream
from bridge.builders.data.settings import NO_LIMIT
from bridge.builders.data.shapes import KNOWN, Known
from bridge.builders.errors import DatasetError, OumiConfigError, require_vision_extra
from bridge.builders.processing import IGNORE_INDEX, build_processor
from bridge.builders.text_collators import (
    Columns,
    Marker,
    TextCollatorWithPadding,
    TextCompletionsCollatorWithPadding,
    is_numeric,
)
from bridge.data import encoder
from bridge.data.config import ColumnsConfig, DataConfig
from bridge.data.records import recognise
from bridge.data.rows import BadRowError

_IMAGE_TOKENS = ("<image>", "<|image|>", "<|image_pad|>", "<IMG_CONTEXT>", "<image_soft_token>")
_PER_TOKEN = ("token_type_ids", "cross_attention_mask")


def uses_images(config: TrainingConfig, split: DatasetSplitParams) -> bool:
    return str(config.data.train.collator_name).startswith("vision") or any(
        KNOWN.get(params.dataset_name.lower(), Known()).has_images or "processor_name" in params.dataset_kwargs
        for params in split.datasets
    )


def _frontend(processor: Any) -> Any:
    require_vision_extra("A row with images")
    from bridge.models.vlm.config import MediaDataConfig
    from bridge.models.vlm.processing import ProcessorFrontend

    return ProcessorFrontend(processor, MediaDataConfig())


def _processor_settings(config: TrainingConfig, split: DatasetSplitParams) -> list[dict[str, Any]]:
    return [*(params.dataset_kwargs for params in split.datasets), config.data.train.collator_kwargs]


def processor_names(config: TrainingConfig, split: DatasetSplitParams) -> list[str]:
    return [given["processor_name"] for given in _processor_settings(config, split) if given.get("processor_name")]


def processor_options(config: TrainingConfig, split: DatasetSplitParams) -> dict[str, Any]:
    """The model's, then those of the data sets, then the collator's."""
    given = (settings.get("processor_kwargs") or {} for settings in _processor_settings(config, split))
    return {key: value for options in (config.model.processor_kwargs, *given) for key, value in options.items()}


def frontend_of(config: TrainingConfig, split: DatasetSplitParams, tokenizer: Any) -> Any:
    model = config.model
    first = split.datasets[0]
    name = next(iter(processor_names(config, split)), model.model_name or tokenizer.name_or_path)
    processor = build_processor(
        name,
        tokenizer,
        trust_remote_code=model.trust_remote_code or first.trust_remote_code,
        processor_kwargs=processor_options(config, split),
        model_revision=model.model_revision if name == model.model_name else None,
    )
    return _frontend(processor)


class ProcessedRow(dict[str, Any]):
    """Its image fields are as the processor gives them for a batch of one, so they are joined and not stacked."""


def _processed(sequence: encoder.Sequence, frontend: Any, is_masked: bool) -> ProcessedRow:
    row = {name: torch.from_numpy(values) for name, values in encoding.as_token_row(sequence, is_masked).items()}
    for _, start, stop in sequence.media:
        row["labels"][start:stop] = IGNORE_INDEX
    inputs = frontend.model_inputs([[span.media for span in sequence.media]], row["input_ids"][None])
    return ProcessedRow(row | {name: t[0] if name.endswith(_PER_TOKEN) else t for name, t in inputs.items()})


class ImageRows(Dataset[ProcessedRow]):
    """Every image was checked when the data set was built, and is decoded again when its row is read."""

    def __init__(self, stream: MixedStream, frontend: Any, is_masked: bool) -> None:
        self._stream = stream
        self._frontend = frontend
        self._is_masked = is_masked
        self.fingerprint = stream.fingerprint

    def __len__(self) -> int:
        return len(self._stream)

    def __getitem__(self, place: int) -> ProcessedRow:
        sample = self._stream.take(range(len(self))[place], 1)[0]
        try:
            return _processed(sample.sequences[0], self._frontend, self._is_masked)
        except BadRowError as error:
            raise DatasetError(f"{sample.origin} has changed since the data set was built: it {error}.") from None


def _joined(parts: list[Tensor], left: bool = False) -> Tensor:
    """Along the first axis, with zeros where the others differ. `left` pads the second axis at its start."""
    sizes = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    padded = []
    for part in parts:
        sides = [(0, size - own) for size, own in zip(sizes, part.shape[1:], strict=True)]
        sides[:1] = [side[::-1] if left else side for side in sides[:1]]
        padded.append(F.pad(part, [edge for side in reversed(sides) for edge in side]))
    return torch.cat(padded)


def _image_fields(row: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each with an axis to join on. Oumi's own rows have none for a single image, or for its tiles."""
    fields = {
        name: torch.as_tensor(np.asarray(value) if isinstance(value, list) else value)
        for name, value in row.items()
        if name not in encoding.TOKEN_COLUMNS and isinstance(value, Tensor | np.ndarray | list) and is_numeric(value)
    }
    fields = {name: t.float() if t.dtype == torch.float64 else t for name, t in fields.items()}
    axes = fields["pixel_values"].ndim if "pixel_values" in fields else 0
    is_tiled = "pixel_attention_mask" in fields or "image_sizes" in fields
    is_batched = isinstance(row, ProcessedRow) or axes in (2, 5) or (axes == 4 and not is_tiled)
    return {
        name: torch.atleast_2d(t) if is_batched and not name.endswith(_PER_TOKEN) else t[None]
        for name, t in fields.items()
    }


class VisionLanguageCollatorWithPadding(TextCollatorWithPadding):
    """Also joins `pixel_values` and any other numeric fields. A row of text alone adds none."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int | None = None,
        label_ignore_index: int | None = IGNORE_INDEX,
        image_token_id: int | None = None,
    ) -> None:
        super().__init__(tokenizer, max_length=max_length, label_ignore_index=label_ignore_index)
        usual = map(tokenizer.get_added_vocab().get, _IMAGE_TOKENS)
        known = [image_token_id, getattr(tokenizer, "image_token_id", None), *usual]
        self._image_tokens = [token for token in known if token is not None]

    def _cut(self, columns: Columns, row: Mapping[str, Any]) -> Columns:
        tokens = columns["input_ids"]
        if self.max_length and np.isin(tokens[self.max_length :], self._image_tokens).any():
            raise BadRowError(
                f"has image tokens beyond max_length={self.max_length}, and cutting them would break the model's "
                f"input. Raise model_max_length to {len(tokens)}, or use smaller images"
            )
        if "labels" in columns:
            columns["labels"] = np.where(np.isin(tokens, self._image_tokens), IGNORE_INDEX, columns["labels"])
        return super()._cut(columns, row)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        batch = super().__call__(rows)
        fields = list(map(_image_fields, rows))
        for name in dict.fromkeys(name for own in fields for name in own):
            parts = [own[name] for own in fields if name in own]
            is_per_token = name.endswith(_PER_TOKEN)
            if is_per_token:
                blanks = (parts[0].new_zeros(1, len(row["input_ids"]), *parts[0].shape[2:]) for row in rows)
                parts = [own.get(name, blank)[:, : self.max_length] for own, blank in zip(fields, blanks, strict=True)]
            batch[name] = _joined(parts, left=is_per_token and self.tokenizer.padding_side == "left")
        return batch


class VisionLanguageSftCollator(VisionLanguageCollatorWithPadding):
    """Takes whole conversations, or rows of the data set builders. Each is always processed on its own."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int | None = None,
        label_ignore_index: int | None = IGNORE_INDEX,
        processor_name: str | None = None,
        processor_kwargs: dict[str, Any] | None = None,
        trust_remote_code: bool = False,
        train_on_completions_only: bool = False,
        response_template: Marker = None,
        instruction_template: Marker = None,
        process_individually: bool = False,
    ) -> None:
        if not processor_name:
            raise OumiConfigError("The collator vision_language_sft needs processor_name, usually the model's name.")
        super().__init__(tokenizer, max_length=max_length, label_ignore_index=label_ignore_index)
        options: dict[str, Any] = {"trust_remote_code": trust_remote_code, "processor_kwargs": processor_kwargs}
        self._frontend = _frontend(build_processor(processor_name, tokenizer, **options))
        self._is_masked = train_on_completions_only
        masker = None
        if train_on_completions_only and (response_template or instruction_template):
            masker = TextCompletionsCollatorWithPadding(
                tokenizer, response_template=response_template, instruction_template=instruction_template
            )
        settings = DataConfig(max_length=NO_LIMIT, loss_on="assistant" if train_on_completions_only else "all")
        plain = encoding.OumiEncoder(tokenizer, settings, NO_LIMIT, pairs=False, media=self._frontend)
        self._encoder = plain.changed(collator=masker)
        self._replies = masker

    def _row(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        if "input_ids" in row:
            if not self._is_masked or "assistant_masks" in row:
                return row
            self._replies = self._replies or TextCompletionsCollatorWithPadding(self.tokenizer)
            labels = self._replies([{"input_ids": row["input_ids"]}])["labels"][0]
            return (ProcessedRow if isinstance(row, ProcessedRow) else dict)({**row, "labels": labels})
        try:
            cells = json.loads(row["conversation_json"]) if "conversation_json" in row else dict(row)
            record, _ = recognise(cells, ColumnsConfig(), Path())
            return _processed(self._encoder(record)[0], self._frontend, self._is_masked)
        except (BadRowError, json.JSONDecodeError) as error:
            raise DatasetError(f"A conversation given to the collator cannot be used: {error}.") from None

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        return super().__call__(list(map(self._row, rows)))
