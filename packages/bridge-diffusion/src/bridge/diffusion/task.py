"""Flow matching on latent shards, for Wan and FLUX.

Modules that need megatron-core are imported where they are used, so that preparing, checking and
sampling do not wait for it.
"""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.task import ModelTask
from bridge.data import report
from bridge.data.dataset import Rows, Splits
from bridge.data.packing import plan_packs
from bridge.data.scan import Findings
from bridge.diffusion import exporting, sampling
from bridge.diffusion.adapters import export_lora, plan_lora
from bridge.diffusion.config import (
    MAX_FRAMES,
    MAX_SIDE,
    PREPARING_KEYS,
    DiffusionConfig,
    DiffusionModelConfig,
    SampleConfig,
)
from bridge.diffusion.data.examples import Caption, Clip, Example, draw_example
from bridge.diffusion.data.index import LatentIndex
from bridge.diffusion.data.packing import as_sample, pack_samples, padded, padding_multiple
from bridge.diffusion.data.prepare import prepare
from bridge.diffusion.flow import Flow, configured
from bridge.diffusion.models.family import Family
from bridge.diffusion.models.flux import Flux
from bridge.diffusion.models.spec import DenoiserSpec
from bridge.diffusion.models.wan import Wan
from bridge.diffusion.source import PipelineSource
from bridge.errors import ConfigError
from bridge.nn.seeding import generator_for
from bridge.settings import user_path
from bridge.training.config import ParallelConfig, Precision
from bridge.training.runtime import hardware
from bridge.training.sampling import Request
from bridge.training.task import Batch, LossFunction, summed_loss_function

if TYPE_CHECKING:
    from bridge.diffusion.models.pack import Pack
    from bridge.training.callbacks import Callback
    from bridge.training.checkpoint.reader import Checkpoint
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState

_VALIDATION_ROWS_PER_RANK = 8
_KEYS_OF_SHARDS = (
    *(f"data.{key}" for key in (*PREPARING_KEYS, "train", "validation", "max_length", "overlong", "max_bad_rows")),
    *(f"model.{key}" for key in ("source", "revision", "vae", "text_encoder", "text_length", "precision")),
)


def _described(clip: Clip) -> report.Example:
    parts = [(f"{clip.metadata.get('caption', '')} ", False), (f"latents of {list(clip.latents.shape)}", True)]
    return report.Example(clip.origin, parts)


class DiffusionTask(ModelTask):
    kind: ClassVar[type[Family]]
    accepts, sampling_options = frozenset({"out"}), SampleConfig
    config: DiffusionConfig

    @cached_property
    def source(self) -> PipelineSource:
        return PipelineSource(self.config.model, self.kind)

    @cached_property
    def adapters(self) -> AdapterPlan | None:
        return plan_lora(self.config.lora)

    @cached_property
    def flow(self) -> Flow:
        return configured(self.config.flow, self.kind.preset)

    @cached_property
    def dataset(self) -> Splits[Clip]:
        return self._open_data(enforce_budget=True)

    def _open_data(self, enforce_budget: bool) -> Splits[Clip]:
        data = self.config.data
        return Splits(data, self.config.train.seed, partial(LatentIndex, self.source, data), enforce_budget)

    @cached_property
    def sampler(self) -> sampling.Sampler:
        return sampling.Sampler.of(self.source, self.config.sample.over(self._usual_sample))

    @cached_property
    def _usual_sample(self) -> SampleConfig:
        """The size and rate that the data has most of."""
        vae, indexes = self.source.autoencoder, [index for _, index in self.dataset.indexes]
        ((shape, _),) = Counter(tuple(s) for index in indexes for s in index.column("shape").tolist()).most_common(1)
        rates = Counter(fps for index in indexes for fps in index.column("fps").tolist() if fps)
        return SampleConfig(
            frames=min((shape[0] - 1) * vae.frame_stride + 1, MAX_FRAMES),
            height=min(shape[1] * vae.stride, MAX_SIDE),
            width=min(shape[2] * vae.stride, MAX_SIDE),
            fps=rates.most_common(1)[0][0] if rates else None,
        )

    @cached_property
    def _captions(self) -> dict[str, Caption]:
        """The few that are in no shard: the empty one that dropout leaves, and those of the previews."""
        previews = self.config.train.preview
        texts = [""] * bool(self.config.flow.caption_dropout) + (previews and [*previews, self.sampler.negative_prompt])
        encoded = self.source.captions.cached_prompts(texts)
        return dict(zip(texts, map(self.source.family.completed, encoded), strict=True))

    @property
    def _guidance(self) -> float:
        return self.config.flow.embedded_guidance or sampling.EMBEDDED_GUIDANCE

    @property
    def rows_per_epoch(self) -> int:
        return len(self.dataset.train)

    @cached_property
    def spec(self) -> DenoiserSpec:
        return DenoiserSpec(self.source, self.adapters)

    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        return self.source.family.layout_problem(parallel)

    def check_settings(self) -> list[str]:
        config = self.config
        notices = super().check_settings()
        if config.flow.embedded_guidance and not self.source.family.takes_guidance:
            raise ConfigError("flow.embedded_guidance is for FLUX-dev, and this model has no such input. Unset it.")
        side = self.source.pixels_per_patch
        smallest_sample = config.sample.over(SampleConfig(frames=1, height=side, width=side))
        _ = self.flow, sampling.Sampler.of(self.source, smallest_sample)  # each refuses settings that cannot work
        if unused := config.data.model_dump(include=set(PREPARING_KEYS), exclude_defaults=True):
            notices.append(
                f"data.{', data.'.join(unused)}: only `bridge prepare` reads this; shards are used as they are"
            )
        return notices

    def prepare(self) -> list[str]:
        notices = super().prepare()
        _ = self.sampler, self._captions
        if self.config.model.init == "source":
            self.source.check_weights()
        return notices + self.dataset.notices()

    def identity(self) -> dict[str, Any]:
        data = {"data.shuffle": self.config.data.shuffle, "data.train": f"sha256:{self.dataset.train.fingerprint}"}
        model = self.source.identity() | self.source.frozen_identity() | {"model.text_length": self.source.text_length}
        return model | data | (self.adapters.identity() if self.adapters else {"lora.rank": None})

    def callbacks(self) -> list[Callback]:
        from bridge.diffusion.previews import Previews

        train = self.config.train
        return [Previews(self.sampler, train.preview, self._captions, train.preview_every)] if train.preview else []

    def _example(self, clip: Clip, position: int, is_training: bool) -> Example:
        """Its draws follow from its position in the stream. Validation's are the same in every run and step."""
        generator = generator_for(self.config.train.seed if is_training else "validation", "flow", position)
        dropout = self.config.flow.caption_dropout * is_training
        return draw_example(clip, self.flow, generator, dropout, self._captions.get(""))

    def examples(self, step: int) -> list[Example]:
        """All of a step's rows with their noise, whichever ranks they go to."""
        size = self.config.train.batch_size
        rows = self.dataset.train.take(start := (step - 1) * size, size)
        return [self._example(rows[place], start + place, is_training=True) for place in range(size)]

    def batch(self, step: int, runtime: Runtime) -> Batch:
        size = self.config.train.batch_size
        return self._batch(self.dataset.train.take(start := (step - 1) * size, size), start, runtime, is_training=True)

    def validation_batches(self, runtime: Runtime) -> Iterator[Batch]:
        if stream := self.dataset.validation:
            size = _VALIDATION_ROWS_PER_RANK * runtime.groups.dp.size()
            for start in range(0, len(stream), size):
                yield self._batch(stream.take(start, min(size, len(stream) - start)), start, runtime, is_training=False)

    def _batch(self, rows: Rows[Clip], start: int, runtime: Runtime, is_training: bool) -> Batch:
        from bridge.diffusion.models.pack import Pack

        groups, family, lengths = runtime.groups, self.source.family, rows.column("length").tolist()
        multiple = padding_multiple(groups.tp.size(), groups.cp.size())
        capacity = hardware.micro_batch_tokens(self.config) if self.config.data.pack else 0
        packs, origins = [], []
        for places in plan_packs([padded(n, multiple) for n in lengths], capacity, groups.dp.size())[groups.dp.rank()]:
            examples = [self._example(rows[place], start + place, is_training) for place in places]
            origins.append([example.clip.origin for example in examples])
            samples = [as_sample(e, family, self.source.text_length, multiple) for e in examples or [self._filler()]]
            packs.append(Pack.of(pack_samples(samples), self._guidance, groups.cp.rank(), groups.cp.size()))
        tokens = rows.column("labels").tolist()
        flops = self.spec.flops(tokens)
        return Batch(packs, sum(tokens), sum(tokens), flops, origins)

    def _filler(self) -> Example:
        family = self.source.family
        latents = torch.zeros(family.channels, *family.patch)
        caption = family.completed(Caption(torch.zeros(self.source.text_length, family.text_width)))
        return Example(Clip(latents, caption), torch.zeros(()), latents, weight=0.0)

    def forward_step(
        self, state: GlobalState, data_iterator: Iterator[Pack], model: nn.Module
    ) -> tuple[Tensor, LossFunction]:
        pack = next(data_iterator).to(state.runtime.device)
        errors = F.mse_loss(model(pack).float(), pack.target, reduction="none").mean(1)
        return (errors * pack.loss_weights).sum(), partial(summed_loss_function, pack.loss_count)

    def save_assets(self, folder: Path) -> None:
        exporting.write_assets(self.source, self._usual_sample, folder)

    def export(
        self, checkpoint: Checkpoint, assets: Path, output: Path, *, adapter: bool, precision: Precision
    ) -> None:
        plan, source = AdapterPlan.from_identity(checkpoint.identity, self.config.lora.dropout), self.source
        if adapter and plan:
            export_lora(checkpoint, plan, output)
            return
        needed = source.frozen_identity() | (source.identity() if plan else {})
        checkpoint.require_same(needed, "An export needs the model's parts as they were in training.")
        shutil.copytree(assets, output, dirs_exist_ok=True)
        exporting.write_settings(source, self.config.sample, precision, output)
        dtype = hardware.dtype_of(precision)
        exporting.export_pipeline(checkpoint, source, plan, dtype, output, link=self.export_is_temporary)

    def _source_at(self, export: Path | None) -> PipelineSource:
        return self.source if export is None else PipelineSource(DiffusionModelConfig(source=str(export)), self.kind)

    def generate(self, model: Path | None, requests: list[Request]) -> list[str]:
        return sampling.write_samples(self._source_at(model), self.config.sample, requests)

    def write_shards(self, output: Path, rows_per_shard: int | None, changed: Collection[str]) -> Findings:
        if others := [key for key in changed if ".".join(key.split(".")[:2]) not in _KEYS_OF_SHARDS]:
            raise ConfigError(f"{others[0]} has no effect on shards. Set it when you train.")
        data = self.config.data
        if "data.validation" not in changed:  # a recipe's own names shards, as its data.train does
            data = data.model_copy(update={"validation": None})
        return prepare(self.source, data, user_path(output), rows_per_shard)

    @torch.no_grad()
    def reference_loss(self, model: Path | None, step: int) -> float | None:
        if model is None and (self.config.model.init == "random" or self.config.lora.adapter):
            return None
        predict, family = sampling.in_diffusers(self._source_at(model), torch.float32), self.source.family
        total = count = 0.0
        for example in self.examples(step):
            output = predict(example.clip.latents, example.timestep, example.clip.caption, self._guidance)
            share = 1 if family.averages_per_image else family.tokens(output.shape)
            total += share * example.weight * F.mse_loss(output.cpu(), example.target).item()
            count += share
        return total / count

    def describe_data(self, data_ranks: int, samples: int) -> report.DataReport:
        dataset = self._open_data(enforce_budget=False)
        first = dataset.train.take(0, min(samples, len(dataset.train)))
        shown = [_described(first[place]) for place in range(len(first))]
        capacity = hardware.micro_batch_tokens(self.config)
        return report.summarise(dataset, self.config.train.batch_size, capacity, data_ranks, shown)


class WanTask(DiffusionTask):
    kind = Wan


class FluxTask(DiffusionTask):
    kind = Flux
