"""Next-token prediction and flow matching in one model, on packs of interleaved text and images."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cache, cached_property
from itertools import batched, chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.exporting import trained_tensors, write_adapter
from bridge.assembly.task import ModelTask
from bridge.data.stream.feed import Feed
from bridge.data.stream.sampling import as_sample_report
from bridge.diffusion.autoencoder import ImageAutoencoder
from bridge.errors import ConfigError
from bridge.models.bagel import exporting, steps
from bridge.models.bagel.adapters import plan_lora
from bridge.models.bagel.config import BagelConfig, BagelModelConfig
from bridge.models.bagel.costs import encoder_rates, step_flops
from bridge.models.bagel.data import report
from bridge.models.bagel.data.dataset import BagelDataset
from bridge.models.bagel.data.images import OFFICIAL_SIDES, SIZE_KEYS, sizing
from bridge.models.bagel.data.stream import BagelStream, Packs, validation_packs
from bridge.models.bagel.data.streaming import StreamedGroups
from bridge.models.bagel.generating import BagelGenerator
from bridge.models.bagel.reference import PlainBagel
from bridge.models.bagel.sampling import SamplingOptions
from bridge.models.bagel.source import BagelSource
from bridge.models.bagel.spec import BagelSpec
from bridge.models.bagel.vae import computing_in, encode_slots
from bridge.training.config import ParallelConfig, Precision
from bridge.training.layouts import current_ranks
from bridge.training.runtime import hardware
from bridge.training.sampling import Request
from bridge.training.task import LOSS, Batch, LossFunction

if TYPE_CHECKING:
    from bridge.data.report import DataReport
    from bridge.data.scan import Findings
    from bridge.nn.pieces import Layout
    from bridge.training.callbacks import Callback
    from bridge.training.checkpoint.reader import Checkpoint
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState

CE = "ce_loss"
MSE = "mse_loss"


class BagelTask(ModelTask):
    """Trains BAGEL to understand and to draw. What the engine counts as a row is a whole pack here."""

    config: BagelConfig
    accepts = frozenset({"images", "out"})
    can_stream = True
    keeps_source_dtypes = True
    sampling_options = SamplingOptions

    @cached_property
    def source(self) -> BagelSource:
        return BagelSource(self.config.model, self.config.train.seed)

    @cached_property
    def adapters(self) -> AdapterPlan | None:
        if self.config.lora.enabled and self.source.stored is None:
            raise ConfigError(
                "LoRA would leave a new model's random weights frozen. Start from a BAGEL checkpoint, or train with "
                "model.freeze in its place."
            )
        return plan_lora(self.config.lora, self.source.parameter_shapes)

    @cached_property
    def dataset(self) -> BagelDataset:
        return self._open_data(enforce_budget=True)

    def _open_data(self, enforce_budget: bool) -> BagelDataset:
        kind = StreamedGroups if self.is_streamed else BagelDataset
        return kind(self.config, self.source.architecture, self.source.tokens, enforce_budget)

    @cached_property
    def feed(self) -> Feed[Packs] | None:
        return self.dataset.feed() if isinstance(self.dataset, StreamedGroups) else None

    @cached_property
    def stream(self) -> BagelStream:
        """The packs of an indexed run."""
        return BagelStream(self.dataset)

    @cached_property
    def spec(self) -> BagelSpec:
        return BagelSpec(self.source, self.adapters, self.config.model.freeze)

    @cached_property
    def _flop_rates(self) -> dict[str, float]:
        encoder = encoder_rates(self.source.vae_files.config, self.source.architecture.slot_pixels)
        return {**self.spec.flop_rates(), **encoder}

    @property
    def rows_per_epoch(self) -> int:
        return self.steps * self.config.train.batch_size if self.is_streamed else self.dataset.packs_per_epoch

    @property
    def reported(self) -> tuple[str, ...]:
        return CE, MSE

    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        if parallel.pipeline * parallel.context * parallel.expert > 1:
            return "BAGEL takes data and tensor parallelism only"
        decoder = self.source.architecture.decoder
        vit = self.source.architecture.vit
        sizes = {
            "key-value heads": decoder.num_key_value_heads,
            "channels": decoder.hidden_size,
            "MLP channels": decoder.intermediate_size,
            "vocabulary entries": decoder.vocab_size,
            "ViT heads": vit.num_attention_heads,
            "ViT MLP channels": vit.intermediate_size,
        }
        for what, count in sizes.items():
            if count % parallel.tensor:
                return f"the model's {count} {what} do not divide by tensor = {parallel.tensor}"
        return None

    def _size_notices(self) -> list[str]:
        data = self.config.data
        shape = self.source.architecture
        used = {key: sizing(data, key, shape) for key in OFFICIAL_SIDES if getattr(data, key) is None}
        return [
            f"data.{key} is {sizes.shortest},{sizes.longest}, as the official sizes overrun the model's grid"
            for key, sizes in used.items()
            if sizes.longest < OFFICIAL_SIDES[key][1]
        ]

    def prepare(self) -> list[str]:
        notices = super().prepare()
        _ = self.source.weights, self.source.vae_files.weights  # downloads and checks them
        data_ranks = current_ranks() // self.config.parallel.tensor
        notices += self._size_notices() + self.dataset.notices() + self._dealing_notices(data_ranks or 1)
        trains_only_generation = self.spec.trainable_parameters.keys() == {"generation"}
        if trains_only_generation and not any(group.seems_to_draw for group in self.dataset.train):
            notices.append("only the generation expert is trained, and it learns nothing from conversations")
        return notices

    def identity(self) -> dict[str, Any]:
        config = self.config
        shaping = config.data.model_dump(include={*SIZE_KEYS, "shuffle", "max_length", "video_frames"})
        lora = self.adapters.identity() if self.adapters else {"lora.rank": None}
        return {
            **self.source.identity(),
            "model.freeze": sorted(set(config.model.freeze)),
            "data.train": self.dataset.fingerprint,
            **(self.dataset.identity if isinstance(self.dataset, StreamedGroups) else {}),
            **{f"data.{key}": value for key, value in shaping.items()},
            **{f"packing.{key}": value for key, value in config.packing.model_dump().items()},
            "lora.expert": config.lora.expert,
            **lora,
            "lora.targets": config.lora.targets and sorted(config.lora.targets),
        }

    def earlier_data_identity(self) -> str | None:
        return None if self.config.data.stream else self.dataset.earlier_fingerprint()

    def build_model(self, runtime: Runtime) -> tuple[nn.Module, Layout]:
        self._vae = ImageAutoencoder(self.source.vae_files, runtime.device)
        with runtime.together():
            _ = self._vae.model
        return super().build_model(runtime)

    def callbacks(self) -> list[Callback]:
        from bridge.models.bagel.metrics import StreamMetrics

        return [StreamMetrics(self._packer_counts)]

    def _packer_counts(self, step: int) -> dict[str, int]:
        packer = self.feed.after[step].packer if self.feed else self.stream.states[step]["packer"]
        assert packer is not None
        return dict(packer["counts"])

    def _batch(self, packs: list[steps.Keyed], totals: report.Counts | None, runtime: Runtime) -> Batch:
        """This rank's share of some packs. `totals` divide the losses, where these packs are part of a larger set."""
        samples = [sample for _, sample in chain(*packs)]
        counts = report.Counts().add(samples)
        parts = steps.own_parts(packs, self.dataset, runtime)
        micro_batches = [steps.micro_batch(part, totals or counts, self.dataset, runtime) for part in parts]
        origins = [[sample["source_id"]["source"] for _, sample in part] for part in parts]
        flops = step_flops(self._flop_rates, samples, counts)
        return Batch(micro_batches, counts.tokens, counts.trained, flops, origins)

    @property
    def loading(self) -> Literal["next", "pool"]:
        return "pool"

    def plan_batch(self, step: int) -> list[steps.Keyed]:
        return steps.keyed(step, self.feed.step(step) if self.feed else self.stream.packs(step))

    def load_batch(self, plan: list[steps.Keyed], runtime: Runtime) -> Batch:
        return self._batch(plan, None, runtime)

    def batch(self, step: int, runtime: Runtime) -> Batch:
        return self.load_batch(self.plan_batch(step), runtime)

    def data_state(self, step: int) -> dict[str, Any]:
        return self.feed.state(step) if self.feed else self.stream.states[step]

    def resume_data(self, step: int, state: dict[str, Any]) -> None:
        (self.feed or self.stream).resume(step, state)

    def validation_batches(self, runtime: Runtime) -> Iterator[Batch]:
        packs = validation_packs(self.dataset)
        totals = report.Counts().add(chain(*packs))
        for some in batched(steps.keyed("validation", packs), runtime.groups.dp.size()):
            yield self._batch(list(some), totals, runtime)

    def forward_step(
        self, state: GlobalState, data_iterator: Iterator[steps.MicroBatch], model: nn.Module
    ) -> tuple[Tensor, LossFunction]:
        from bridge.nn.context import summed

        micro = next(data_iterator)
        runtime = state.runtime
        settings = self.config.loss
        pack = micro.pack.to(runtime.device)
        with computing_in(runtime.dtype, runtime.device):
            clean = encode_slots(self._vae, micro.images, micro.posterior_noise, self.source.architecture)
        ce, errors = model(pack, clean, per_label=settings.ce_reweighting)
        if settings.ce_reweighting:
            ce = (ce * pack.label_weights).sum()
        mse = summed(errors.mean(1).sum(), runtime.groups.tp)

        # Megatron divides gradients by the step's tokens, so the loss is scaled up by as many.
        loss = steps.total_loss(ce, mse, micro.totals, settings) * micro.totals.tokens
        counts = micro.counts
        sums = {
            LOSS: (loss, counts.tokens),
            CE: (ce, steps.ce_count(counts, settings)),
            MSE: (mse, counts.noised_slots),
        }
        logged = {name: torch.stack([total.detach(), total.new_full((), size)]) for name, (total, size) in sums.items()}

        def loss_function(output: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
            return output, output.new_full((), counts.tokens, dtype=torch.int32), logged

        return loss, loss_function

    def save_assets(self, folder: Path) -> None:
        exporting.save_assets(self.source, self.config.data, folder)

    def export(
        self, checkpoint: Checkpoint, assets: Path, output: Path, *, adapter: bool, precision: Precision | None
    ) -> None:
        plan = AdapterPlan.from_identity(checkpoint.identity, self.config.lora.dropout)
        if adapter and plan:
            write_adapter(checkpoint, plan, output, str(self.config.model.source))
            return
        if plan:
            checkpoint.require_same(self.source.identity(), "Merging needs the model that the adapter was trained on.")
        exporting.export_model(
            trained_tensors(checkpoint, lambda name: self.source.tensor(name), plan),
            assets,
            output,
            chosen=hardware.dtype_of(precision) if precision else None,
            trained=hardware.dtype_of(checkpoint.precision),
        )

    def _source_of(self, model: Path | None) -> BagelSource:
        return self.source if model is None else BagelSource(BagelModelConfig(source=str(model)))

    def generate(self, model: Path | None, requests: list[Request]) -> list[str]:
        return list(map(BagelGenerator(self._source_of(model)), requests))

    def write_shards(self, output: Path, rows_per_shard: int | None, changed: Collection[str]) -> Findings:
        from bridge.models.bagel.data import shards

        others = [key for key in changed if key not in (*shards.SETTINGS, "model.source")]
        if others:
            raise ConfigError(f"{others[0]} applies when training: shards hold the texts and images as they are.")
        return shards.prepare(self.config.data, output, rows_per_shard)

    @torch.no_grad()
    def reference_loss(self, model: Path | None, step: int) -> float | None:
        """A step's loss, computed sample by sample with dense masks, through `PlainBagel`."""
        if model is None and (self.config.lora.adapter or self.config.model.quantize):
            return None
        source = self._source_of(model)
        settings = self.config.loss
        reference = PlainBagel(source.architecture, cache(lambda name: source.tensor(name).float()))
        vae = ImageAutoencoder(source.vae_files)
        samples = list(chain(*self.plan_batch(step)))
        ce = 0.0
        mse = 0.0
        for sample in samples:
            inputs = steps.inputs_of([sample], self.dataset, dense_masks=True)
            clean = encode_slots(vae, inputs.images, inputs.posterior_noise, source.architecture)
            items, errors = reference.losses(inputs.batch, clean, inputs.noise, self.config.model.timestep_shift)
            if settings.ce_reweighting:
                items = items * inputs.batch.get("ce_loss_weights", 1)
            ce += float(items.sum())
            mse += float(errors.mean(1).sum())
        return steps.total_loss(ce, mse, report.Counts().add(sample for _, sample in samples), settings)

    def describe_data(self, data_ranks: int, samples: int) -> DataReport:
        config = self.config
        dataset = self._open_data(enforce_budget=False)
        described = report.describe(dataset, hardware.micro_batch_tokens(config) if config.data.pack else 0, samples)
        described.notices += self._size_notices() + self._dealing_notices(data_ranks)
        return as_sample_report(described) if self.is_streamed else described

    def _dealing_notices(self, data_ranks: int) -> list[str]:
        packs = self.config.train.batch_size
        uneven = f"train.batch_size={packs} packs do not divide among {data_ranks} data ranks, so some will wait"
        return [uneven] if packs % data_ranks else []
