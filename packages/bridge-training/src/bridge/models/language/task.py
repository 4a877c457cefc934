"""A language model, its rows, and the objective by which it learns from them.

Modules that need megatron-core are imported where they are used: it takes seconds to load, and
checking a config or its data should not wait for that.
"""

from __future__ import annotations

import copy
import importlib.util
import json
import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from bridge.assembly.adapters import AdapterPlan, plan_adapters
from bridge.assembly.spec import ModelSpec
from bridge.assembly.task import ModelTask
from bridge.data import report
from bridge.data.chat.sources import chat_template_source
from bridge.data.dataset import Dataset, Rows
from bridge.data.encoder import Encoder
from bridge.data.index import Index, Sample
from bridge.data.stream.encoding import StreamedSample
from bridge.data.stream.feed import Feed
from bridge.data.stream.sampling import SampledSplits, as_sample_report
from bridge.data.stream.tokens import StreamedDataset
from bridge.data.uses import RowUse
from bridge.errors import ConfigError
from bridge.models.language import evaluating, exporting, inference, splitting
from bridge.models.language.answering import refuse_unscorable, require_scorable
from bridge.models.language.architecture import MAMBA
from bridge.models.language.config_files import write_config
from bridge.models.language.generation.cache_size import cache_bytes
from bridge.models.language.generation.requests import Generator
from bridge.models.language.mapped import MappedSpec
from bridge.models.language.objectives.base import Objective
from bridge.models.language.objectives.choosing import OBJECTIVES, require_used_settings
from bridge.models.language.source import GENERATION_FILE, ModelSource
from bridge.models.language.spec import DecoderSpec
from bridge.models.language.vocabulary import vocabulary_modules
from bridge.nn.pieces import Layout
from bridge.scores import Scorer, load_metrics
from bridge.training import earlier_run
from bridge.training.config import ParallelConfig, Precision
from bridge.training.earlier_run import GIVEN_LOSS, GIVEN_REWARDS
from bridge.training.objective_config import ObjectiveName
from bridge.training.runtime import hardware
from bridge.training.sampling import Request, RowResult, Sampling
from bridge.training.task import Batch, LossFunction, create_task

if TYPE_CHECKING:
    from bridge.models.language.generation.live import LiveGenerator
    from bridge.models.language.pack import Pack
    from bridge.training.checkpoint.reader import Checkpoint
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState

BALANCE_LOSS = "load_balancing_loss"
_FP8_TOKEN_MULTIPLE = 128
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def describe_decoder(source: ModelSource, adapters: AdapterPlan | None) -> DecoderSpec:
    if source.family:
        return MappedSpec(source, adapters)
    from bridge.models.language.as_is.spec import AsIsSpec

    return AsIsSpec(source, adapters)


class LanguageTask(ModelTask):
    writes_text = True
    can_stream = True
    default_objective: ClassVar[ObjectiveName] = "sft"
    source_class = ModelSource
    _generator: LiveGenerator | None = None

    @property
    def objective_name(self) -> ObjectiveName:
        return self.config.objective or self.default_objective

    @cached_property
    def objective(self) -> Objective:
        return OBJECTIVES[self.objective_name](self)

    @property
    def trains_on_pairs(self) -> bool:
        return self.objective.row_kind == "pairs"

    @cached_property
    def scorers(self) -> list[Scorer]:
        """What scores the model's replies to the validation rows."""
        return [*self.objective.rewards, *load_metrics(self.given_metrics or self.config.eval.metrics)]

    @property
    def row_use(self) -> RowUse:
        if self.answers_prompts:
            return RowUse("prompts")
        if self.only_answers:
            return RowUse("replies", takes_chosen=True)
        return RowUse(self.objective.row_kind, is_scored=bool(self.scorers or self.objective.max_new_tokens))

    @cached_property
    def source(self) -> ModelSource:
        return self.source_class(self.config.model)

    @cached_property
    def adapters(self) -> AdapterPlan | None:
        whole_modules = self._whole_modules(self.source)
        plan = plan_adapters(self.config.lora, self.source.renaming, whole_modules)
        if plan is None:
            return None
        return replace(plan, whole_modules=whole_modules).with_stored_names(self.source.whole_model_name)

    @property
    def has_starting_adapter(self) -> bool:
        """Whether the adapters change the model before the first step."""
        return self.config.lora.adapter is not None

    def _whole_modules(self, source: ModelSource) -> tuple[str, ...]:
        """What is trained in full beside adapters: no adapter reaches a new token's rows."""
        return vocabulary_modules(source.skeleton) if self.config.model.add_tokens else ()

    @cached_property
    def decoder(self) -> DecoderSpec:
        return describe_decoder(self.source, self.adapters)

    @property
    def spec(self) -> ModelSpec:
        return self.decoder

    @cached_property
    def dataset(self) -> Dataset:
        """For a stream, its `train` is only a sample."""
        return self._open_data(enforce_budget=True)

    def _open_data(self, enforce_budget: bool) -> Dataset:
        if self.is_streamed:
            encoder = self.encoder_in_use
            check = partial(refuse_unscorable, self.objective.rewards, encoder)
            return StreamedDataset(encoder, self.order_seed, enforce_budget, self.learned_positions, check)
        return Dataset(self.encoder_in_use, self.order_seed, enforce_budget)

    @cached_property
    def feed(self) -> Feed[list[StreamedSample[Sample]]] | None:
        return self._sampled.feed(self.order_seed, self.config.train.batch_size) if self.is_streamed else None

    @property
    def order_seed(self) -> int:
        return self.config.train.seed

    @property
    def _sampled(self) -> SampledSplits[Sample, Sample]:
        assert isinstance(self.dataset, SampledSplits)
        return self.dataset

    @cached_property
    def encoder_in_use(self) -> Encoder:
        self.config.data.template_date = earlier_run.template_date(self.config)
        return self._encoder(self.source).for_use(self.row_use)

    def _encoder(self, source: ModelSource) -> Encoder:
        vocab_size = source.config.get_text_config().vocab_size
        return Encoder(source.tokenizer, self.config.data, vocab_size, self.trains_on_pairs)

    @property
    def rows_per_epoch(self) -> int:
        return self.steps * self.config.train.batch_size if self.is_streamed else len(self.dataset.train)

    @cached_property
    def reported(self) -> tuple[str, ...]:
        balance = (BALANCE_LOSS,) if self.decoder.balances_experts else ()
        return (*balance, *self.objective.reported)

    @property
    def model_copies(self) -> int:
        return self.objective.model_copies

    def estimate_memory(self, ranks: int, pack_tokens: int) -> dict[str, int]:
        new_tokens = self.objective.max_new_tokens
        if new_tokens:  # the packs that `bridge check` saw hold prompts alone
            pack_tokens = max(hardware.micro_batch_tokens(self.config), pack_tokens + new_tokens)
        memory = super().estimate_memory(ranks, pack_tokens) | self.objective.further_memory(ranks, pack_tokens)
        if new_tokens or self.scorers:
            # The cache is freed before the activations are made, so only what it needs beyond them counts.
            cache = cache_bytes(self.decoder.architecture, self.config)
            memory["generation"] = max(cache - memory["activations"], 0)
        return memory

    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        return splitting.layout_problem(self.source.architecture, parallel)

    def check_settings(self) -> list[str]:
        require_used_settings(self)
        notices = self.objective.check() + super().check_settings()
        if self.adapters and self.config.model.add_tokens:
            notices.append("for model.add_tokens, the embedding and the head are trained in full beside the adapters")
        return notices

    def prepare(self) -> list[str]:
        has_engine = importlib.util.find_spec("transformer_engine") and torch.cuda.is_available()
        if self.config.model.backend == "te" and not has_engine:
            raise ConfigError(
                "model.backend=te needs a CUDA GPU and Transformer Engine: pip install 'bridge-training[te]'"
            )
        notices = super().prepare() + self.dataset.notices() + self._position_notices(self.dataset)
        require_scorable(self, self.dataset)
        self.config.data.template_date = self.dataset.encoder.date  # the run's folder records it
        _ = self.source.fingerprint  # downloads and checks the weights
        return notices

    @property
    def learned_positions(self) -> int | None:
        """The longest row that the model can take at all, if it has a table of positions."""
        config = self.source.config.get_text_config()
        has_table = self.source.family is None and not getattr(config, "rope_parameters", None)
        return getattr(config, "max_position_embeddings", None) or None if has_table else None

    def _position_notices(self, dataset: Dataset) -> list[str]:
        limit = getattr(self.source.config.get_text_config(), "max_position_embeddings", None) or math.inf
        longest = max(
            int(np.maximum(i.column("first"), i.column("length") - i.column("first")).max()) for _, i in dataset.indexes
        )
        if longest <= limit:
            return []
        if self.learned_positions is not None:
            raise ConfigError(
                f"A row has {longest:,} tokens, but the model has {limit:,} positions. Set data.max_length={limit}."
            )
        return [f"the longest row has {longest:,} tokens, beyond the {limit:,} positions that the model was made for"]

    def identity(self) -> dict[str, Any]:
        data = {"data.shuffle": self.config.data.shuffle, "data.train": f"sha256:{self.dataset.train.fingerprint}"}
        data |= earlier_run.RULES
        if self.is_streamed:
            data |= self._sampled.identity
        kind: dict[str, Any] = {"model.backend": "megatron" if self.source.family else "transformers"}
        kind["model.add_tokens"] = self.config.model.add_tokens
        kind["objective"] = None if self.objective_name == self.default_objective else self.objective_name
        kind |= self.objective.identity() | self._given_functions()
        return (
            self._base_identity() | kind | data | (self.adapters.identity() if self.adapters else {"lora.rank": None})
        )

    def _given_functions(self) -> dict[str, Any]:
        """The run's config does not hold these, so a run that was resumed from it would silently lose them."""

        def name_of(function: Any) -> str:
            return function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)

        loss = name_of(self.given_loss) if self.given_loss else None
        return {GIVEN_LOSS: loss, GIVEN_REWARDS: list(map(name_of, self.given_rewards)) or None}

    def earlier_data_identity(self) -> str | None:
        return None if self.config.data.stream else f"sha256:{self.dataset.train.earlier_fingerprint()}"

    def data_files(self) -> list[Path]:
        return [file for _, index in self.dataset.indexes if isinstance(index, Index) for file in index.files]

    def current_name(self, stored: str) -> str:
        return self.source.whole_model_name(stored)

    def _base_identity(self) -> dict[str, Any]:
        model = self.config.model
        return {"model.init": model.init, "model.layers": model.layers, "model.source": self.source.fingerprint}

    def rows(self, step: int) -> Rows[Sample]:
        if self.feed:
            return self._sampled.rows(self.feed.step(step))
        size = self.config.train.batch_size
        return self.dataset.train.take((step - 1) * size, size)

    def batch(self, step: int, runtime: Runtime) -> Batch:
        return self.objective.batch(self.rows(step), step, runtime)

    @property
    def loading(self) -> Literal["next", "pool"]:
        """Text is tokenised already, and one thread collates it far faster than a CPU trains on it."""
        is_light = self.encoder_in_use.media is None and hardware.device_type() == "cpu"
        return "next" if is_light and not self.config.data.workers else "pool"

    def plan_batch(self, step: int) -> tuple[int, list[StreamedSample[Sample]] | None]:
        return step, self.feed.step(step) if self.feed else None

    def load_batch(self, plan: tuple[int, list[StreamedSample[Sample]] | None], runtime: Runtime) -> Batch:
        step, streamed = plan
        if streamed is None:
            return self.batch(step, runtime)
        return self.objective.batch(self._sampled.rows(streamed), step, runtime)

    def validation_batches(self, runtime: Runtime) -> Iterator[Batch]:
        stream = self.dataset.validation
        if stream and self.objective.has_validation_loss:
            for rows in stream.in_batches(self.objective.validation_rows(runtime)):
                yield self.objective.batch(rows, None, runtime)

    @property
    def token_multiple(self) -> int:
        """What a pack's length must divide by."""
        parallel = self.config.parallel
        return parallel.tensor * parallel.context * (_FP8_TOKEN_MULTIPLE if self.config.model.uses_engine_fp8 else 1)

    @cached_property
    def shares_prompts(self) -> bool:
        """Whether the sequences of a sample may have their prompt computed once. Experts are balanced by sequence."""
        shape = self.source.architecture
        if shape is None or self.encoder_in_use.media:
            return False
        return MAMBA not in shape.pattern and not self.decoder.balances_experts

    def micro_batch(self, samples: list[Sample], runtime: Runtime) -> Any:
        from bridge.models.language.pack import collate, collate_sharing_prompts

        sequences = [sequence for sample in samples for sequence in sample.sequences]
        weights = [self.objective.weight_of(sequence) for sequence in sequences]
        division = self.token_multiple, runtime.groups.cp.rank(), runtime.groups.cp.size()
        if len(sequences) > len(samples) and self.shares_prompts:
            return collate_sharing_prompts([sample.sequences for sample in samples], weights, *division)
        return collate(sequences, weights, *division)

    def flops(self, rows: Rows[Sample]) -> float:
        first = rows.column("first")
        sequences = np.concatenate([first, rows.column("length") - first])
        return self.decoder.flops(sequences, int(rows.column("labels").sum()))

    def build_model(self, runtime: Runtime) -> tuple[nn.Module, Layout]:
        model, layout = super().build_model(runtime)
        self.objective.build(model, runtime)
        return model, layout

    def build_reference(self, runtime: Runtime) -> nn.Module:
        """A second copy of the source, without adapters."""
        from bridge.assembly.line import assemble

        return assemble(self.spec.without_adapters(), self.config, runtime)[0]

    def frozen_twin(self, source: str, revision: str | None) -> LanguageTask:
        """The task of another model of this kind, which is only run."""
        model: dict[str, Any] = {
            "source": source,
            "revision": revision,
            "init": "source",
            "layers": None,
            "dropout": False,
        }
        model |= {"add_tokens": [], "quantize": None}
        changes = {
            "model": self.config.model.model_copy(update=model),
            "lora": type(self.config.lora)(),
            "objective": "sft",
        }
        twin = create_task(self.config.model_copy(update=changes))
        assert isinstance(twin, LanguageTask)
        return twin

    def before_pass(self, state: GlobalState, batch: Batch) -> None:
        self.objective.before_pass(state, batch)

    def generator(self, model: nn.Module, runtime: Runtime) -> Generator:
        from bridge.models.language.generation.live import LiveGenerator

        if self._generator is None or self._generator.model is not model:
            self._generator = LiveGenerator(self, model, runtime)
        return self._generator

    @property
    def scores_replies(self) -> bool:
        return bool(self.scorers) and self.dataset.validation is not None

    def validation_scores(self, state: GlobalState) -> dict[str, float]:
        return evaluating.validation_scores(self, state)

    def answer(self, model: nn.Module, runtime: Runtime, sampling: Sampling) -> list[RowResult]:
        if sampling.measures_loss:
            return evaluating.row_losses(self, model, runtime)
        return evaluating.row_replies(self, model, runtime, sampling)

    def forward_step(
        self, state: GlobalState, data_iterator: Iterator[Pack], model: nn.Module
    ) -> tuple[Tensor, LossFunction]:
        pack = next(data_iterator).to(state.runtime.device)
        output = model(replace(pack, head=partial(self.objective.head, pack)))
        self.report_balance(state, pack)
        return output, partial(self.objective.loss, pack, state.runtime)

    def report_balance(self, state: GlobalState, pack: Pack) -> None:
        if BALANCE_LOSS in self.reported:
            # The ranks of one replica each hold a part of the sum, so each reports a part of the count.
            count = pack.segment_weights.sum() / self.config.parallel.ranks_per_replica
            state.report(BALANCE_LOSS, torch.stack([sum(pack.balance_losses.values(), torch.zeros_like(count)), count]))

    def save_assets(self, folder: Path) -> None:
        config = copy.deepcopy(self.source.config)
        config.architectures = [type(self.source.skeleton).__name__]
        write_config(config, self.source.files, folder)
        chats = self.dataset.encoder if self.dataset.has_chats else None
        (folder / GENERATION_FILE).write_text(json.dumps(self.source.generation_settings(chats), indent=2))
        tokenizer = copy.copy(self.source.tokenizer)
        if self.config.data.chat_template or (tokenizer.chat_template is None and self.dataset.has_chats):
            tokenizer.chat_template = chat_template_source(tokenizer, self.config.data)
        tokenizer.save_pretrained(folder)
        if self.source.is_multimodal:
            for path in filter(None, map(self.source.file, _PROCESSOR_FILES)):
                shutil.copyfile(path, folder / path.name)

    def _local_source(self, folder: Path, init: str = "source") -> ModelSource:
        changes = {"source": str(folder), "revision": None, "layers": None, "init": init}
        return self.source_class(self.config.model.model_copy(update=changes))

    def export(
        self, checkpoint: Checkpoint, assets: Path, output: Path, *, adapter: bool, precision: Precision
    ) -> None:
        saved = self._local_source(assets, init="random")
        plan = AdapterPlan.from_identity(checkpoint.identity, self.config.lora.dropout, saved.renaming)
        shutil.copytree(assets, output, dirs_exist_ok=True)
        if saved.is_multimodal:  # earlier releases trained and recorded its class for text alone
            checkpoint.rename(self.current_name)
        if adapter and plan:
            skeleton = (self.source if saved.is_multimodal else saved).skeleton
            plan = replace(plan, whole_modules=self._whole_modules(saved))
            exporting.export_adapter(checkpoint, skeleton, str(self.config.model.source), plan, output)
            return
        if plan:
            checkpoint.require_same(self._base_identity(), "Merging needs the model that the adapter was trained on.")
        has_every_weight = saved.family is not None and plan is None and not saved.family.has_draft_layers(saved.config)
        source = saved if has_every_weight else self.source
        dtype = hardware.dtype_of(precision)
        exporting.export_weights(
            checkpoint, describe_decoder(source, None), plan, dtype, self.config.train.seed, output
        )
        saved.config.architectures = [type(source.skeleton).__name__]
        for config in (saved.config, *(getattr(saved.config, key) for key in saved.config.sub_configs)):
            if config is not None:
                config.dtype = dtype
        write_config(saved.config, saved.files, output)

    def _in_transformers(self, folder: Path | None, dtype: torch.dtype) -> tuple[ModelSource, Any]:
        source = self.source if folder is None else self._local_source(folder)
        return source, source.load_in_transformers(dtype, self.config.train.seed).to(hardware.device_type())

    def generate(self, model: Path | None, requests: list[Request]) -> list[str]:
        source, loaded = self._in_transformers(model, hardware.sampling_dtype())
        # An export carries the template that it was trained with.
        data = self.config.data.model_copy(update={"chat_template": None} if model else {})
        encoder = Encoder(source.tokenizer, data, source.config.get_text_config().vocab_size, pairs=False)
        return inference.replies(loaded, source.tokenizer, encoder, requests)

    def reference_loss(self, model: Path | None, step: int) -> float | None:
        return self.objective.reference_loss(model, step)

    def sequence_losses(self, model: Path | None, rows: Rows[Sample]) -> Tensor:
        _, loaded = self._in_transformers(model, torch.float32)
        return torch.stack([inference.sequence_loss(loaded, s) for n in range(len(rows)) for s in rows[n].sequences])

    def describe_data(self, data_ranks: int, samples: int) -> report.DataReport:
        return self._describe(self._open_data(enforce_budget=False), data_ranks, samples)

    def _describe(self, dataset: Dataset, data_ranks: int, samples: int) -> report.DataReport:
        decode = partial(self.source.tokenizer.decode, clean_up_tokenization_spaces=False)
        capacity = hardware.micro_batch_tokens(self.config)
        described = report.describe(dataset, self.config.train.batch_size, capacity, data_ranks, samples, decode)
        described.notices += self._position_notices(dataset)
        require_scorable(self, dataset)
        return as_sample_report(described) if self.is_streamed else described
