"""The `oumi-vlm` task: bridge-omni's `vlm`, with Oumi's data sets, tokenizer and frozen paths."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bridge.assembly.adapters import AdapterPlan
from bridge.builders.engine.mixed_task import MixedTask
from bridge.builders.engine.notes import refuse
from bridge.builders.engine.sources import Configured
from bridge.builders.engine.vlm_config import OumiVlmConfig
from bridge.builders.models import freeze
from bridge.data.attachments import KINDS
from bridge.data.dataset import Dataset
from bridge.data.encoder import MediaExpander, Sequence
from bridge.models.language.task import LanguageTask
from bridge.models.vlm.source import ImageTextSource
from bridge.models.vlm.task import VlmTask


class _Source(Configured, ImageTextSource):
    @cached_property
    def processor(self) -> Any:
        processor = super().processor
        vars(processor).update(tokenizer=self.tokenizer, chat_template=self.tokenizer.chat_template)
        return processor


class OumiVlmTask(MixedTask, VlmTask):
    config: OumiVlmConfig
    source_class: type[ImageTextSource]

    def __init__(self, config: OumiVlmConfig) -> None:
        super().__init__(config)
        if not config.lora.enabled:  # as in PEFT, frozen parts take adapters too
            config.model.freeze = list(dict.fromkeys([*config.model.freeze, *config.oumi.freeze_layers]))

    @cached_property
    def source(self) -> _Source:  # type: ignore[override]
        source = _Source(self.config.model, self.config.model_params())
        source.applies_every_option = self.source_class.applies_every_option
        with torch.device("meta"):
            freeze(source.new_model(torch.float32), source.params.freeze_layers)  # finds the paths, or fails
        return source

    @property
    def media(self) -> MediaExpander:
        return self.frontend

    @cached_property
    def adapters(self) -> AdapterPlan | None:
        modules = self.adapted_modules(self.source.skeleton) if self.config.lora.rank else None
        if self.config.lora.rank and modules is None:
            reason = (
                "from a file, a vision-language model takes adapters on linear layers or experts that start at zero"
            )
            refuse("peft", reason, "Drop the other options, or train it from a script with build_trainer")
        return self.planned_adapters(modules)

    def _position_notices(self, dataset: Dataset) -> list[str]:
        """Oumi's choice of task follows from the model, so rows without media are no mistake here."""
        if any(index.column(kind).any() for _, index in dataset.indexes for kind in KINDS):
            return super()._position_notices(dataset)
        return [*LanguageTask._position_notices(self, dataset), "no row has an image, a video or a recording"]

    def further_inputs(self, sequence: Sequence, model: Any) -> dict[str, Tensor]:
        return self.frontend.row_inputs(sequence, model)
