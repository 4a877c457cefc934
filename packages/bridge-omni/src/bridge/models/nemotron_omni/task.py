"""The `omni` task. As in `LanguageTask`, modules that need megatron-core are imported where they are used."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from bridge.data.chat.sources import chat_template_source
from bridge.data.dataset import Rows
from bridge.data.encoder import Encoder
from bridge.data.index import Sample
from bridge.errors import ConfigError
from bridge.models.language import inference
from bridge.models.language.costs import Costs
from bridge.models.language.exporting import export_adapter
from bridge.models.language.families import Family
from bridge.models.language.peft_files import AdapterPlan, plan_adapters
from bridge.models.language.source import GENERATION_FILE, ModelSource
from bridge.models.nemotron_omni import exporting
from bridge.models.nemotron_omni.batches import collate
from bridge.models.nemotron_omni.config import MediaDataConfig, OmniConfig, OmniModelConfig, Part
from bridge.models.nemotron_omni.costs import TowerCosts
from bridge.models.nemotron_omni.frontend import Frontend, frontend_of
from bridge.models.nemotron_omni.media_task import MediaTask, prompt_of, rereading
from bridge.models.nemotron_omni.names import PREFIXES
from bridge.models.nemotron_omni.plain import PlainModel, load_plainly
from bridge.models.nemotron_omni.recognising import save_video_settings
from bridge.models.nemotron_omni.sources import NemotronSource, OmniSource, folder_of, open_source
from bridge.models.nemotron_omni.towers import PARAKEET
from bridge.training.config import ParallelConfig, Precision
from bridge.training.runtime import hardware
from bridge.training.sampling import Request
from bridge.training.task import LossFunction

if TYPE_CHECKING:
    from bridge.nn.pieces import Layout
    from bridge.training.checkpoint.reader import Checkpoint
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState


def _encoder_of(whole: OmniSource, data: MediaDataConfig) -> Encoder:
    decoder = whole.decoder
    return Encoder(decoder.tokenizer, data, decoder.config.vocab_size, pairs=False, media=frontend_of(whole, data))


class OmniTask(MediaTask):
    config: OmniConfig

    @cached_property
    def whole(self) -> OmniSource:
        return open_source(self.config.model)

    @cached_property
    def source(self) -> ModelSource:
        return self.whole.decoder

    @cached_property
    def frontend(self) -> Frontend:
        return frontend_of(self.whole, self.config.data)

    def _encoder(self, source: ModelSource) -> Encoder:
        return _encoder_of(self.whole, self.config.data)

    @property
    def _family(self) -> Family | None:
        """The decoder's, for names that begin with its place in the whole model."""
        if (family := self.source.family) is None:
            return None
        stored, loaded = (PREFIXES["language"] + prefix for prefix in family.loaded_prefix)
        return replace(family, loaded_prefix=(stored, loaded))

    @property
    def _projector_modules(self) -> tuple[str, ...]:
        return tuple(PREFIXES[tower.parts[1]].removesuffix(".") for tower in self.whole.towers.values())

    @cached_property
    def adapters(self) -> AdapterPlan | None:
        return plan_adapters(self.config.lora, self._family, self._projector_modules)

    @cached_property
    def costs(self) -> Costs:
        costs = Costs.of(self.source, self.adapters)
        return replace(costs, adapters=0) if "language" in self.config.model.freeze else costs

    @cached_property
    def _tower_costs(self) -> list[TowerCosts]:
        return [TowerCosts.of(tower, self.config, self.adapters) for tower in self.whole.towers.values()]

    @property
    def parameter_count(self) -> int:
        return super().parameter_count + sum(costs.weights + costs.projector for costs in self._tower_costs)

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
        model, trained = self.config.model, self._trained_parts
        if not trained or (self.adapters and all(part.endswith("projector") for part in trained)):
            raise ConfigError(f"model.freeze leaves {'LoRA nothing to adapt' if trained else 'nothing to train'}.")
        new = [tower.parts[1] for tower in self.whole.towers.values() if not tower.open_projector]
        if random := [part for part in new + ["language"] * (model.init == "random") if part not in trained]:
            raise ConfigError(f"model.freeze has {random[0]}, whose weights are new and would stay random.")
        if idle := sorted(self.config.optimizer.lr_scales.model_dump(exclude_defaults=True).keys() - set(trained)):
            raise ConfigError(f"optimizer.lr_scales.{idle[0]} is set, but that part is frozen or absent.")
        for sense, tower in self.whole.towers.items():
            if model.dropout and sense in trained:
                tower.require_no_noise(f"The {sense} tower")

    def prepare(self) -> list[str]:
        self._check_what_is_trained()
        notices = super().prepare()
        _ = [tower.weights for tower in self.whole.towers.values()]  # downloads and checks them
        if isinstance(self.whole, NemotronSource) and self.whole.whole.config.video_pruning_rate:
            notices.append("video_pruning_rate applies when transformers serves the model; training keeps every token")
        return notices

    def _base_identity(self) -> dict[str, Any]:
        return super()._base_identity() | self.whole.fingerprints()

    def build_model(self, runtime: Runtime) -> tuple[nn.Module, Layout]:
        from bridge.models.nemotron_omni.provider import build_model

        return build_model(self.whole, self.config, self.adapters, self.token_multiple, runtime)

    def micro_batch(self, samples: list[Sample], runtime: Runtime) -> dict[str, Any]:
        features = []
        for sample in samples if runtime.groups.pp.rank() == 0 else ():
            with rereading([sample.origin]):
                features += [self.frontend.features(span.media) for span in sample.sequences[0].media]
        return collate([sample.sequences[0] for sample in samples], features, runtime.dtype)

    def flops(self, rows: Rows[Sample]) -> float:
        has_media = sum(rows.column(kind) for kind in self.frontend.placeholders)
        sequences = [rows[place].sequences[0] for place in range(len(rows)) if has_media[place]]  # type: ignore[index]
        return super().flops(rows) + sum(costs.flops(costs.runs(s)) for costs in self._tower_costs for s in sequences)

    def forward_step(self, state: GlobalState, data_iterator: Iterator[Any], model: Any) -> tuple[Tensor, LossFunction]:
        from bridge.training.nemotron_omni_step import forward_step

        batch = next(data_iterator)
        # Every stage weighs its load-balancing loss by the rows' labels, which the step gives only to the last.
        summing = partial(model, row_weights=batch.get("row_weights"), per_token=False)
        result = forward_step(state, iter([batch]), summing)
        self.report_balance(state, model.module.latest_pack)
        return result

    def estimate_memory(self, ranks: int, pack_tokens: int) -> dict[str, int]:
        """As if all of the pack's tokens were features of the costliest tower."""
        memory = super().estimate_memory(ranks, pack_tokens)
        towers = [costs.memory(self.config, ranks, pack_tokens) for costs in self._tower_costs]
        for use in towers[0]:
            memory[use] += round((max if use == "activations" else sum)([tower[use] for tower in towers]))
        return memory

    def save_assets(self, folder: Path) -> None:
        save_video_settings(self.config.data, folder)
        if not isinstance(self.whole, NemotronSource):
            super().save_assets(folder / folder_of("language"))
            exporting.save_towers(self.whole, folder)
            return
        stops = self.whole.whole.generation_settings(self.dataset.encoder)
        (folder / GENERATION_FILE).write_text(json.dumps(stops, indent=2))
        self.whole.whole.config.save_pretrained(folder)
        self.whole.processor.save_pretrained(folder)
        (folder / "chat_template.jinja").write_text(chat_template_source(self.source.tokenizer, self.config.data))

    def export(
        self, checkpoint: Checkpoint, assets: Path, output: Path, *, adapter: bool, precision: Precision
    ) -> None:
        checkpoint.require_same(self._base_identity(), "An export takes whatever was not trained from the source.")
        plan = AdapterPlan.from_identity(checkpoint.identity, self.config.lora.dropout, self._family)
        shutil.copytree(assets, output, dirs_exist_ok=True)
        if adapter and plan:
            if not isinstance(self.whole, NemotronSource):
                raise ConfigError("A composed model has no one base for PEFT to adapt. Export it without --adapter.")
            (output / "config.json").unlink()  # with it, loaders take the folder for a whole model
            plan = replace(plan, whole_modules=self._projector_modules)
            export_adapter(checkpoint, self.whole.whole, str(self.config.model.source), plan, output)
            return
        is_whole = not plan and "language" in self._trained_parts
        how = is_whole, plan.scale if plan else 0.0, hardware.dtype_of(precision), output
        if isinstance(self.whole, NemotronSource):
            exporting.export_nemotron(checkpoint, self.whole, *how)
        else:
            exporting.export_composed(checkpoint, self.whole, *how)

    def _plain(self, folder: Path | None, dtype: torch.dtype) -> tuple[OmniSource, PlainModel]:
        whole = self.whole
        if folder is not None:
            whole = open_source(
                OmniModelConfig(source=str(folder), trust_remote_code=self.config.model.trust_remote_code)
            )
        frontend = frontend_of(whole, self.data_for_prompts(folder))
        return whole, load_plainly(whole, frontend, dtype, hardware.device_type(), self.config.train.seed)

    def generate(self, model: Path | None, requests: list[Request]) -> list[str]:
        whole, plain = self._plain(model, inference.sampling_dtype())
        encoder, replies = _encoder_of(whole, self.data_for_prompts(model)), []
        for request in requests:
            with plain.perceiving(prompt_of(request, encoder)) as prompt:
                ids, tokenizer = prompt.tokens.tolist(), whole.decoder.tokenizer
                replies.append(inference.continuation(plain.language_model, tokenizer, encoder, request, ids))
        return replies

    def sequence_losses(self, model: Path | None, rows: Rows[Sample]) -> Tensor:
        (_, plain), losses = self._plain(model, torch.float32), []
        for place in range(len(rows)):
            with plain.perceiving(rows[place].sequences[0]) as sequence:
                losses.append(inference.sequence_loss(plain.language_model, sequence))
        return torch.stack(losses)
