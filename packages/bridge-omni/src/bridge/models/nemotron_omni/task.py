"""The `omni` task. As in `LanguageTask`, modules that need megatron-core are imported where they are used."""

from __future__ import annotations

import json
import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bridge.assembly.adapters import AdapterPlan, Renaming, plan_adapters
from bridge.data.chat.sources import chat_template_source
from bridge.data.dataset import Rows
from bridge.data.encoder import Encoder
from bridge.data.index import Sample
from bridge.errors import ConfigError
from bridge.models.language import inference
from bridge.models.language.exporting import export_adapter
from bridge.models.language.source import GENERATION_FILE, ModelSource
from bridge.models.language.spec import DecoderSpec
from bridge.models.language.task import LanguageTask, describe_decoder
from bridge.models.nemotron_omni import exporting
from bridge.models.nemotron_omni.batches import collate
from bridge.models.nemotron_omni.config import MediaDataConfig, OmniConfig, OmniModelConfig, Part
from bridge.models.nemotron_omni.frontend import Features, Frontend, frontend_of
from bridge.models.nemotron_omni.names import PREFIXES
from bridge.models.nemotron_omni.plain import PlainModel, load_plainly
from bridge.models.nemotron_omni.sources import COMPOSING_KEYS, NemotronSource, OmniSource, folder_of, open_source
from bridge.models.nemotron_omni.spec import OmniSpec
from bridge.models.nemotron_omni.towers import PARAKEET
from bridge.models.vlm.frames import FrameSampler
from bridge.models.vlm.media_task import MediaTask, prompt_of, rereading
from bridge.models.vlm.recognising import save_video_settings
from bridge.training.config import ParallelConfig, Precision
from bridge.training.runtime import hardware
from bridge.training.sampling import Request

if TYPE_CHECKING:
    from bridge.training.checkpoint.reader import Checkpoint
    from bridge.training.runtime.distributed import Runtime


def _encoder_of(whole: OmniSource, data: MediaDataConfig) -> Encoder:
    decoder = whole.decoder
    return Encoder(decoder.tokenizer, data, decoder.config.vocab_size, pairs=False, media=frontend_of(whole, data))


class OmniTask(MediaTask):
    """Trains Nemotron Omni, or a decoder joined to vision and audio towers, on Megatron's layers."""

    config: OmniConfig

    @cached_property
    def whole(self) -> OmniSource:
        """The source of the whole model. `source` is only its decoder."""
        return open_source(self.config.model)

    @cached_property
    def source(self) -> ModelSource:
        return self.whole.decoder

    @cached_property
    def frontend(self) -> Frontend:
        return frontend_of(self.whole, self.config.data)

    @property
    def sampler(self) -> FrameSampler:
        return self.frontend.sampler

    def frozen_twin(self, source: str, revision: str | None) -> LanguageTask:
        model = self.config.model.model_copy(update=dict.fromkeys(COMPOSING_KEYS))  # a teacher brings its own towers
        without_towers = type(self)(self.config.model_copy(update={"model": model}))
        return LanguageTask.frozen_twin(without_towers, source, revision)

    def _encoder(self, source: ModelSource) -> Encoder:
        return _encoder_of(self.whole, self.config.data)

    @property
    def _renaming(self) -> Renaming:
        """The decoder's renaming, for names that begin with its place in the whole model."""
        stored, loaded = self.source.renaming or ("", "")
        return PREFIXES["language"] + stored, PREFIXES["language"] + loaded

    @property
    def _projector_modules(self) -> tuple[str, ...]:
        return tuple(PREFIXES[tower.parts[1]].removesuffix(".") for tower in self.whole.towers.values())

    @cached_property
    def adapters(self) -> AdapterPlan | None:
        return plan_adapters(self.config.lora, self._renaming, self._projector_modules)

    @cached_property
    def decoder(self) -> DecoderSpec:
        """The description of the decoder alone, which counts its FLOPs and its memory."""
        plan = self.adapters
        if plan is not None:
            stored, loaded = self.source.renaming or ("", "")
            plan = replace(plan, renaming=(stored, PREFIXES["language"] + loaded))
        return describe_decoder(self.source, plan)

    @cached_property
    def spec(self) -> OmniSpec:
        return OmniSpec(self.decoder, self.whole.towers, self.adapters, self.config.model.freeze, self.token_multiple)

    @property
    def _trained_parts(self) -> list[Part]:
        parts: list[Part] = ["language", *(part for tower in self.whole.towers.values() for part in tower.parts)]
        return [part for part in parts if part not in self.config.model.freeze]

    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        for sense, tower in self.whole.towers.items():
            divided = {"projector channels": tower.projector_width}
            if tower.model_type != PARAKEET:
                divided |= {"heads": tower.shape.heads, "MLP channels": tower.shape.mlp_width}
            for what, count in divided.items():
                if count % parallel.tensor:
                    return f"the {sense} tower's {count} {what} do not divide by tensor = {parallel.tensor}"
        return super().layout_problem(parallel)

    def _check_what_is_trained(self) -> None:
        model = self.config.model
        trained = self._trained_parts
        if not trained:
            raise ConfigError("model.freeze leaves nothing to train.")
        if self.adapters and all(part.endswith("projector") for part in trained):
            raise ConfigError("model.freeze leaves LoRA nothing to adapt.")
        new = [tower.parts[1] for tower in self.whole.towers.values() if not tower.open_projector]
        if self.adapters and self.adapters.stored:
            new = [part for part in new if PREFIXES[part].removesuffix(".") not in self.adapters.whole_modules]
        if model.init == "random":
            new.append("language")
        for part in new:
            if part not in trained:
                raise ConfigError(f"model.freeze has {part}, whose weights are new and would stay random.")
        idle = sorted(self.config.optimizer.lr_scales.model_dump(exclude_defaults=True).keys() - set(trained))
        if idle:
            raise ConfigError(f"optimizer.lr_scales.{idle[0]} is set, but that part is frozen or absent.")
        for sense, tower in self.whole.towers.items():
            if model.dropout and sense in trained:
                tower.require_no_noise(f"The {sense} tower")

    def prepare(self) -> list[str]:
        notices = super().prepare()
        for tower in self.whole.towers.values():
            _ = tower.weights  # downloads and checks them
        return notices

    def check_settings(self) -> list[str]:
        self._check_what_is_trained()
        if self.config.data.video_sound and "audio" not in self.whole.towers:
            raise ConfigError("data.video_sound needs a model with an audio tower.")
        notices = super().check_settings()
        if isinstance(self.whole, NemotronSource) and self.whole.whole.config.video_pruning_rate:
            notices.append("video_pruning_rate applies when transformers serves the model; training keeps every token")
        return notices

    def _base_identity(self) -> dict[str, Any]:
        return super()._base_identity() | self.whole.fingerprints()

    def _features(self, sample: Sample) -> list[Features]:
        items = [span.media for sequence in sample.sequences for span in sequence.media]
        with rereading([sample.origin]):
            decoded = {item: self.frontend.features(item) for item in dict.fromkeys(items)}  # a pair repeats its media
        return [decoded[item] for item in items]

    def collated(self, samples: list[Sample], runtime: Runtime) -> dict[str, Any]:
        """Some samples as a batch in the form that `nemotron_omni_step` takes."""
        features = []
        if runtime.groups.pp.rank() == 0:  # only the first stage has towers
            for sample in samples:
                features += self._features(sample)
        sequences = [sequence for sample in samples for sequence in sample.sequences]
        batch = collate(sequences, features, runtime.dtype)
        if sequences:
            batch["row_weights"] = [self.objective.weight_of(sequence) for sequence in sequences]
        return batch

    def micro_batch(self, samples: list[Sample], runtime: Runtime) -> Any:
        from bridge.models.nemotron_omni.pack import OmniPack

        pack = OmniPack.of_batch(self.collated(samples, runtime), self.token_multiple, runtime.groups.cp)
        return replace(pack, sequences=sum(len(sample.sequences) for sample in samples))

    def flops(self, rows: Rows[Sample]) -> float:
        has_media = sum(rows.column(kind) for kind in self.frontend.placeholders)
        sequences = [sequence for place in np.flatnonzero(has_media).tolist() for sequence in rows[place].sequences]
        in_towers = 0.0
        for tower in self.whole.towers.values():
            in_towers += sum(self.spec.tower_flops(tower, tower.runs(sequence.tokens)) for sequence in sequences)
        return super().flops(rows) + in_towers

    def save_assets(self, folder: Path) -> None:
        save_video_settings(self.config.data, folder)
        if not isinstance(self.whole, NemotronSource):
            super().save_assets(folder / folder_of("language"))
            exporting.save_towers(self.whole, folder)
            return
        stops = self.whole.whole.generation_settings(self.dataset.encoder)
        (folder / GENERATION_FILE).write_text(json.dumps(stops, indent=2))
        exporting.save_nemotron(self.whole, folder)
        (folder / "chat_template.jinja").write_text(chat_template_source(self.source.tokenizer, self.config.data))

    def export(
        self, checkpoint: Checkpoint, assets: Path, output: Path, *, adapter: bool, precision: Precision
    ) -> None:
        checkpoint.require_same(self._base_identity(), "An export takes whatever was not trained from the source.")
        plan = AdapterPlan.from_identity(checkpoint.identity, self.config.lora.dropout, self._renaming)
        if adapter and plan:
            self._export_adapter(checkpoint, replace(plan, whole_modules=self._projector_modules), assets, output)
            return
        shutil.copytree(assets, output, dirs_exist_ok=True)
        seed = self.config.train.seed
        dtype = hardware.dtype_of(precision)
        if isinstance(self.whole, NemotronSource):
            exporting.export_nemotron(checkpoint, self.whole, plan, seed, dtype, output)
        else:
            exporting.export_composed(checkpoint, self.whole, plan, seed, dtype, output)

    def _export_adapter(self, checkpoint: Checkpoint, plan: AdapterPlan, assets: Path, output: Path) -> None:
        if isinstance(self.whole, NemotronSource):
            shutil.copytree(assets, output, dirs_exist_ok=True)
            export_adapter(checkpoint, self.whole.whole.skeleton, str(self.config.model.source), plan, output)
        else:
            exporting.export_composed_adapter(checkpoint, self.config.model, plan, assets, output)

    def _plain(self, folder: Path | None, dtype: torch.dtype) -> tuple[OmniSource, PlainModel]:
        """An export, or else the run's source, loaded in transformers."""
        whole = self.whole
        if folder is not None:
            settings = OmniModelConfig(source=str(folder), trust_remote_code=self.config.model.trust_remote_code)
            whole = open_source(settings)
        frontend = frontend_of(whole, self.data_for_prompts(folder))
        return whole, load_plainly(whole, frontend, dtype, hardware.device_type(), self.config.train.seed)

    def generate(self, model: Path | None, requests: list[Request]) -> list[str]:
        whole, plain = self._plain(model, hardware.sampling_dtype())
        encoder = _encoder_of(whole, self.data_for_prompts(model))
        tokenizer = whole.decoder.tokenizer
        replies = []
        for request in requests:
            with plain.perceiving(prompt_of(request, encoder)) as prompt:
                ids = prompt.tokens.tolist()
                replies.append(inference.continuation(plain.language_model, tokenizer, encoder, request, ids))
        return replies

    def sequence_losses(self, model: Path | None, rows: Rows[Sample]) -> Tensor:
        _, plain = self._plain(model, torch.float32)
        losses = []
        for place in range(len(rows)):
            for stored in rows[place].sequences:
                with plain.perceiving(stored) as sequence:
                    losses.append(inference.sequence_loss(plain.language_model, sequence))
        return torch.stack(losses)
