"""The `vlm` task."""

from __future__ import annotations

import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from bridge.data.chat.sources import chat_template_source
from bridge.data.dataset import Rows
from bridge.data.encoder import Encoder, Sequence
from bridge.data.index import Sample
from bridge.models.language import inference
from bridge.models.language.source import ModelSource
from bridge.models.vlm.config import MediaDataConfig, VlmConfig
from bridge.models.vlm.media_task import MediaTask, prompt_of, rereading
from bridge.models.vlm.processing import ProcessorFrontend
from bridge.models.vlm.recognising import save_video_settings
from bridge.models.vlm.source import ImageTextSource
from bridge.models.vlm.spec import ImageTextSpec
from bridge.training.config import Precision
from bridge.training.runtime import hardware
from bridge.training.sampling import Request

if TYPE_CHECKING:
    from bridge.training.checkpoint.reader import Checkpoint
    from bridge.training.runtime.distributed import Runtime


def _row_inputs(encoder: Encoder, sequence: Sequence, model: Any) -> dict[str, Tensor]:
    assert isinstance(encoder.media, ProcessorFrontend)
    return encoder.media.row_inputs(sequence, model)


class VlmTask(MediaTask):
    config: VlmConfig
    source: ImageTextSource
    source_class = ImageTextSource
    accepts: ClassVar[frozenset[str]] = frozenset({"images", "videos"})

    @cached_property
    def frontend(self) -> ProcessorFrontend:
        return ProcessorFrontend(self.source.processor, self.config.data)

    def _encoder(self, source: ModelSource, data: MediaDataConfig | None = None) -> Encoder:
        assert isinstance(source, ImageTextSource)
        data, vocab_size = data or self.config.data, source.config.get_text_config().vocab_size
        return Encoder(source.tokenizer, data, vocab_size, pairs=False, media=ProcessorFrontend(source.processor, data))

    @cached_property
    def decoder(self) -> ImageTextSpec:
        return ImageTextSpec(self.source, self.adapters, self.frontend, self.config.model.freeze)

    def micro_batch(self, samples: list[Sample], runtime: Runtime) -> Any:
        from bridge.models.vlm.model import with_media

        pack, sequences = super().micro_batch(samples, runtime), [sample.sequences[0] for sample in samples]
        with rereading([sample.origin for sample in samples]):
            return with_media(pack, sequences, self.frontend, self.decoder.abilities)

    def save_assets(self, folder: Path) -> None:
        processor = copy.copy(self.source.processor)
        processor.chat_template = chat_template_source(self.source.tokenizer, self.config.data)
        super().save_assets(folder)
        processor.save_pretrained(folder)
        save_video_settings(self.config.data, folder)

    def export(
        self, checkpoint: Checkpoint, assets: Path, output: Path, *, adapter: bool, precision: Precision
    ) -> None:
        if self.config.model.freeze and not adapter:
            checkpoint.require_same(self._base_identity(), "The frozen parts are exported from the source.")
        super().export(checkpoint, assets, output, adapter=adapter, precision=precision)

    def generate(self, model: Path | None, requests: list[Request]) -> list[str]:
        source, loaded = self._in_transformers(model, hardware.sampling_dtype())
        encoder, replies = self._encoder(source, self.data_for_prompts(model)), []
        for request in requests:
            prompt = prompt_of(request, encoder)
            ids, inputs = prompt.tokens.tolist(), _row_inputs(encoder, prompt, loaded)
            replies.append(inference.continuation(loaded, source.tokenizer, encoder, request, ids, **inputs))
        return replies

    def sequence_losses(self, model: Path | None, rows: Rows[Sample]) -> Tensor:
        source, loaded = self._in_transformers(model, torch.float32)
        encoder, sequences = self._encoder(source), (rows[n].sequences[0] for n in range(len(rows)))
        return torch.stack([inference.sequence_loss(loaded, s, **_row_inputs(encoder, s, loaded)) for s in sequences])
