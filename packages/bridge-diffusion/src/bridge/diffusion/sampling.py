"""From noise to a clip, with diffusers' schedulers and classifier-free guidance."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from bridge.diffusion.config import SampleConfig
from bridge.diffusion.data.examples import Caption
from bridge.diffusion.pictures import (
    MOVING_FORMATS,
    STILL_FORMATS,
    check_destination,
    check_strip,
    to_bytes,
    write_sample,
)
from bridge.diffusion.progress import with_progress
from bridge.diffusion.schedulers import make_scheduler
from bridge.diffusion.source import PipelineSource
from bridge.errors import ConfigError, NonFiniteError
from bridge.training.runtime import hardware
from bridge.training.sampling import Request

EMBEDDED_GUIDANCE = 3.5
MAX_TOKENS = 1 << 19

type Predict = Callable[[Tensor, Tensor, Caption, float], Tensor]
"""From latents, a timestep, a caption and FLUX-dev's embedded guidance to a velocity."""


@dataclass(frozen=True)
class Sampler:
    """Sampling options, completed and checked against one model."""

    source: PipelineSource
    options: SampleConfig
    latent_shape: tuple[int, int, int, int]

    @classmethod
    def of(cls, source: PipelineSource, chosen: SampleConfig) -> Self:
        family, vae = source.family, source.autoencoder
        options = chosen.over(source.defaults.sample.over(family.sample_defaults))
        width, height, frames = options.width or 0, options.height or 0, options.frames or 0
        for name, size in (("width", width), ("height", height)):
            if size % (multiple := source.pixels_per_patch):
                nearest = max(round(size / multiple), 1) * multiple
                raise ConfigError(f"The sample's {name} must be a multiple of {multiple}, such as {nearest}.")
        if frames > 1 and not family.makes_video:
            raise ConfigError("FLUX makes single images, so frames must be 1.")
        if extra := (frames - 1) % vae.frame_stride:
            raise ConfigError(f"frames must be 1 more than a multiple of {vae.frame_stride}, such as {frames - extra}.")
        if options.embedded_guidance and not family.takes_guidance:
            raise ConfigError("embedded_guidance is for FLUX-dev, and this model has no such input. Use guidance.")
        if chosen.negative_prompt and options.guidance == 1:
            raise ConfigError("negative_prompt has no effect unless guidance is above 1.")
        shape = vae.channels, (frames - 1) // vae.frame_stride + 1, height // vae.stride, width // vae.stride
        if (tokens := family.tokens(shape)) > MAX_TOKENS:
            raise ConfigError(f"That sample would have {tokens:,} tokens; the limit is {MAX_TOKENS:,}. Ask for less.")
        if max(family.grid(shape)) > (most := family.settings.get("rope_max_seq_len", MAX_TOKENS)):
            raise ConfigError(f"That sample spans more than the model's {most:,} positions on one axis. Ask for less.")
        make_scheduler(source.scheduler_settings, options)
        return cls(source, options, shape)

    @property
    def negative_prompt(self) -> str:
        return self.options.negative_prompt or ""

    @property
    def scheduler(self) -> Any:
        """A new one."""
        return make_scheduler(self.source.scheduler_settings, self.options)

    @torch.no_grad()
    def denoise(
        self, predict: Predict, caption: Caption, negative: Caption, seed: int | None, show_progress: bool = False
    ) -> Tensor:
        """The noise is what diffusers' pipelines draw from a CPU generator with the same seed."""
        family, options, scheduler, device = self.source.family, self.options, self.scheduler, hardware.device_type()
        generator = torch.Generator().manual_seed(secrets.randbits(63) if seed is None else seed)
        latents = torch.randn(1, *self.latent_shape, generator=generator).to(device)
        steps = family.timestep_options(scheduler, options.steps or 1, family.tokens(self.latent_shape))
        scheduler.set_timesteps(**steps, device=device)
        scheduler.set_begin_index(0)
        scale, embedded = options.guidance or 1, options.embedded_guidance or EMBEDDED_GUIDANCE
        caption, negative = family.completed(caption), family.completed(negative)
        timesteps = scheduler.timesteps
        for timestep in with_progress(timesteps, "Sampling", len(timesteps)) if show_progress else timesteps:
            velocity = predict(latents[0], timestep.float(), caption, embedded)
            if scale > 1:
                unguided = predict(latents[0], timestep.float(), negative, embedded)
                velocity = unguided + scale * (velocity - unguided)
            latents = scheduler.step(velocity[None], timestep, latents).prev_sample
        return latents[0]

    def frames(self, latents: Tensor) -> Tensor:
        """uint8 [frames, height, width, 3]."""
        return to_bytes(self.source.autoencoder.decode_clip(latents))


def in_diffusers(source: PipelineSource, dtype: torch.dtype) -> Predict:
    """Through the source's weights in diffusers' own model, which needs no process group."""
    family = source.family
    source.check_weights()
    layers = {key: family.settings[key] for key in family.layer_keys}
    model = source.transformer.load(family.diffusers_class(), torch_dtype=dtype, **layers).to(hardware.device_type())

    def predict(latents: Tensor, timestep: Tensor, caption: Caption, guidance: float) -> Tensor:
        return family.predict_in_diffusers(model, latents, timestep, caption, source.text_length, guidance)

    return predict


def write_samples(source: PipelineSource, defaults: SampleConfig, requests: Sequence[Request]) -> list[str]:
    """The text encoders, the transformer and the autoencoder take turns in memory."""
    formats = MOVING_FORMATS + STILL_FORMATS if source.kind.makes_video else STILL_FORMATS
    paths = [check_destination(request.out, formats) for request in requests]
    if any(request.temperature or request.max_new_tokens != Request.max_new_tokens for request in requests):
        raise ConfigError("--temperature and --max-new-tokens are for text. Use steps=N and guidance=SCALE.")
    samplers = [Sampler.of(source, SampleConfig(**request.options).over(defaults)) for request in requests]
    for path, sampler in zip(paths, samplers, strict=True):
        check_strip(path, (sampler.options.width or 0) * (sampler.options.frames or 0))
    texts = list(dict.fromkeys([*(r.prompt for r in requests), *(sampler.negative_prompt for sampler in samplers)]))
    captions = dict(zip(texts, source.captions.prompts(texts), strict=True))

    predict, clips = in_diffusers(source, source.dtype), []
    for request, sampler in zip(requests, samplers, strict=True):
        caption, negative = captions[request.prompt], captions[sampler.negative_prompt]
        clips.append(sampler.denoise(predict, caption, negative, request.seed, show_progress=True))
    del predict
    for latents, sampler, path in zip(clips, samplers, paths, strict=True):
        if not latents.isfinite().all():
            raise NonFiniteError(f"The sample for {path} is not finite. Check the model's weights, or lower guidance.")
        write_sample(sampler.frames(latents), path, sampler.options.fps or 1)
    return list(map(str, paths))
