"""What the text and the vision-language tasks share: Oumi's mixtures, and PEFT's choice of layers to adapt."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from bridge.assembly.adapters import AdapterPlan, plan_adapters
from bridge.builders.adapters import lora_config
from bridge.builders.collators import marker_collator
from bridge.builders.configs import DatasetSplitParams, LoraWeightInitialization
from bridge.builders.data.encoding import OumiEncoder, as_token_row
from bridge.builders.data.mixing import MixedDataset, find_replies, open_split
from bridge.builders.data.opening import Opened
from bridge.builders.engine.config import OumiConfig
from bridge.builders.engine.extras import refuse_shards, run_callbacks, settle
from bridge.builders.engine.held import inner_model, is_plain_lora
from bridge.builders.errors import OumiConfigError
from bridge.data import report
from bridge.data.encoder import MediaExpander, Sequence
from bridge.errors import ConfigError
from bridge.models.language.task import LanguageTask
from bridge.training.runtime import hardware

if TYPE_CHECKING:
    from bridge.training.callbacks import Callback
    from bridge.training.state import GlobalState


class MixedTask(LanguageTask):
    config: OumiConfig

    @property
    def media(self) -> MediaExpander | None:
        return None

    def with_peft(self, model: Any) -> peft.PeftModel:
        settings = lora_config(self.config.peft_params())
        settings.use_dora = self.config.lora.dora
        try:
            adapted: Any = peft.get_peft_model(model, settings)
        except ValueError as error:
            raise OumiConfigError(f"peft.lora_target_modules: {' '.join(str(error).split())[:400]}") from None
        return adapted

    def adapted_modules(self, skeleton: Any) -> list[str] | None:
        """Those that PEFT would choose, or None where it would do more than Bridge's adapters do."""
        if self.config.oumi.lora_init_weights != LoraWeightInitialization.DEFAULT:
            return None
        with torch.device("meta"):
            model = self.with_peft(copy.deepcopy(skeleton))
        names = [name for name, module in inner_model(model).named_modules() if isinstance(module, BaseTunerLayer)]
        return names if is_plain_lora(model) else None

    def planned_adapters(self, modules: list[str] | None) -> AdapterPlan | None:
        plan = plan_adapters(self.config.lora, self.source.renaming)
        return replace(plan, targets=modules) if plan and modules else plan

    def encoder(self) -> OumiEncoder:
        config, tokenizer = self.config, self.source.tokenizer
        vocab_size = self.source.config.get_text_config().vocab_size
        collator = marker_collator(config.data.train, tokenizer) if config.data.train else None
        plain = OumiEncoder(tokenizer, config.data, vocab_size, self.trains_on_pairs, self.media)
        return plain.changed(collator=collator, max_prompt_length=config.oumi.max_prompt_length)

    def opened(self, name: str) -> tuple[DatasetSplitParams, list[Opened]] | None:
        split = getattr(self.config.data, name)
        if split is None or not split.datasets:
            return None
        sources = open_split(split, self.source.tokenizer, self.config.data.max_bad_rows)
        return split, find_replies(sources, self.config.data.train or split, self.source.tokenizer)

    def _mixed(self, enforce_budget: bool) -> MixedDataset:
        dataset, seed = MixedDataset(self.encoder(), enforce_budget), self.config.oumi.data_seed
        for name, order_seed in {"train": seed if self.config.data.shuffle else None, "validation": None}.items():
            if found := self.opened(name):
                setattr(
                    dataset, name, dataset.mix(*found, seed if found[0].seed is None else found[0].seed, order_seed)
                )
            elif name == "train":
                raise ConfigError("data.train is not set. A run that a script began is continued by that script.")
        return dataset

    @cached_property
    def dataset(self) -> MixedDataset:
        return self._mixed(enforce_budget=True)

    def own_notices(self, dataset: MixedDataset) -> list[str]:
        notices, plan = [*getattr(self.source, "notices", ()), *dataset.prompt_notices()], self.adapters
        asked = [name for name in self.config.lora.targets or () if name != "all-linear"]
        if plan and plan.targets and (idle := [t for t in asked if not any(plan.matches(t, m) for m in plan.targets)]):
            notices.append(f"peft.lora_target_modules: no layer is adapted for {', '.join(idle)}")
        return notices

    def prepare(self) -> list[str]:
        notices = super().prepare()
        return [*settle(self.config, self.rows_per_epoch), *self.own_notices(self.dataset), *notices]

    def describe_data(self, data_ranks: int, samples: int) -> report.DataReport:
        described = self._describe(dataset := self._mixed(enforce_budget=False), data_ranks, samples)
        described.notices[:0] = [*self.config.oumi.notices, *self.own_notices(dataset)]
        return described

    def _base_identity(self) -> dict[str, Any]:
        return super()._base_identity() | {"model.model_kwargs": repr(sorted(self.config.oumi.model_kwargs.items()))}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"model.freeze_layers": sorted(self.config.oumi.freeze_layers)}

    def callbacks(self) -> list[Callback]:
        return [*super().callbacks(), *run_callbacks(self.config, self.predictions)]

    def further_inputs(self, sequence: Sequence, model: Any) -> dict[str, Tensor]:
        return {}

    def predictions(self, state: GlobalState) -> Iterator[tuple[Tensor, Tensor]]:
        """The logits and labels of each validation row, from a model that runs in transformers."""
        assert self.dataset.validation is not None
        model, rows = state.model[0].module.model.eval(), self.dataset.validation.take(0, len(self.dataset.validation))
        for sequence in (rows[place].sequences[0] for place in range(len(rows))):
            row = as_token_row(sequence, is_masked=True)
            tokens, labels = (torch.from_numpy(row[name])[None].to(model.device) for name in ("input_ids", "labels"))
            yield model(input_ids=tokens, use_cache=False, **self.further_inputs(sequence, model)).logits, labels

    def write_shards(self, output: Path, rows_per_shard: int | None, changed: Collection[str]) -> NoReturn:
        refuse_shards()

    def save_base(self, folder: Path) -> None:
        dtype = hardware.dtype_of(hardware.precision(self.config))
        self.save_assets(folder)
        self.source.load_in_transformers(dtype, self.config.train.seed).save_pretrained(folder)
