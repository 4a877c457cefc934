"""The `vlm` task."""

from __future__ import annotations

import copy
import json
import shutil
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bridge.data.chat.sources import chat_template_source
from bridge.data.dataset import Rows
from bridge.data.encoder import Encoder, Sequence
from bridge.data.index import Sample
from bridge.models.language import inference
from bridge.models.language.config_files import CONFIG_FILE
from bridge.models.language.source import ModelSource
from bridge.models.vlm.config import MediaDataConfig, VlmConfig
from bridge.models.vlm.feature_cache import FeatureCache
from bridge.models.vlm.frames import FrameSampler
from bridge.models.vlm.media_task import MediaTask, prompt_of, rereading
from bridge.models.vlm.processing import ProcessorFrontend
from bridge.models.vlm.recognising import save_video_settings
from bridge.models.vlm.source import EarlierImageTextSource, ImageTextSource, find_modules
from bridge.models.vlm.spec import ImageTextSpec
from bridge.models.vlm.thinker import SPEAKERS_FILE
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
    """Fine-tunes a transformers image-text, audio or omni model in its own modules, with its own processor."""

    config: VlmConfig
    source: ImageTextSource
    source_class = ImageTextSource

    def __init__(self, config: VlmConfig) -> None:
        super().__init__(config)
        if self.began_earlier:
            self.source_class = EarlierImageTextSource

    @cached_property
    def frontend(self) -> ProcessorFrontend:
        return ProcessorFrontend(self.source.processor, self.config.data)

    @property
    def sampler(self) -> FrameSampler:
        return self.frontend.sampler

    def _encoder(self, source: ModelSource, data: MediaDataConfig | None = None) -> Encoder:
        assert isinstance(source, ImageTextSource)
        data = data or self.config.data
        vocab_size = source.config.get_text_config().vocab_size
        frontend = ProcessorFrontend(source.processor, data)
        return Encoder(source.tokenizer, data, vocab_size, pairs=False, media=frontend)

    @cached_property
    def decoder(self) -> ImageTextSpec:
        frozen = find_modules(self.source.skeleton, self.config.model.frozen_parts, self.began_earlier)
        return ImageTextSpec(self.source, self.adapters, self.frontend, frozen, self._feature_cache())

    def _feature_cache(self) -> FeatureCache | None:
        """A cache, if any media recur. Not under sharding, where a rank that skipped a tower would stall the others."""
        config = self.config
        is_one_pass = self.is_streamed or (config.train.steps is None and (config.train.epochs or 1) <= 1)
        is_validated = config.data.validation or config.data.validation_share
        media_recur = not is_one_pass or is_validated or self.objective_name != "sft"
        if config.parallel.shard or not (media_recur and config.model.feature_cache_gib):
            return None
        return FeatureCache(config.model.feature_cache_gib * 2**30)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"model.freeze_audio": "audio" in self.config.model.frozen_parts}

    def micro_batch(self, samples: list[Sample], runtime: Runtime) -> Any:
        from bridge.models.vlm.model import with_media

        pack = super().micro_batch(samples, runtime)
        sequences = [sequence for sample in samples for sequence in sample.sequences]
        with rereading([sample.origin for sample in samples]):
            return with_media(pack, sequences, self.frontend, self.decoder.abilities)

    def save_assets(self, folder: Path) -> None:
        processor = copy.copy(self.frontend.processor)
        processor.chat_template = chat_template_source(self.source.tokenizer, self.config.data)
        super().save_assets(folder)
        processor.save_pretrained(folder)
        save_video_settings(self.config.data, folder)
        self._name_whole_model(folder)
        speakers = self.source.file(SPEAKERS_FILE) if self.source.has_thinker else None
        if speakers:
            shutil.copyfile(speakers, folder / SPEAKERS_FILE)

    def _name_whole_model(self, folder: Path) -> None:
        """Puts the whole model's class in the config. A run trains only a thinker, and its export is the whole."""
        file = folder / CONFIG_FILE
        if self.source.has_thinker and file.is_file():
            config = json.loads(file.read_bytes()) | {"architectures": self.source.config.architectures}
            file.write_text(json.dumps(config, indent=2, sort_keys=True))

    def export(
        self, checkpoint: Checkpoint, assets: Path, output: Path, *, adapter: bool, precision: Precision
    ) -> None:
        if self.config.model.freeze and not adapter:
            checkpoint.require_same(self._base_identity(), "The frozen parts are exported from the source.")
        super().export(checkpoint, assets, output, adapter=adapter, precision=precision)
        self._name_whole_model(output)

    def generate(self, model: Path | None, requests: list[Request]) -> list[str]:
        source, loaded = self._in_transformers(model, hardware.sampling_dtype())
        encoder = self._encoder(source, self.data_for_prompts(model))
        replies = []
        for request in requests:
            prompt = prompt_of(request, encoder)
            ids = prompt.tokens.tolist()
            inputs = _row_inputs(encoder, prompt, loaded)
            replies.append(inference.continuation(loaded, source.tokenizer, encoder, request, ids, **inputs))
        return replies

    def sequence_losses(self, model: Path | None, rows: Rows[Sample]) -> Tensor:
        source, loaded = self._in_transformers(model, torch.float32)
        encoder = self._encoder(source)
        losses = []
        for place in range(len(rows)):
            for sequence in rows[place].sequences:
                inputs = _row_inputs(encoder, sequence, loaded)
                losses.append(inference.sequence_loss(loaded, sequence, **inputs))
        return torch.stack(losses)
