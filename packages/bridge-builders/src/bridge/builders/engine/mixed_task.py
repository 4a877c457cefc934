"""What the text and the vision-language tasks share: Oumi's mixtures, and PEFT's choice of layers to adapt."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from bridge.assembly.adapters import AdapterPlan, plan_adapters
from bridge.builders.adapters import lora_config
from bridge.builders.collators import marker_collator
from bridge.builders.configs import DatasetSplitParams, LoraWeightInitialization, PeftParams, TrainingParams
from bridge.builders.data.encoding import Collator, OumiEncoder, as_token_row
from bridge.builders.data.mixing import MixedDataset, find_replies, open_split
from bridge.builders.data.opening import Opened
from bridge.builders.data.plain_text import TrlRowUse
from bridge.builders.data.streaming import StreamedMixture, stream_obstacle
from bridge.builders.engine.config import OumiConfig, OumiSettings
from bridge.builders.engine.extras import refuse_shards, run_callbacks, settle
from bridge.builders.engine.held import inner_model, is_plain_lora
from bridge.builders.errors import OumiConfigError
from bridge.builders.rewards import build_reward_functions, in_trl_convention
from bridge.data import report
from bridge.data.encoder import MediaExpander, Sequence
from bridge.data.uses import RowUse
from bridge.errors import ConfigError
from bridge.models.language.task import LanguageTask
from bridge.nn.sharded import run_inside
from bridge.training import earlier_run
from bridge.training.runtime import hardware
from bridge.training.task import create_task

if TYPE_CHECKING:
    from bridge.training.callbacks import Callback
    from bridge.training.state import GlobalState


@dataclass(frozen=True)
class Adapted:
    """What PEFT would change in a model, by path."""

    targets: list[str]
    """Linear layers, and stacks of experts."""
    trained_whole: tuple[str, ...]


class MixedTask(LanguageTask):
    config: OumiConfig

    @property
    def media(self) -> MediaExpander | None:
        return None

    def with_peft(self, model: Any, params: PeftParams | None = None) -> peft.PeftModel:
        settings = lora_config(params or self.config.peft_params())
        settings.use_dora = self.config.lora.dora
        try:
            adapted: Any = peft.get_peft_model(model, settings)
        except ValueError as error:
            raise OumiConfigError(f"peft.lora_target_modules: {' '.join(str(error).split())[:400]}") from None
        return adapted

    def adapted_modules(self, skeleton: Any) -> Adapted | None:
        """Those that PEFT would choose, or None where it would do more than Bridge's adapters do."""
        params = self.config.peft_params()
        if params.lora_init_weights != LoraWeightInitialization.DEFAULT:
            return None
        if self.config.oumi.rules < 2 and (params.lora_modules_to_save or params.lora_target_parameters):
            return None

        def peft_modules(**changes: Any) -> tuple[peft.PeftModel, dict[str, Any]]:
            with torch.device("meta"):
                model = self.with_peft(copy.deepcopy(skeleton), replace(params, lora_target_parameters=None, **changes))
            return model, dict(inner_model(model).named_modules())

        model, modules = peft_modules(lora_modules_to_save=None)
        if not is_plain_lora(model):
            return None
        if params.lora_modules_to_save:
            _, modules = peft_modules()
        layers = [name for name, module in modules.items() if isinstance(module, BaseTunerLayer)]
        trained_whole = tuple(name for name, module in modules.items() if isinstance(module, ModulesToSaveWrapper))
        if params.lora_modules_to_save and not trained_whole:
            missing = " and no ".join(params.lora_modules_to_save)
            raise OumiConfigError(f"peft.lora_modules_to_save: the model has no {missing}.")
        return Adapted([*layers, *(params.lora_target_parameters or ())], trained_whole)

    def planned_adapters(self, adapted: Adapted | None) -> AdapterPlan | None:
        plan = plan_adapters(self.config.lora, self.source.renaming)
        if plan is None or adapted is None:
            return plan
        return replace(plan, targets=adapted.targets, train_whole=(*plan.train_whole, *adapted.trained_whole))

    def check_settings(self) -> list[str]:
        config = self.config
        if config.oumi.metrics_function and self.objective_name != "sft":
            raise OumiConfigError(f"training.metrics_function: {self.objective_name} forms no logits. Unset it.")
        # Only a run needs its rewards. An export does not, and may lack the files that register them.
        if config.oumi.reward_functions and not self.given_rewards:
            named = TrainingParams(**config.oumi.model_dump(include={"reward_functions", "reward_function_kwargs"}))
            self.given_rewards = [*map(in_trl_convention, build_reward_functions(named)), *config.grpo.rewards]
        is_left_open = config.dpo.reference is None and config.oumi.rules >= 2
        if self.objective_name == "dpo" and is_left_open and self.has_starting_adapter:
            config.dpo.reference = "adapter"  # as in TRL
        return super().check_settings()

    def teacher_config(self, source: str, revision: str | None) -> OumiConfig:
        """Of what the `oumi` section says about the student, only the tokenizer's padding applies to its teacher."""
        config: Any = super().frozen_twin(source, revision).config
        config.oumi = OumiSettings(tokenizer_pad_token=self.config.oumi.tokenizer_pad_token)
        config.model.backend = None
        return config

    def frozen_twin(self, source: str, revision: str | None) -> LanguageTask:
        twin = create_task(self.teacher_config(source, revision))
        assert isinstance(twin, LanguageTask)
        return twin

    @property
    def row_use(self) -> RowUse:
        use = super().row_use
        follows_trl = self.objective_name in ("kto", "grpo") and not self.answers_prompts
        return TrlRowUse(use.kind, use.is_scored) if follows_trl else use

    def collator(self) -> Collator | None:
        """What decides the labels of each row."""
        split = self.config.data.train
        return marker_collator(split, self.source.tokenizer) if split else None

    def _new_encoder(self) -> OumiEncoder:
        vocab_size = self.source.config.get_text_config().vocab_size
        plain = OumiEncoder(self.source.tokenizer, self.config.data, vocab_size, self.trains_on_pairs, self.media)
        return plain.changed(collator=self.collator(), max_prompt_length=self.config.oumi.max_prompt_length)

    @cached_property
    def encoder_in_use(self) -> OumiEncoder:
        self.config.data.template_date = earlier_run.template_date(self.config)
        return self._new_encoder().for_use(self.row_use)

    def opened(self, name: str) -> tuple[DatasetSplitParams, list[Opened]] | None:
        data = self.config.data
        split = getattr(data, name)
        if split is None or not split.datasets:
            return None
        in_place = name == "train" and self.is_streamed
        obstacle = stream_obstacle(split) if in_place else None
        if obstacle:
            raise OumiConfigError(f"data.stream: {obstacle}. Leave it unset.")
        tokenizer = self.source.tokenizer
        sources = open_split(split, tokenizer, data.max_bad_rows, self.objective_name == "grpo", in_place)
        return split, find_replies(sources, data.train or split, tokenizer)

    @property
    def order_seed(self) -> int:
        return self.config.oumi.data_seed

    def _open_data(self, enforce_budget: bool) -> MixedDataset:
        if self.is_streamed and self.config.oumi.from_script:
            raise OumiConfigError("data.stream: a stream reads files or the Hub, and these rows are a script's own.")
        train = self.opened("train")
        if train is None:
            raise ConfigError("data.train is not set. A run that a script began is continued by that script.")

        def mixed(split: DatasetSplitParams, sources: list[Opened], order_seed: int | None) -> Any:
            return dataset.mix(split, sources, self.order_seed if split.seed is None else split.seed, order_seed)

        dataset: MixedDataset
        if self.is_streamed:
            dataset = StreamedMixture(self.encoder_in_use, *train, enforce_budget, self.learned_positions)
        else:
            dataset = MixedDataset(self.encoder_in_use, enforce_budget)
            dataset.train = mixed(*train, self.order_seed if self.config.data.shuffle else None)
        validation = self.opened("validation")
        dataset.validation = mixed(*validation, None) if validation else None
        return dataset

    @cached_property
    def dataset(self) -> MixedDataset:
        return self._open_data(enforce_budget=True)

    def own_notices(self, dataset: MixedDataset) -> list[str]:
        notices = [*getattr(self.source, "notices", ()), *dataset.prompt_notices()]
        plan = self.adapters
        if plan and plan.targets:
            asked = [name for name in self.config.lora.targets or () if name != "all-linear"]
            idle = [name for name in asked if not any(plan.matches(name, module) for module in plan.targets)]
            if idle:
                notices.append(f"peft.lora_target_modules: no layer is adapted for {', '.join(idle)}")
        return notices

    def prepare(self) -> list[str]:
        notices = super().prepare()
        return [*settle(self.config, self.rows_per_epoch), *self.own_notices(self.dataset), *notices]

    def describe_data(self, data_ranks: int, samples: int) -> report.DataReport:
        dataset = self._open_data(enforce_budget=False)
        described = self._describe(dataset, data_ranks, samples)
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
        wrapper = state.model[0].module
        model = wrapper.model.eval()
        rows = self.dataset.validation.take(0, len(self.dataset.validation))
        for place in range(len(rows)):
            sequence = rows[place].sequences[0]
            row = as_token_row(sequence, is_masked=True)
            tokens = torch.from_numpy(row["input_ids"])[None].to(state.runtime.device)
            labels = torch.from_numpy(row["labels"])[None].to(state.runtime.device)
            call = partial(model, input_ids=tokens, use_cache=False, **self.further_inputs(sequence, model))
            yield run_inside(wrapper, call).logits, labels

    def write_shards(self, output: Path, rows_per_shard: int | None, changed: Collection[str]) -> NoReturn:
        refuse_shards()

    def save_base(self, folder: Path) -> None:
        dtype = hardware.dtype_of(hardware.precision(self.config))
        self.save_assets(folder)
        self.source.load_in_transformers(dtype, self.config.train.seed).save_pretrained(folder)
