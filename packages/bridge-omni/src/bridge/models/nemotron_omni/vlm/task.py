"""The `vlm` task."""

from __future__ import annotations

import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from bridge.data.chat.sources import chat_template_source
from bridge.data.dataset import Rows
from bridge.data.encoder import Encoder, Sequence
from bridge.data.index import Sample
from bridge.errors import ConfigError
from bridge.models.language import inference
from bridge.models.language.source import ModelSource
from bridge.models.nemotron_omni.config import MediaDataConfig, VlmConfig
from bridge.models.nemotron_omni.media_task import MediaTask, prompt_of, rereading
from bridge.models.nemotron_omni.recognising import save_video_settings
from bridge.models.nemotron_omni.vlm.processing import ProcessorFrontend
from bridge.models.nemotron_omni.vlm.source import ImageTextSource, find_modules
from bridge.training.config import Precision
from bridge.training.sampling import Request

if TYPE_CHECKING:
    from bridge.nn.pieces import Layout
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

    def prepare(self) -> list[str]:
        skeleton = self.source.skeleton
        frozen = {p for module in find_modules(skeleton, self.config.model.freeze) for p in module.parameters()}
        if frozen >= set(skeleton.parameters()):
            raise ConfigError("model.freeze leaves nothing to train.")
        return super().prepare()

    def build_model(self, runtime: Runtime) -> tuple[nn.Module, Layout]:
        from bridge.models.language.provider import add_lora, build_wrapped
        from bridge.models.nemotron_omni.vlm.model import ImageTextModel

        model, layout = build_wrapped(self.source, self.config, runtime, ImageTextModel)
        assert isinstance(model, ImageTextModel)
        if self.config.model.recompute:  # transformers asks for input gradients, even of a frozen tower
            model.model.disable_input_require_grads()
        model.frozen = tuple(find_modules(model.model, self.config.model.freeze))
        model.train()
        if self.adapters:
            return model, add_lora(model, layout, self.adapters, self.config.train.seed, runtime, model.frozen)
        for module in model.frozen:
            module.requires_grad_(False)
        return model, {parameter: pieces for parameter, pieces in layout.items() if parameter.requires_grad}

    def micro_batch(self, samples: list[Sample], runtime: Runtime) -> Any:
        from bridge.models.language.wrapped import length_share
        from bridge.models.nemotron_omni.vlm.model import with_media

        pack, sequences = super().micro_batch(samples, runtime), [sample.sequences[0] for sample in samples]
        with rereading([sample.origin for sample in samples]):
            return with_media(pack, sequences, self.frontend, length_share(self.source.config))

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
        source, loaded = self._in_transformers(model, inference.sampling_dtype())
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
