"""Flow matching on latent shards, for every family of diffusion models.

Modules that need megatron-core are imported where they are used, so that preparing, checking and
sampling do not wait for it.
"""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.task import ModelTask
from bridge.data import report
from bridge.data.dataset import Rows, Splits
from bridge.data.packing import plan_packs
from bridge.data.scan import Findings
from bridge.data.stream.encoding import StreamedSample
from bridge.data.stream.feed import Feed
from bridge.data.stream.sampling import as_sample_report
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
from bridge.diffusion.data.examples import Caption, Clip, NoisedExample, draw_example
from bridge.diffusion.data.index import LatentIndex
from bridge.diffusion.data.packing import padded, padding_multiple
from bridge.diffusion.data.prepare import prepare
from bridge.diffusion.data.streaming import ClipPlace, StreamedClips
from bridge.diffusion.experts import expert_at
from bridge.diffusion.flow import TIMESTEPS, Flow, configured
from bridge.diffusion.models.as_is import AsIsDenoiserSpec
from bridge.diffusion.models.family import DiffusionFamily
from bridge.diffusion.models.flux import Flux
from bridge.diffusion.models.mapped import FluxSpec, WanSpec
from bridge.diffusion.models.spec import DenoiserSpec
from bridge.diffusion.models.wan import Wan, WanImageToVideo
from bridge.diffusion.source import PipelineSource
from bridge.errors import ConfigError
from bridge.nn.compiling import compiled_kernels
from bridge.nn.seeding import generator_for
from bridge.settings import user_path
from bridge.training.config import ParallelConfig, Precision
from bridge.training.console import say
from bridge.training.runtime import hardware
from bridge.training.sampling import Request
from bridge.training.task import Batch, LossFunction, ModelSummary, summed_loss_function

if TYPE_CHECKING:
    from bridge.training.callbacks import Callback
    from bridge.training.checkpoint.reader import Checkpoint
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState

_MAPPED: dict[type[DiffusionFamily], type[DenoiserSpec]] = {Wan: WanSpec, Flux: FluxSpec}
_VALIDATION_ROWS_PER_RANK = 8
_KEYS_OF_SHARDS = (
    *(f"data.{key}" for key in (*PREPARING_KEYS, "train", "validation", "max_length", "overlong", "max_bad_rows")),
    *(f"model.{key}" for key in ("source", "pipeline", "revision", "vae", "text_encoder", "text_length", "precision")),
    "model.compile",
)


class _Plan(NamedTuple):
    start: int
    """The position of the step's first row."""
    streamed: list[StreamedSample[ClipPlace]] | None


def _described(clip: Clip) -> report.ShownExample:
    parts = [(f"{clip.metadata.get('caption', '')} ", False), (f"latents of {list(clip.latents.shape)}", True)]
    parts += [(f", given {list(reference.shape)}", False) for reference in clip.conditions.references]
    return report.ShownExample(clip.origin, parts)


class DiffusionTask(ModelTask):
    """Trains a diffusion transformer by flow matching, on the latent shards that `bridge prepare` writes."""

    usual_kind: ClassVar[type[DiffusionFamily] | None] = None
    """The family of a new model. Otherwise the source says which it is."""
    accepts = frozenset({"out", "images"})
    can_stream = True
    sampling_options = SampleConfig
    config: DiffusionConfig

    @cached_property
    def source(self) -> PipelineSource:
        return PipelineSource(self.config.model, self.usual_kind)

    @cached_property
    def adapters(self) -> AdapterPlan | None:
        return plan_lora(self.config.lora, self.source)

    @cached_property
    def flow(self) -> Flow:
        flow = configured(self.config.flow, self.source.kind.preset)
        experts = self.source.trained_experts
        if len(experts) > 1:
            return flow
        return replace(flow, timesteps=experts[0].timesteps)

    @cached_property
    def dataset(self) -> Splits[Clip]:
        """The clips for training and for validation. For a stream, its `train` is only a sample."""
        return self._open_data(enforce_budget=True)

    def _open_data(self, enforce_budget: bool) -> Splits[Clip]:
        data = self.config.data
        if self.is_streamed:
            return StreamedClips(self.source, data, self.config.train.seed, enforce_budget)
        return Splits(data, self.config.train.seed, partial(LatentIndex, self.source, data), enforce_budget)

    @cached_property
    def feed(self) -> Feed[list[StreamedSample[ClipPlace]]] | None:
        train = self.config.train
        return self._sampled.feed(train.seed, train.batch_size) if self.is_streamed else None

    @property
    def _sampled(self) -> StreamedClips:
        assert isinstance(self.dataset, StreamedClips)
        return self.dataset

    @cached_property
    def _usual_sample(self) -> SampleConfig:
        """The size and rate that the data has most of."""
        vae = self.source.autoencoder
        shapes = Counter[tuple[int, ...]]()
        rates = Counter[float]()
        for _, index in self.dataset.indexes:
            shapes.update(map(tuple, index.column("shape").tolist()))
            rates.update(fps for fps in index.column("fps").tolist() if fps)
        shape, _ = shapes.most_common(1)[0]
        return SampleConfig(
            frames=min((shape[0] - 1) * vae.frame_stride + 1, MAX_FRAMES),
            height=min(shape[1] * vae.stride, MAX_SIDE),
            width=min(shape[2] * vae.stride, MAX_SIDE),
            fps=rates.most_common(1)[0][0] if rates else None,
        )

    @cached_property
    def _captions(self) -> dict[str, Caption]:
        """The captions that are in no shard: the empty one that dropout leaves, and those of the previews."""
        config = self.config
        texts = []
        if config.flow.caption_dropout:
            texts.append("")
        if config.train.preview:
            texts += [*config.train.preview, self._sampler().negative_prompt]
        encoded = self.source.captions.cached_prompts(texts)
        return dict(zip(texts, map(self.source.family.completed, encoded), strict=True))

    def _sampler(self, pictures: Sequence[Path] = ()) -> sampling.ClipSampler:
        return sampling.ClipSampler.of(self.source, self.config.sample, self._usual_sample, pictures)

    @property
    def _preview_pictures(self) -> list[list[Path]]:
        """The pictures of each preview prompt. One entry of `train.preview_images` serves every prompt."""
        train = self.config.train
        entries = []
        for entry in train.preview_images:
            names = [entry] if isinstance(entry, str) else entry
            entries.append([Path(name) for name in names])
        if len(entries) > 1:
            return entries
        shared = entries[0] if entries else []
        return [shared] * len(train.preview)

    def _previews(self) -> list[sampling.EncodedPrompt]:
        """The preview prompts. Their pictures are encoded, so this must wait until each rank has its device."""
        captions = self._captions
        prompts = []
        for text, pictures in zip(self.config.train.preview, self._preview_pictures, strict=True):
            sampler = self._sampler(pictures)
            negative = captions[sampler.negative_prompt]
            prompts.append(sampling.EncodedPrompt(sampler, text, captions[text], negative, sampler.conditions()))
        self.source.release_encoders()
        return prompts

    @property
    def _guidance(self) -> float:
        return self.config.flow.embedded_guidance or self.source.kind.embedded_guidance

    @property
    def _first_frames(self) -> float:
        """The share of videos that start from their own first frame."""
        if self.config.flow.first_frames is not None:
            return self.config.flow.first_frames
        is_image_to_video = self.source.index.get("_class_name") == WanImageToVideo.pipeline_class
        return float(self.source.kind.keeps_first_frame and is_image_to_video)

    @property
    def rows_per_epoch(self) -> int:
        return self.steps * self.config.train.batch_size if self.is_streamed else len(self.dataset.train)

    @cached_property
    def spec(self) -> DenoiserSpec:
        """Megatron's layers exist for one transformer of Wan or FLUX.1 that is given only text."""
        source = self.source
        route = _MAPPED.get(source.kind, AsIsDenoiserSpec) if len(source.experts) == 1 else AsIsDenoiserSpec
        return route(source, self.adapters)

    def summary(self) -> ModelSummary:
        return replace(super().summary(), can_compile=True)

    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        return self.spec.layout_problem(parallel)

    def check_settings(self) -> list[str]:
        config = self.config
        source = self.source
        notices = super().check_settings()
        if config.flow.embedded_guidance and not source.family.takes_guidance:
            raise ConfigError("flow.embedded_guidance is for FLUX-dev, and this model has no such input. Unset it.")
        if config.flow.first_frames is not None and not source.kind.keeps_first_frame:
            raise ConfigError(f"flow.first_frames is for Wan 2.2 5B, and this is {source.kind.name}. Unset it.")
        if config.model.expert and config.model.init == "random":
            raise ConfigError("model.expert would leave a new model without its other expert. Unset one of them.")
        for pictures in self._preview_pictures:
            problem = source.kind.picture_problem(len(pictures))
            if problem:
                raise ConfigError(f"train.preview_images gives a prompt {len(pictures)} pictures, and {problem}.")
        # These two refuse settings that cannot work.
        self.flow.draw(torch.Generator().manual_seed(0))
        side = source.pixels_per_patch
        sampling.ClipSampler.of(source, config.sample, SampleConfig(frames=1, height=side, width=side))
        unused = config.data.model_dump(include=set(PREPARING_KEYS), exclude_defaults=True)
        if unused:
            notices.append(
                f"data.{', data.'.join(unused)}: only `bridge prepare` reads this; shards are used as they are"
            )
        if config.train.preview and config.lora.train_whole:
            notices.append("previews keep no adapters, since a LoRA file has no place for lora.train_whole")
        if source.single_file and source.single_file.holds_other_parts:
            notices.append("model.source: only its transformer is read; the encoders are those of model.pipeline")
        return notices

    def prepare(self) -> list[str]:
        notices = super().prepare()
        source = self.source
        # Each of these refuses what it cannot use now, before the model is built.
        self._sampler()
        _ = self._captions
        for pictures in self._preview_pictures:
            _ = self._sampler(pictures).pixels
        if self.config.model.init == "source":
            source.check_weights(source.experts if self.config.train.preview else source.trained_experts)
        return notices + self.dataset.notices()

    def identity(self) -> dict[str, Any]:
        data = {"data.shuffle": self.config.data.shuffle, "data.train": f"sha256:{self.dataset.train.fingerprint}"}
        if self.is_streamed:
            data |= self._sampled.identity
        model = self.source.identity() | self.source.frozen_identity() | {"model.text_length": self.source.text_length}
        return model | data | (self.adapters.identity() if self.adapters else {"lora.rank": None})

    def earlier_data_identity(self) -> str | None:
        return None if self.config.data.stream else f"sha256:{self.dataset.train.earlier_fingerprint()}"

    def callbacks(self) -> list[Callback]:
        from bridge.diffusion.previews import Previews

        train = self.config.train
        return [Previews(self.spec, self._previews(), train.preview_every)] if train.preview else []

    def _generator(self, position: int, is_training: bool) -> torch.Generator:
        """A row's draws follow from its position in the stream. Validation's are the same in every run and step."""
        return generator_for(self.config.train.seed if is_training else "validation", "flow", position)

    def _example(self, clip: Clip, position: int, is_training: bool) -> NoisedExample:
        generator = self._generator(position, is_training)
        dropout = self.config.flow.caption_dropout if is_training else 0.0
        return draw_example(clip, self.flow, generator, dropout, self._captions.get(""), self._first_frames)

    @property
    def loading(self) -> Literal["next", "pool"]:
        return "pool"

    def plan_batch(self, step: int) -> _Plan:
        return _Plan((step - 1) * self.config.train.batch_size, self.feed.step(step) if self.feed else None)

    def _rows(self, plan: _Plan) -> Rows[Clip]:
        if plan.streamed is not None:
            return self._sampled.rows(plan.streamed)
        return self.dataset.train.take(plan.start, self.config.train.batch_size)

    def load_batch(self, plan: _Plan, runtime: Runtime) -> Batch:
        return self._batch(self._rows(plan), plan.start, runtime, is_training=True)

    def batch(self, step: int, runtime: Runtime) -> Batch:
        return self.load_batch(self.plan_batch(step), runtime)

    def examples(self, step: int) -> list[NoisedExample]:
        """All of a step's rows with their noise, whichever ranks they go to."""
        plan = self.plan_batch(step)
        rows = self._rows(plan)
        return [self._example(rows[place], plan.start + place, is_training=True) for place in range(len(rows))]

    def validation_batches(self, runtime: Runtime) -> Iterator[Batch]:
        stream = self.dataset.validation
        if not stream:
            return
        size = _VALIDATION_ROWS_PER_RANK * runtime.groups.dp.size()
        for start in range(0, len(stream), size):
            rows = stream.take(start, min(size, len(stream) - start))
            yield self._batch(rows, start, runtime, is_training=False)

    @property
    def _capacity(self) -> int:
        """The tokens in a pack. Zero gives each clip a micro-batch of its own."""
        return hardware.micro_batch_tokens(self.config) if self.config.data.pack and self.spec.is_packed else 0

    def _in_step(self, count: int, start: int, is_training: bool) -> list[list[int]]:
        """Groups a batch's rows by expert under sharding, where all ranks must run the same expert at a time."""
        experts = self.source.trained_experts
        if len(experts) == 1 or not self.config.parallel.shard:
            return [list(range(count))]
        levels = [self.flow.draw(self._generator(start + place, is_training)) for place in range(count)]
        chosen = [expert_at(experts, float(level * TIMESTEPS)) for level in levels]
        groups = [[place for place in range(count) if chosen[place] == expert] for expert in experts]
        return [group for group in groups if group]

    def _batch(self, rows: Rows[Clip], start: int, runtime: Runtime, is_training: bool) -> Batch:
        groups = runtime.groups
        lengths = rows.column("length").tolist()
        multiple = padding_multiple(groups.tp.size(), groups.cp.size())

        def example_at(place: int) -> NoisedExample:
            return self._example(rows[place], start + place, is_training)

        micro_batches = []
        origins = []
        for places in self._in_step(len(rows), start, is_training):
            plan = plan_packs([padded(lengths[place], multiple) for place in places], self._capacity, groups.dp.size())
            for pack in plan[groups.dp.rank()]:
                examples = [example_at(places[member]) for member in pack]
                origins.append([example.clip.origin for example in examples])
                if not examples:  # a rank without rows keeps in step with the others, on one that counts for nothing
                    shortest = min(places, key=lengths.__getitem__)
                    examples = [replace(example_at(shortest), weight=0.0)]
                micro_batches.append(self.spec.micro_batch(examples, self._guidance, runtime))
        tokens = sum(rows.column("labels").tolist())
        return Batch(micro_batches, tokens, tokens, self.spec.flops(lengths), origins)

    def forward_step(
        self, state: GlobalState, data_iterator: Iterator[Any], model: nn.Module
    ) -> tuple[Tensor, LossFunction]:
        pack = next(data_iterator).to(state.runtime.device)
        errors = F.mse_loss(model(pack).float(), pack.target, reduction="none").mean(1)
        return (errors * pack.loss_weights).sum(), partial(summed_loss_function, pack.loss_count)

    def save_assets(self, folder: Path) -> None:
        exporting.write_assets(self.source, self._usual_sample, folder)

    def export(
        self, checkpoint: Checkpoint, assets: Path, output: Path, *, adapter: bool, precision: Precision
    ) -> None:
        plan = AdapterPlan.from_identity(checkpoint.identity, self.config.lora.dropout)
        source = self.source
        if adapter and plan:
            if plan.train_whole:
                raise ConfigError(
                    "A LoRA file has no place for the modules of lora.train_whole. Export without --adapter."
                )
            export_lora({name: checkpoint.weight(name) for name in checkpoint.weights}, plan, source, output)
            if plan.dora:
                say("Note: a DoRA adapter is written for diffusers only, and not for ComfyUI")
            return
        needed = source.frozen_identity() | (source.identity() if plan else {})
        checkpoint.require_same(needed, "An export needs the model's parts as they were in training.")
        shutil.copytree(assets, output, dirs_exist_ok=True)
        exporting.write_settings(source, self.config.sample, precision, output)
        dtype = hardware.dtype_of(precision)
        exporting.export_pipeline(checkpoint, source, plan, dtype, output, link=self.export_is_temporary)

    def _source_at(self, export: Path | None) -> PipelineSource:
        return self.source if export is None else PipelineSource(DiffusionModelConfig(source=str(export)))

    def generate(self, model: Path | None, requests: list[Request]) -> list[str]:
        return sampling.write_samples(self._source_at(model), self.config.sample, requests)

    def write_shards(self, output: Path, rows_per_shard: int | None, changed: Collection[str]) -> Findings:
        others = [key for key in changed if ".".join(key.split(".")[:2]) not in _KEYS_OF_SHARDS]
        if others:
            raise ConfigError(f"{others[0]} has no effect on shards. Set it when you train.")
        data = self.config.data
        if "data.validation" not in changed:  # a recipe's own names shards, as its data.train does
            data = data.model_copy(update={"validation": None})
        with compiled_kernels(self.config.model.compile is not False):  # the autoencoder, on a GPU
            return prepare(self.source, data, user_path(output), rows_per_shard)

    @torch.no_grad()
    def reference_loss(self, model: Path | None, step: int) -> float | None:
        config = self.config
        if model is None and (config.model.init == "random" or config.lora.adapter or config.model.quantize):
            return None
        predict = sampling.in_diffusers(self._source_at(model), torch.float32)
        family = self.source.family
        total = 0.0
        count = 0.0
        for example in self.examples(step):
            predicted = predict(example.clip, example.timestep, self._guidance).cpu()
            errors = (predicted - example.target).square()
            if example.clip.conditions.first_frame is not None:
                errors = errors[:, 1:]
            share = 1 if family.averages_per_image else family.tokens(errors.shape)
            total += share * example.weight * errors.mean().item()
            count += share
        return total / count

    def describe_data(self, data_ranks: int, samples: int) -> report.DataReport:
        dataset = self._open_data(enforce_budget=False)
        first = dataset.train.take(0, min(samples, len(dataset.train)))
        shown = [_described(first[place]) for place in range(len(first))]
        described = report.summarise(dataset, self.config.train.batch_size, self._capacity, data_ranks, shown)
        return as_sample_report(described) if self.is_streamed else described


class WanTask(DiffusionTask):
    """The diffusion task whose new models, with no source, are Wan."""

    usual_kind = Wan


class FluxTask(DiffusionTask):
    """The diffusion task whose new models, with no source, are FLUX.1."""

    usual_kind = Flux
