"""The `oumi-custom` task: any module that returns a loss, on whatever batches its collator makes.

Nothing is known of the model or the rows, so this is the plain recipe: padded batches of a fixed number of rows.
It still has data parallelism, the distributed optimizer and exact resuming.
"""

from __future__ import annotations

import hashlib
import math
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from transformers import default_data_collator

from bridge.assembly.task import ModelTask
from bridge.builders.collators import TextCollatorWithPadding, build_collator_from_config
from bridge.builders.configs import DataParams, DatasetSplit, DatasetSplitParams, TrainingConfig, TrainingParams
from bridge.builders.data.building import build_split
from bridge.builders.data.encoding import Collator
from bridge.builders.engine import held
from bridge.builders.engine.calling import ComputeLoss, call_model
from bridge.builders.engine.collated_spec import CollatedSpec, refuse_for_custom_model
from bridge.builders.engine.config import OumiConfig
from bridge.builders.engine.extras import refuse_shards, run_callbacks, settle
from bridge.builders.errors import DatasetError, OumiConfigError
from bridge.builders.models import build_model, save_custom_model
from bridge.builders.processing import IGNORE_INDEX, build_tokenizer
from bridge.data.order import Integers, cycle
from bridge.errors import CheckpointError
from bridge.nn.pieces import Layout
from bridge.nn.seeding import seeded
from bridge.nn.sharded import run_inside
from bridge.training.config import ParallelConfig, Precision
from bridge.training.runtime import hardware
from bridge.training.sampling import Request
from bridge.training.task import Batch, LossFunction, summed_loss_function

if TYPE_CHECKING:
    from bridge.builders.engine.live_model import LiveWeights
    from bridge.training.callbacks import Callback
    from bridge.training.checkpoint.reader import Checkpoint
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState

_FINGERPRINTED_ROWS = 16


@dataclass
class CollatedData:
    train: Any
    validation: Any
    collator: Collator | None
    tokenizer: Any
    rows_per_pass: int
    ignore_index: int = IGNORE_INDEX
    compute_loss: ComputeLoss | None = None


@dataclass
class CollatedBatch:
    inputs: dict[str, Any]
    tokens: int
    labels: int
    """What its mean loss is weighted by: 0 for the stand-in of a rank that has no rows left."""
    labels_of_step: int = 0
    """Over all micro-batches and ranks."""


def _places_in_order(dataset: Any, size: int) -> list[Integers]:
    count = 0 if dataset is None else len(dataset)
    return [np.arange(start, min(start + size, count)) for start in range(0, count, size)]


def _take_buffers(model: nn.Module, state: dict[str, Any] | None) -> None:
    for name, values in state["buffers"].items() if state else ():
        buffer = model.get_buffer(name)
        buffer.data = buffer.new_tensor(values)


class CollatedTask(ModelTask):
    config: OumiConfig
    trained_copy: Any = None

    @cached_property
    def model(self) -> Any:
        """A script sets this and `parts`. An export needs this alone, so it runs no code that the data names."""
        config = self.config
        if config.oumi.from_script:
            raise CheckpointError("This run trained a script's model. Use the folder that trainer.save_model wrote.")
        if config.lora.enabled:
            raise OumiConfigError("A custom model takes no adapter from a config file. Add one in a script.")
        with seeded(config.train.seed):
            return build_model(config.model_params())

    @cached_property
    def parts(self) -> CollatedData:
        config = self.config
        params = self.config.model_params()
        splits = {name: getattr(config.data, name) or DatasetSplitParams() for name in ("train", "validation")}
        params.model_max_length = config.data.max_length if splits["train"].collator_name else None
        oumi = TrainingConfig(DataParams(**splits), params, TrainingParams(data_seed=config.oumi.data_seed))
        tokenizer = build_tokenizer(params) if params.tokenizer_name else None
        sets = [
            build_split(oumi, tokenizer, DatasetSplit(n), None, config.data) if s.datasets else None
            for n, s in splits.items()
        ]
        train, validation = (rows if rows is None or hasattr(rows, "__len__") else list(rows) for rows in sets)
        collator = build_collator_from_config(oumi, tokenizer)
        return CollatedData(train, validation, collator, tokenizer, config.oumi.rows_per_pass)

    @property
    def rows_per_epoch(self) -> int:
        return len(self.parts.train)

    @cached_property
    def spec(self) -> CollatedSpec:
        return CollatedSpec(self.model)

    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        is_split = parallel.ranks_per_replica * parallel.expert > 1
        return "a model that runs as it is has data parallelism alone" if is_split else None

    def prepare(self) -> list[str]:
        notices = super().prepare()
        if not self.rows_per_epoch:
            raise DatasetError("The training data set has no rows.")
        kind = type(held.inner_model(self.model)).__name__
        rows = self.parts.rows_per_pass
        notices += settle(self.config, self.rows_per_epoch)
        return [*notices, f"{kind} is trained as it is, {rows} collated rows a pass"]

    def _base_identity(self) -> dict[str, Any]:
        return {"model.source": held.fingerprint_of(self.model, held.drawn_parameters(self.model))}

    def identity(self) -> dict[str, Any]:
        rows = self.parts.train
        digest = hashlib.sha256(f"{len(rows)}/{self.config.oumi.data_seed}".encode())
        known = getattr(rows, "fingerprint", None)
        if known:
            digest.update(known.encode())
        else:  # a row may be augmented at random, so only whole numbers such as tokens and labels are read
            for place in np.linspace(0, len(rows) - 1, _FINGERPRINTED_ROWS).astype(int).reshape(-1, 1):
                tensors = [t for t in self._collated(rows, place).inputs.values() if isinstance(t, Tensor)]
                digest.update(repr([t.tolist() for t in tensors if not t.is_floating_point() and t.ndim < 3]).encode())
        return self._base_identity() | {
            "data.train": f"sha256:{digest.hexdigest()}",
            "data.shuffle": self.config.data.shuffle,
        }

    def build_model(self, runtime: Runtime) -> tuple[nn.Module, Layout]:
        held.share_parameters(held.drawn_parameters(self.model), runtime)
        wrapped, layout = super().build_model(runtime)
        self.trained_copy = wrapped.model
        stored = self.model.state_dict()
        self._starting_buffers = {name: b.clone() for name, b in self.model.named_buffers() if name in stored}
        return wrapped, layout

    def _collated(self, dataset: Any, places: Integers) -> CollatedBatch:
        rows = [dataset[place] for place in places.tolist()]
        parts = self.parts
        can_pad = parts.tokenizer is not None and isinstance(rows[0], Mapping) and "input_ids" in rows[0]
        collator = parts.collator or (TextCollatorWithPadding(parts.tokenizer) if can_pad else default_data_collator)
        inputs = dict(collator(rows))
        is_classifier = "Classification" in type(held.inner_model(self.model)).__name__
        if "input_ids" not in inputs or (is_classifier and "labels" not in inputs):
            return CollatedBatch(inputs, len(rows), len(rows))
        mask = inputs.get("attention_mask")
        real = (
            mask != 0 if mask is not None and mask.ndim == 2 else torch.ones_like(inputs["input_ids"], dtype=torch.bool)
        )
        labels = inputs.setdefault("labels", inputs["input_ids"].masked_fill(~real, IGNORE_INDEX))
        if labels.ndim < 2:
            return CollatedBatch(inputs, int(real.sum()), len(rows))
        inputs["labels"] = labels = labels.masked_fill(labels == parts.ignore_index, IGNORE_INDEX)
        settings = getattr(self.model, "config", None)
        is_causal = hasattr(self.model, "generate") and not getattr(settings, "is_encoder_decoder", False)
        return CollatedBatch(inputs, int(real.sum()), int((labels[:, int(is_causal) :] != IGNORE_INDEX).sum()))

    def _batch(self, dataset: Any, places: Integers, runtime: Runtime) -> Batch:
        """The totals wait for `before_pass`, since this thread may not talk to other ranks."""
        passes = math.ceil(len(places) / (self.parts.rows_per_pass * runtime.size))
        shares = np.array_split(places, passes * runtime.size)[runtime.rank :: runtime.size]
        micro_batches = [
            self._collated(dataset, share)
            if len(share)
            else CollatedBatch(self._collated(dataset, places[:1]).inputs, 0, 0)
            for share in shares
        ]
        return Batch(micro_batches, 0, 0, 0.0, [[f"row {place + 1}" for place in share] for share in shares])

    def batch(self, step: int, runtime: Runtime) -> Batch:
        size = self.config.train.batch_size
        key = str(self.config.oumi.data_seed) if self.config.data.shuffle else None
        places = cycle(np.arange((step - 1) * size, step * size), self.rows_per_epoch, key)
        return self._batch(self.parts.train, places, runtime)

    def batches_in_order(self, dataset: Any, size: int) -> Iterator[CollatedBatch]:
        """All rows, on this rank alone."""
        return (self._collated(dataset, places) for places in _places_in_order(dataset, size))

    def validation_batches(self, runtime: Runtime) -> Iterator[Batch]:
        places = _places_in_order(self.parts.validation, self.parts.rows_per_pass * runtime.size)
        return (self._batch(self.parts.validation, own, runtime) for own in places)

    def before_pass(self, state: GlobalState, batch: Batch) -> None:
        counts = state.runtime.gather([(micro.tokens, micro.labels) for micro in batch.micro_batches])
        batch.tokens, batch.label_tokens = np.array(counts).sum((0, 1)).tolist()
        batch.flops = 6.0 * self.parameter_count * batch.tokens
        for micro in batch.micro_batches:
            micro.labels_of_step = batch.label_tokens

    def forward_step(
        self, state: GlobalState, data_iterator: Iterator[CollatedBatch], model: nn.Module
    ) -> tuple[Tensor, LossFunction]:
        micro = next(data_iterator)
        loss, _ = model(micro.inputs, self.parts.compute_loss, max(micro.labels_of_step, 1))
        count = torch.full((), micro.labels, dtype=torch.int32, device=state.runtime.device)
        if not micro.labels:
            loss_sum = loss.float().nan_to_num() * 0  # the mean over no label is NaN, and has no gradient
        elif self.parts.compute_loss:
            loss_sum = loss.float() * micro.labels_of_step  # it has divided by them, as the loop is about to
        else:
            loss_sum = loss.float() * micro.labels
        return loss_sum, partial(summed_loss_function, count)

    def predictions(self, state: GlobalState) -> Iterator[tuple[Tensor, Tensor]]:
        model = state.model[0].module.eval()
        for batch in self.batches_in_order(self.parts.validation, self.parts.rows_per_pass):
            inputs = batch.inputs
            call = partial(call_model, model.model, inputs, self.parts.compute_loss, batch.labels)
            logits = run_inside(model, call).logits
            if logits is None or "labels" not in inputs:
                raise OumiConfigError("A metrics function needs labels in each batch, and logits from the model.")
            yield logits, inputs["labels"].to(logits.device)

    def callbacks(self) -> list[Callback]:
        return run_callbacks(self.config, self.predictions)

    def data_state(self, step: int) -> dict[str, Any] | None:
        """The buffers that training has changed, such as running statistics."""
        starting = self._starting_buffers
        changed = {
            name: buffer.tolist()
            for name, buffer in self.trained_copy.named_buffers()
            if name in starting and not torch.equal(buffer, starting[name].to(buffer))
        }
        return {"buffers": changed} if changed else None

    def resume_data(self, step: int, state: dict[str, Any]) -> None:
        _take_buffers(self.trained_copy, state)

    def take(self, checkpoint: Checkpoint | LiveWeights) -> None:
        held.take_parameters(self.model, checkpoint)
        _take_buffers(self.model, checkpoint.data_state)

    def save_assets(self, folder: Path) -> None:
        if self.parts.tokenizer is not None:
            self.parts.tokenizer.save_pretrained(folder)

    def export(
        self, checkpoint: Checkpoint, assets: Path, output: Path, *, adapter: bool, precision: Precision
    ) -> None:
        checkpoint.require_same(self._base_identity(), "What was not trained is exported from the source.")
        self.take(checkpoint)
        shutil.copytree(assets, output, dirs_exist_ok=True)
        save_custom_model(held.copy_to_train(self.model, hardware.dtype_of(precision)), output)

    def reference_loss(self, model: Path | None, step: int) -> float | None:
        return None

    def write_shards(self, output: Path, rows_per_shard: int | None, changed: Collection[str]) -> NoReturn:
        refuse_shards()

    def generate(self, model: Path | None, requests: list[Request]) -> list[str]:
        refuse_for_custom_model("generate")

    def describe_data(self, data_ranks: int, samples: int) -> NoReturn:
        refuse_for_custom_model("check")
