"""The `oumi` and `oumi-dpo` tasks: causal language models, on Megatron's layers wherever those are the same model."""

from __future__ import annotations

import json
import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from bridge.assembly.adapters import AdapterPlan
from bridge.builders.adapters import changes_the_base
from bridge.builders.configs import LoraWeightInitialization
from bridge.builders.engine.config import OumiConfig
from bridge.builders.engine.held import HeldSource, drawn_parameters, save_part, share_parameters
from bridge.builders.engine.mixed_task import Adapted, MixedTask
from bridge.builders.engine.notes import refuse
from bridge.builders.engine.sources import StoredSource
from bridge.builders.errors import OumiConfigError
from bridge.errors import CheckpointError
from bridge.models.language.source import GENERATION_FILE
from bridge.models.language.task import describe_decoder
from bridge.nn.pieces import Layout
from bridge.nn.seeding import seeded
from bridge.training.config import Precision
from bridge.training.runtime import hardware

if TYPE_CHECKING:
    from bridge.builders.data.mixing import MixedDataset
    from bridge.builders.engine.live_model import LiveWeights
    from bridge.training.checkpoint.reader import Checkpoint
    from bridge.training.runtime.distributed import Runtime

_HAS_ALL_WEIGHTS = "oumi.has_all_weights"
_STARTS_AT_ZERO = (LoraWeightInitialization.DEFAULT, LoraWeightInitialization.GAUSSIAN)


class OumiTask(MixedTask):
    def __init__(self, config: OumiConfig) -> None:
        super().__init__(config)
        if config.task == "oumi-dpo":
            self.default_objective = "dpo"  # type: ignore[misc]

    @cached_property
    def _stored(self) -> StoredSource:
        settings = self.config.model
        if self.config.oumi.metrics_function:  # it needs logits, which Megatron's layers never form
            settings = settings.model_copy(update={"backend": "transformers"})
        source = StoredSource(settings, self.config.model_params())
        source.has_adapters = self.config.lora.enabled
        return source

    @cached_property
    def _adapted(self) -> Adapted | None:
        return self.adapted_modules(self._stored.blueprint) if self.config.lora.rank else None

    @cached_property
    def source(self) -> StoredSource | HeldSource:
        """What the files alone do not describe is built in memory, from the seed."""
        config = self.config
        stored = self._stored
        stored.check_frozen_paths()
        keeps_drawn_weights = config.model.init == "random" and (config.lora.rank or config.oumi.freeze_layers)
        if not (keeps_drawn_weights or (config.lora.rank and self._adapted is None)):
            return stored
        if config.model.quantize:
            reason = "a 4-bit base takes stored weights, and adapters on linear layers or experts that start at zero"
            refuse("peft.q_lora", reason, "Drop lora_bias and lora_init_weights, or set q_lora: false")
        with seeded(config.train.seed):
            model = stored.load_in_transformers(torch.float32, config.train.seed)
            model = self.with_peft(model) if config.lora.rank else model
        return HeldSource(stored.settings, model, stored.tokenizer)

    @cached_property
    def adapters(self) -> AdapterPlan | None:
        plan = self.source.adapters if isinstance(self.source, HeldSource) else self.planned_adapters(self._adapted)
        return replace(plan, dropout=0.0) if plan and not self.config.model.dropout else plan

    @property
    def has_starting_adapter(self) -> bool:
        if isinstance(self.source, HeldSource):
            return self.source.has_adapters and self.config.oumi.lora_init_weights not in _STARTS_AT_ZERO
        return super().has_starting_adapter

    def own_notices(self, dataset: MixedDataset) -> list[str]:
        notices = super().own_notices(dataset)
        source = self.source
        if source.family is None and source.reason_for_transformers:
            notices.append(f"the transformers model is trained as it is, since {source.reason_for_transformers}")
        if self.config.oumi.metrics_function:
            notices.append("training.metrics_function needs logits, so the transformers model is trained as it is")
        if source.family and self.config.oumi.attn_implementation == "eager":
            notices.append("model.attn_implementation: eager becomes Bridge's own attention over packed samples")
        if self.config.model.compile is True and source.family:
            notices.append("training.compile: Bridge compiles its elementwise kernels, unless model.compile=false")
        return notices

    def check_settings(self) -> list[str]:
        notices = super().check_settings()
        self._require_a_whole_reference()
        parallel = self.config.parallel
        learning = {stage for name in self.spec.trained_sizes for stage in self.spec.stages_of(name, parallel)}
        if len(learning) < parallel.pipeline:
            where = " on a pipeline stage" * (parallel.pipeline > 1)
            raise OumiConfigError(f"model.freeze_layers leaves nothing to train{where}.")
        return notices

    def _require_a_whole_reference(self) -> None:
        source = self.source
        refers_to_base = self.objective_name == "dpo" and self.config.dpo.reference != "adapter"
        if refers_to_base and isinstance(source, HeldSource) and source.has_adapters:
            start = getattr(source.model.active_peft_config, "init_lora_weights", None)
            if changes_the_base(start):
                reason = f"{start} takes a part out of the base weights, and those are DPO's reference"
                refuse("peft.lora_init_weights", reason, "Use DEFAULT, or dpo.reference=adapter")

    def prepare(self) -> list[str]:
        if self.source.family is None:
            self.config.model.backend = "transformers"  # recorded, so that an export decides alike
        return super().prepare()

    def identity(self) -> dict[str, Any]:
        is_whole = bool(self.source.family) and not self.source.has_adapters
        return super().identity() | {_HAS_ALL_WEIGHTS: is_whole}

    def build_model(self, runtime: Runtime) -> tuple[nn.Module, Layout]:
        if isinstance(self.source, HeldSource):
            share_parameters(drawn_parameters(self.source.model), runtime)
        return super().build_model(runtime)

    def take(self, checkpoint: Checkpoint | LiveWeights) -> None:
        """Gives a model in memory the trained weights, and the tokens that it has learnt to stop on."""
        assert isinstance(self.source, HeldSource)
        self.source.take(checkpoint)
        self.add_stop_tokens()

    def add_stop_tokens(self) -> None:
        assert isinstance(self.source, HeldSource)
        settings = getattr(self.source.inner, "generation_config", None)
        if settings is not None and self.dataset.has_chats:
            settings.eos_token_id = self.dataset.encoder.stop_tokens(settings.eos_token_id) or None

    def save_base(self, folder: Path) -> None:
        if isinstance(self.source, HeldSource):
            self.save_assets(folder)
            save_part(self.source.model, "base", folder, hardware.dtype_of(hardware.precision(self.config)))
        else:
            super().save_base(folder)

    def export(
        self, checkpoint: Checkpoint, assets: Path, output: Path, *, adapter: bool, precision: Precision
    ) -> None:
        if not checkpoint.identity[_HAS_ALL_WEIGHTS]:
            if self.config.oumi.from_script:
                raise CheckpointError(
                    "This run holds only a part of a model that a script built. Use the folder that its "
                    "trainer.save_model wrote; running the script again loads the checkpoint and trains no further."
                )
            source = self.source
            if isinstance(source, HeldSource) or self.config.oumi.freeze_layers:
                checkpoint.require_same(self._base_identity(), "What was not trained is exported from the source.")
            if isinstance(source, HeldSource):
                source.take(checkpoint)
                shutil.copytree(assets, output, dirs_exist_ok=True)
                stops = json.loads((assets / GENERATION_FILE).read_bytes()).get("eos_token_id")
                source.inner.generation_config.eos_token_id = stops
                save_part(source.model, "adapter" if adapter else "whole", output, hardware.dtype_of(precision))
                return
        super().export(checkpoint, assets, output, adapter=adapter, precision=precision)

    def reference_loss(self, model: Path | None, step: int) -> float | None:
        starts_elsewhere = self.trains_on_pairs and isinstance(self.source, HeldSource)
        return None if starts_elsewhere else super().reference_loss(model, step)

    def build_reference(self, runtime: Runtime) -> nn.Module:
        from bridge.assembly.line import assemble

        source = self.source
        refers_to_base = self.objective_name == "dpo" and self.config.dpo.reference != "adapter"
        if isinstance(source, HeldSource) and source.has_adapters and refers_to_base:
            return assemble(describe_decoder(source.without_adapters(), None), self.config, runtime)[0]
        return super().build_reference(runtime)
