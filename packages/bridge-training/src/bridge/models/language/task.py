"""Next-token prediction on chats or documents.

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
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from bridge.assembly.adapters import AdapterPlan, plan_adapters
from bridge.assembly.spec import ModelSpec
from bridge.assembly.task import ModelTask
from bridge.data import report
from bridge.data.chat.sources import chat_template_source
from bridge.data.dataset import Dataset, Rows
from bridge.data.encoder import Encoder, Sequence
from bridge.data.index import Index, Sample
from bridge.data.packing import plan_packs
from bridge.errors import ConfigError
from bridge.models.language import exporting, inference, splitting
from bridge.models.language.config_files import write_config
from bridge.models.language.mapped import MappedSpec
from bridge.models.language.source import GENERATION_FILE, ModelSource
from bridge.models.language.spec import DecoderSpec
from bridge.models.language.vocabulary import vocabulary_modules
from bridge.training import earlier_run
from bridge.training.config import ParallelConfig, Precision
from bridge.training.runtime import hardware
from bridge.training.sampling import Request
from bridge.training.task import Batch, LossFunction, summed_loss_function

if TYPE_CHECKING:
    from bridge.models.language.pack import Pack
    from bridge.training.checkpoint.reader import Checkpoint
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState

BALANCE_LOSS = "load_balancing_loss"
_FP8_TOKEN_MULTIPLE = 128
_VALIDATION_ROWS_PER_RANK = 64
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def describe_decoder(source: ModelSource, adapters: AdapterPlan | None) -> DecoderSpec:
    if source.family:
        return MappedSpec(source, adapters)
    from bridge.models.language.as_is.spec import AsIsSpec

    return AsIsSpec(source, adapters)


class LanguageTask(ModelTask):
    trains_on_pairs = False
    source_class = ModelSource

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
        return Dataset(self._encoder(self.source), self.config.train.seed)

    def _encoder(self, source: ModelSource) -> Encoder:
        vocab_size = source.config.get_text_config().vocab_size
        return Encoder(source.tokenizer, self.config.data, vocab_size, self.trains_on_pairs)

    @property
    def rows_per_epoch(self) -> int:
        return len(self.dataset.train)

    @cached_property
    def reported(self) -> tuple[str, ...]:
        return (BALANCE_LOSS,) if self.decoder.balances_experts else ()

    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        return splitting.layout_problem(self.source.architecture, parallel)

    def check_settings(self) -> list[str]:
        notices = super().check_settings()
        if self.adapters and self.decoder.architecture.moe:
            notices.append("LoRA adapts no routed expert and no router; they stay as they are")
        if self.adapters and self.config.model.add_tokens:
            notices.append("for model.add_tokens, the embedding and the head are trained in full beside the adapters")
        return notices

    def prepare(self) -> list[str]:
        has_engine = importlib.util.find_spec("transformer_engine") and torch.cuda.is_available()
        if self.config.model.backend == "te" and not has_engine:
            raise ConfigError(
                "model.backend=te needs a CUDA GPU and Transformer Engine: pip install 'bridge-training[te]'"
            )
        self.config.data.template_date = earlier_run.template_date(self.config)
        notices = super().prepare() + self.dataset.notices() + self._position_notices(self.dataset)
        self.config.data.template_date = self.dataset.encoder.date  # the run's folder records it
        _ = self.source.fingerprint  # downloads and checks the weights
        return notices

    def _position_notices(self, dataset: Dataset) -> list[str]:
        config = self.source.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or math.inf
        longest = max(
            int(np.maximum(i.column("first"), i.column("length") - i.column("first")).max()) for _, i in dataset.indexes
        )
        if longest <= limit:
            return []
        if self.source.family is None and not getattr(config, "rope_parameters", None):
            raise ConfigError(
                f"A row has {longest:,} tokens, but the model has {limit:,} positions. Set data.max_length={limit}."
            )
        return [f"the longest row has {longest:,} tokens, beyond the {limit:,} positions that the model was made for"]

    def identity(self) -> dict[str, Any]:
        data = {"data.shuffle": self.config.data.shuffle, "data.train": f"sha256:{self.dataset.train.fingerprint}"}
        data |= earlier_run.RULES
        kind: dict[str, Any] = {"model.backend": "megatron" if self.source.family else "transformers"}
        kind["model.add_tokens"] = self.config.model.add_tokens
        return (
            self._base_identity() | kind | data | (self.adapters.identity() if self.adapters else {"lora.rank": None})
        )

    def data_files(self) -> list[Path]:
        return [file for _, index in self.dataset.indexes if isinstance(index, Index) for file in index.files]

    def current_name(self, stored: str) -> str:
        return self.source.whole_model_name(stored)

    def _base_identity(self) -> dict[str, Any]:
        model = self.config.model
        return {"model.init": model.init, "model.layers": model.layers, "model.source": self.source.fingerprint}

    def rows(self, step: int) -> Rows[Sample]:
        size = self.config.train.batch_size
        return self.dataset.train.take((step - 1) * size, size)

    def batch(self, step: int, runtime: Runtime) -> Batch:
        return self._batch(self.rows(step), runtime)

    def validation_batches(self, runtime: Runtime) -> Iterator[Batch]:
        if stream := self.dataset.validation:
            size = _VALIDATION_ROWS_PER_RANK * runtime.groups.dp.size()
            for start in range(0, len(stream), size):
                yield self._batch(stream.take(start, min(size, len(stream) - start)), runtime)

    def weight_of(self, sequence: Sequence) -> float:
        """What a sequence adds to the count that the loss is divided by."""
        return float(sequence.trained.sum())

    def _batch(self, rows: Rows[Sample], runtime: Runtime) -> Batch:
        groups, lengths, labels = runtime.groups, rows.column("length"), int(rows.column("labels").sum())
        capacity = hardware.micro_batch_tokens(self.config) if self.config.data.pack else 0
        packs, origins = [], []
        for places in plan_packs(lengths.tolist(), capacity, groups.dp.size())[groups.dp.rank()]:
            samples = [rows[place] for place in places]
            packs.append(self.micro_batch(samples, runtime))
            origins.append([sample.origin for sample in samples])
        return Batch(packs, int(lengths.sum()), labels, self.flops(rows), origins)

    @property
    def token_multiple(self) -> int:
        """What a pack's length must divide by."""
        parallel = self.config.parallel
        return parallel.tensor * parallel.context * (_FP8_TOKEN_MULTIPLE if self.config.model.fp8 else 1)

    def micro_batch(self, samples: list[Sample], runtime: Runtime) -> Any:
        from bridge.models.language.pack import collate

        sequences, context = [sequence for sample in samples for sequence in sample.sequences], runtime.groups.cp
        weights = list(map(self.weight_of, sequences))
        return collate(sequences, weights, self.token_multiple, context.rank(), context.size())

    def flops(self, rows: Rows[Sample]) -> float:
        first = rows.column("first")
        sequences = np.concatenate([first, rows.column("length") - first])
        return self.decoder.flops(sequences, int(rows.column("labels").sum()))

    def forward_step(
        self, state: GlobalState, data_iterator: Iterator[Pack], model: nn.Module
    ) -> tuple[Tensor, LossFunction]:
        pack = next(data_iterator).to(state.runtime.device)
        output = model(pack)
        self.report_balance(state, pack)
        count = torch.full((), len(pack.labels), dtype=torch.int32, device=state.runtime.device)
        return output, partial(summed_loss_function, count)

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
        return [inference.reply(loaded, source.tokenizer, encoder, request) for request in requests]

    def reference_loss(self, model: Path | None, step: int) -> float | None:
        if model is None and (self.config.model.init == "random" or self.config.lora.adapter):
            return None
        rows = self.rows(step)
        return float(self.sequence_losses(model, rows).sum() / rows.column("labels").sum())

    def sequence_losses(self, model: Path | None, rows: Rows[Sample]) -> Tensor:
        _, loaded = self._in_transformers(model, torch.float32)
        return torch.stack([inference.sequence_loss(loaded, s) for n in range(len(rows)) for s in rows[n].sequences])

    def describe_data(self, data_ranks: int, samples: int) -> report.DataReport:
        dataset = Dataset(self._encoder(self.source), self.config.train.seed, enforce_budget=False)
        return self._describe(dataset, data_ranks, samples)

    def _describe(self, dataset: Dataset, data_ranks: int, samples: int) -> report.DataReport:
        decode = partial(self.source.tokenizer.decode, clean_up_tokenization_spaces=False)
        capacity = hardware.micro_batch_tokens(self.config)
        described = report.describe(dataset, self.config.train.batch_size, capacity, data_ranks, samples, decode)
        described.notices += self._position_notices(dataset)
        return described
