"""Samples a clip from noise, with diffusers' schedulers and classifier-free guidance."""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from bridge.data import media
from bridge.data.progress import with_progress
from bridge.data.rows import BadRowError
from bridge.diffusion.config import MAX_SIDE, SampleConfig
from bridge.diffusion.data.buckets import covering, read_pixels
from bridge.diffusion.data.examples import Caption, Clip, Conditions
from bridge.diffusion.experts import NoiseExpert, expert_at
from bridge.diffusion.models.as_is import empty_transformer
from bridge.diffusion.models.family import DiffusionFamily
from bridge.diffusion.models.inputs import DenoiserInputs
from bridge.diffusion.pictures import (
    MOVING_FORMATS,
    STILL_FORMATS,
    check_destination,
    check_strip,
    to_bytes,
    write_sample,
)
from bridge.diffusion.schedulers import make_scheduler
from bridge.diffusion.source import PipelineSource
from bridge.errors import ConfigError, NonFiniteError
from bridge.settings import user_path
from bridge.training.runtime import hardware
from bridge.training.sampling import Request

MAX_TOKENS = 1 << 19

type Predict = Callable[[Clip, Tensor, float], Tensor]
"""From a noisy clip, its timestep and FLUX-dev's embedded guidance to a velocity."""


def _picture_size(path: Path) -> tuple[int, int]:
    try:
        return media.image_size(path)
    except BadRowError as error:
        raise ConfigError(f"{path}: the request {error}.") from None


def _scaled(size: tuple[int, int], area: int, multiple: int) -> tuple[int, int]:
    """A width and a height with the aspect ratio of `size` and about `area` pixels, rounded down to `multiple`."""
    scale = math.sqrt(area / math.prod(size))

    def scaled_side(side: int) -> int:
        patches = max(round(side * scale) // multiple, 1)
        return min(patches, MAX_SIDE // multiple) * multiple

    return scaled_side(size[0]), scaled_side(size[1])


def _latent_shape(source: PipelineSource, width: int, height: int, frames: int) -> tuple[int, int, int, int]:
    """The latents' [channels, frames, rows, columns]. Refuses a size that does not divide into them."""
    vae = source.autoencoder
    multiple = source.pixels_per_patch
    for name, size in (("width", width), ("height", height)):
        if size % multiple:
            nearest = max(round(size / multiple), 1) * multiple
            raise ConfigError(f"The sample's {name} must be a multiple of {multiple}, such as {nearest}.")
    if frames > 1 and not source.family.makes_video:
        raise ConfigError(f"{source.family.name} makes single images, so frames must be 1.")
    later_frames, extra = divmod(frames - 1, vae.frame_stride)
    if extra:
        raise ConfigError(f"frames must be 1 more than a multiple of {vae.frame_stride}, such as {frames - extra}.")
    return vae.channels, later_frames + 1, height // vae.stride, width // vae.stride


def _check_guidance(source: PipelineSource, options: SampleConfig, chosen: SampleConfig) -> None:
    """Refuses options that would have no effect. `chosen` are those of `options` that the user set."""
    if options.embedded_guidance and not source.family.takes_guidance:
        raise ConfigError("embedded_guidance is for FLUX-dev, and this model has no such input. Use guidance.")
    if options.low_noise_guidance and (len(source.experts) == 1 or options.guidance == 1):
        raise ConfigError("low_noise_guidance is for Wan 2.2's two experts, with a guidance above 1.")
    if chosen.negative_prompt and options.guidance == 1:
        raise ConfigError("negative_prompt has no effect unless guidance is above 1.")


def _check_limits(family: DiffusionFamily, latent_shape: Sequence[int]) -> None:
    tokens = family.tokens(latent_shape)
    if tokens > MAX_TOKENS:
        raise ConfigError(f"That sample would have {tokens:,} tokens; the limit is {MAX_TOKENS:,}. Ask for less.")
    positions = family.settings.get("rope_max_seq_len", MAX_TOKENS)
    if max(family.grid(latent_shape)) > positions:
        raise ConfigError(f"That sample spans more than the model's {positions:,} positions on one axis. Ask for less.")


@dataclass(frozen=True)
class ClipSampler:
    """Sampling options, completed and checked against one model."""

    source: PipelineSource
    options: SampleConfig
    latent_shape: tuple[int, int, int, int]
    pictures: tuple[Path, ...] = ()

    @classmethod
    def of(
        cls,
        source: PipelineSource,
        chosen: SampleConfig,
        usual: SampleConfig | None = None,
        pictures: Sequence[Path] = (),
    ) -> Self:
        """Completes the `chosen` options from `usual`, the commonest size in the data, then from the model's defaults.

        Unless a size is chosen, the sample has the aspect ratio of its first picture.
        """
        family = source.family
        defaults = source.defaults.sample.over(family.sample_defaults)
        if usual:
            defaults = usual.over(defaults)
        options = chosen.over(defaults)
        width = options.width or 0
        height = options.height or 0
        pictures = tuple(map(user_path, pictures))
        sizes = list(map(_picture_size, pictures))
        if sizes and not (chosen.width or chosen.height):
            width, height = _scaled(sizes[0], width * height, source.pixels_per_patch)
            options = SampleConfig(width=width, height=height).over(options)
        shape = _latent_shape(source, width, height, options.frames or 0)
        _check_guidance(source, options, chosen)
        _check_limits(family, shape)
        make_scheduler(source.scheduler_settings, options)  # refuses an unknown scheduler now, before any model loads
        return cls(source, options, shape, pictures)

    @property
    def negative_prompt(self) -> str:
        return self.options.negative_prompt or ""

    @property
    def scheduler(self) -> Any:
        """A new scheduler each time, since one keeps its position as it steps."""
        return make_scheduler(self.source.scheduler_settings, self.options)

    @cached_property
    def pixels(self) -> list[Tensor]:
        """The given pictures, resized.

        A first frame is cropped to the sample. A reference keeps its shape, and has at most the sample's area.
        """
        family = self.source.family
        sample_size = (self.options.width or 0, self.options.height or 0)
        pixels = []
        for path in self.pictures:
            own_size = _picture_size(path)
            area = min(math.prod(own_size), math.prod(sample_size))
            size = sample_size if family.makes_video else _scaled(own_size, area, self.source.pixels_per_patch)
            try:
                pixels.append(read_pixels(path, covering(own_size, size)))
            except BadRowError as error:
                raise ConfigError(f"{path}: the request {error}.") from None
        return pixels

    def conditions(self) -> Conditions:
        """The given pictures, encoded for the transformer."""
        return self.source.family.condition(self.source, self.pixels, self.options.frames or 1)

    def guidance_at(self, timestep: float) -> float:
        """The scale of classifier-free guidance at a timestep."""
        is_low_noise = expert_at(self.source.experts, timestep).label == "low_noise"
        if is_low_noise and self.options.low_noise_guidance:
            return self.options.low_noise_guidance
        return self.options.guidance or 1

    def frames(self, latents: Tensor) -> Tensor:
        """Decodes latents to uint8 [frames, height, width, 3]."""
        return to_bytes(self.source.autoencoder.decode_clip(latents))


@dataclass(frozen=True)
class EncodedPrompt:
    """All that one sample needs, encoded."""

    sampler: ClipSampler
    text: str
    caption: Caption
    negative: Caption
    conditions: Conditions

    @torch.no_grad()
    def denoise(self, predict: Predict, seed: int | None, show_progress: bool = False) -> Tensor:
        """The sample's latents. The noise is what diffusers' pipelines draw from a CPU generator with the same seed."""
        sampler = self.sampler
        family = sampler.source.family
        device = hardware.device_type()
        generator = torch.Generator().manual_seed(secrets.randbits(63) if seed is None else seed)
        latents = torch.randn(sampler.latent_shape, generator=generator).to(device)
        scheduler = sampler.scheduler
        steps = family.timestep_options(scheduler, sampler.options.steps or 1, family.tokens(latents.shape))
        scheduler.set_timesteps(**steps, device=device)
        scheduler.set_begin_index(0)
        embedded = sampler.options.embedded_guidance or family.embedded_guidance

        def velocity_for(caption: Caption, latents: Tensor, timestep: Tensor) -> Tensor:
            clip = Clip(latents, family.completed(caption), conditions=self.conditions)
            return predict(clip, timestep.float(), embedded)

        timesteps = scheduler.timesteps
        if show_progress:
            timesteps = with_progress(timesteps, "Sampling", len(timesteps))
        for timestep in timesteps:
            velocity = velocity_for(self.caption, latents, timestep)
            scale = sampler.guidance_at(float(timestep))
            if scale > 1:
                unguided = velocity_for(self.negative, latents, timestep)
                velocity = family.guided(velocity, unguided, scale)
            latents = scheduler.step(velocity[None], timestep, latents[None]).prev_sample[0]
        return self.conditions.with_first_frame(latents)


def in_diffusers(source: PipelineSource, dtype: torch.dtype) -> Predict:
    """Predicts with the source's weights in diffusers' own model, which needs no process group.

    An expert is loaded when its timesteps come, in place of the one before.
    """
    family = source.family
    device = torch.device(hardware.device_type())
    loaded: dict[NoiseExpert, Any] = {}

    @torch.no_grad()
    def predict(clip: Clip, timestep: Tensor, guidance: float) -> Tensor:
        expert = expert_at(source.experts, float(timestep))
        if expert not in loaded:
            loaded.clear()
            source.check_weights([expert])
            loaded[expert] = empty_transformer(family, dtype, device).eval()
            for name, parameter in loaded[expert].named_parameters():
                parameter.copy_(source.weights(expert).tensor(name))
        inputs = DenoiserInputs.of(clip, timestep, guidance, source.text_length, dtype, device)
        return family.velocity(loaded[expert], inputs).float()

    return predict


def _encoded_prompts(
    source: PipelineSource, requests: Sequence[Request], samplers: Sequence[ClipSampler]
) -> list[EncodedPrompt]:
    texts = [request.prompt for request in requests] + [sampler.negative_prompt for sampler in samplers]
    distinct_texts = list(dict.fromkeys(texts))
    captions = dict(zip(distinct_texts, source.captions.prompts(distinct_texts), strict=True))
    prompts = []
    for request, sampler in zip(requests, samplers, strict=True):
        caption = captions[request.prompt]
        negative = captions[sampler.negative_prompt]
        prompts.append(EncodedPrompt(sampler, request.prompt, caption, negative, sampler.conditions()))
    return prompts


def write_samples(source: PipelineSource, defaults: SampleConfig, requests: Sequence[Request]) -> list[str]:
    """Writes an image or a video for each request, and returns the paths.

    The text encoders, the transformer and the autoencoder take turns in memory.
    """
    formats = MOVING_FORMATS + STILL_FORMATS if source.kind.makes_video else STILL_FORMATS
    paths = [check_destination(request.out, formats) for request in requests]
    if any(request.temperature or request.max_new_tokens != Request.max_new_tokens for request in requests):
        raise ConfigError("--temperature and --max-new-tokens are for text. Use steps=N and guidance=SCALE.")
    samplers = []
    for path, request in zip(paths, requests, strict=True):
        problem = source.kind.picture_problem(len(request.images))
        if problem:
            raise ConfigError(f"--image was given {len(request.images)} times, and {problem}.")
        chosen = SampleConfig(**request.options).over(defaults)
        sampler = ClipSampler.of(source, chosen, pictures=request.images)
        check_strip(path, (sampler.options.width or 0) * (sampler.options.frames or 0))
        samplers.append(sampler)
    source.check_weights(source.experts)
    prompts = _encoded_prompts(source, requests, samplers)
    source.release_encoders()

    predict = in_diffusers(source, source.dtype)
    clips = []
    for prompt, request in zip(prompts, requests, strict=True):
        clips.append(prompt.denoise(predict, request.seed, show_progress=True))
    del predict  # frees the transformer
    for latents, sampler, path in zip(clips, samplers, paths, strict=True):
        if not latents.isfinite().all():
            raise NonFiniteError(f"The sample for {path} is not finite. Check the model's weights, or lower guidance.")
        write_sample(sampler.frames(latents), path, sampler.options.fps or 1)
    return list(map(str, paths))
