"""Frozen diffusers autoencoders, between pixels in [-1, 1] and the standardised latents that models see."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.assembly.compiling import compile_blocks
from bridge.diffusion.components import Component
from bridge.errors import ModelError
from bridge.nn.compiling import are_kernels_compiled
from bridge.nn.kernel_checks import require_agreement, small_inputs, trying
from bridge.nn.segments import send

_PIXELS_PER_PASS = 1 << 20
_KERNEL = "the compiled autoencoder"
_REMEDY = "model.compile=false"
# Compiling fuses the norms and activations between convolutions. The blocks of Wan's kind carry a cache of frames,
# which would make each need graphs of its own, so there it is the norms alone.
_COMPILED_CLASSES = ("ResnetBlock2D", "RMS_norm")


class Autoencoder(ABC):
    """Its shapes come from its config alone; the weights load on first use, in fp32.

    It is no `nn.Module`, so a model that holds one neither trains nor saves it.
    """

    class_name: str
    channels: int
    stride: int
    """Pixels per latent, along a side."""
    frame_stride: int
    """Frames per latent frame. The first frame has a latent to itself."""
    mean: Tensor
    std: Tensor
    """Of raw latents: one value, or one for each channel."""

    def __init__(self, component: Component, device: torch.device | str = "cpu") -> None:
        self.component = component
        self.device = torch.device(device)
        self._is_compiled = False
        with component.loading("the config"):
            self._read_config(component.config)

    @abstractmethod
    def _read_config(self, config: dict[str, Any]) -> None: ...

    @abstractmethod
    def encode_clip(self, pixels: Tensor) -> Tensor:
        """[3, frames, height, width] to the posterior's mode, [channels, latent frames, rows, columns]."""

    @abstractmethod
    def decode_clip(self, latents: Tensor) -> Tensor: ...

    @cached_property
    def model(self) -> Any:
        import diffusers

        return self.component.load(getattr(diffusers, self.class_name), torch_dtype=torch.float32).to(self.device)

    @torch.no_grad()
    def compile_encoder(self) -> None:
        """For pictures of any size. The result is compared once with that of the plain encoder."""
        frames = (1,) if self.frame_stride > 1 else ()
        side = 6 * self.stride
        (pixels,) = small_inputs(self.device, torch.float32, (1, 3, *frames, side, side + 2 * self.stride))
        plain = self.model.encode(pixels.tanh()).latent_dist.mean
        modules = self.model.encoder.modules()
        compile_blocks([module for module in modules if type(module).__name__.endswith(_COMPILED_CLASSES)])
        self._is_compiled = True
        with trying(_KERNEL, _REMEDY):
            fast = self.model.encode(pixels.tanh()).latent_dist.mean
        require_agreement(_KERNEL, [fast], [plain], _REMEDY)

    def _encoded(self, pixels: Tensor) -> Any:
        """diffusers' posterior. On a CPU the convolutions take nearly all of the time, so compiling would not pay."""
        if self.device.type == "cuda" and are_kernels_compiled() and not self._is_compiled:
            self.compile_encoder()
        return self.model.encode(self._on_device(pixels).float()).latent_dist

    def _on_device(self, x: Tensor) -> Tensor:
        return send(x.contiguous(), self.device) if x.is_cpu else x

    def standardise(self, raw: Tensor) -> Tensor:
        """Of [channels, ...]."""
        centred = raw.float().movedim(0, -1) - self._on_device(self.mean)
        return (centred / self._on_device(self.std)).movedim(-1, 0)

    def restore(self, latents: Tensor) -> Tensor:
        mean = self._on_device(self.mean)
        std = self._on_device(self.std)
        return (latents.to(self.device, torch.float32).movedim(0, -1) * std + mean).movedim(-1, 0)


class ImageAutoencoder(Autoencoder):
    """Any `AutoencoderKL`, with its scaling and shift applied. A clip goes through it frame by frame."""

    class_name = "AutoencoderKL"
    frame_stride = 1

    def _read_config(self, config: dict[str, Any]) -> None:
        self.channels = config.get("latent_channels", 4)
        self.stride = 2 ** (len(config["block_out_channels"]) - 1)
        self.mean = torch.tensor(config.get("latents_mean") or config.get("shift_factor") or 0.0)
        self.std = torch.tensor(config.get("latents_std") or 1.0) / config.get("scaling_factor", 0.18215)

    @torch.no_grad()
    def posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The means and standard deviations of the raw latents of [n, 3, height, width]."""
        parts = images.split(max(_PIXELS_PER_PASS // images[0, 0].numel(), 1))
        posteriors = [self._encoded(part) for part in parts]
        means = torch.cat([posterior.mean for posterior in posteriors])
        return means, torch.cat([posterior.std for posterior in posteriors])

    def encode(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        """[n, 3, height, width] to [n, channels, rows, columns]: the posterior's mode, or its sample at `noise`."""
        raw, deviations = self.posterior(images)
        if noise is not None:
            raw = raw + deviations * noise.to(raw)
        return self.standardise(raw.transpose(0, 1)).transpose(0, 1)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        raw = self.restore(latents.transpose(0, 1)).transpose(0, 1)
        parts = raw.split(max(_PIXELS_PER_PASS // (raw[0, 0].numel() * self.stride**2), 1))
        return torch.cat([self.model.decode(part.contiguous()).sample for part in parts])

    def encode_clip(self, pixels: Tensor) -> Tensor:
        return self.encode(pixels.transpose(0, 1)).transpose(0, 1)

    def decode_clip(self, latents: Tensor) -> Tensor:
        return self.decode(latents.transpose(0, 1)).transpose(0, 1)


class VideoAutoencoder(Autoencoder):
    """Wan's own."""

    class_name = "AutoencoderKLWan"

    def _read_config(self, config: dict[str, Any]) -> None:
        self.channels = config["z_dim"]
        self.stride = 2 ** (len(config["dim_mult"]) - 1) * (config.get("patch_size") or 1)
        self.frame_stride = 2 ** sum(config["temperal_downsample"])  # diffusers' spelling
        self.mean = torch.tensor(config["latents_mean"])
        self.std = torch.tensor(config["latents_std"])

    @torch.no_grad()
    def encode_clip(self, pixels: Tensor) -> Tensor:
        return self.standardise(self._encoded(pixels[None]).mode()[0])

    @torch.no_grad()
    def decode_clip(self, latents: Tensor) -> Tensor:
        return self.model.decode(self.restore(latents)[None]).sample[0]


class QwenAutoencoder(VideoAutoencoder):
    """Wan's under another name. Qwen-Image gives it single frames."""

    class_name = "AutoencoderKLQwenImage"


class Flux2Autoencoder(Autoencoder):
    """Its latents are patches of 2 x 2, standardised by a batch norm among its weights."""

    class_name = "AutoencoderKLFlux2"
    frame_stride = 1
    _PATCH = 2

    def _read_config(self, config: dict[str, Any]) -> None:
        self.channels = config["latent_channels"] * self._PATCH**2
        self.stride = 2 ** (len(config["block_out_channels"]) - 1) * self._PATCH
        weights = self.component.weights
        self.mean = weights.tensor("bn.running_mean").float()
        self.std = (weights.tensor("bn.running_var").float() + config["batch_norm_eps"]).sqrt()

    @torch.no_grad()
    def encode_clip(self, pixels: Tensor) -> Tensor:
        raw = self._encoded(pixels.transpose(0, 1)).mode()
        return self.standardise(F.pixel_unshuffle(raw, self._PATCH).transpose(0, 1))

    @torch.no_grad()
    def decode_clip(self, latents: Tensor) -> Tensor:
        raw = F.pixel_shuffle(self.restore(latents).transpose(0, 1), self._PATCH)
        return self.model.decode(raw).sample.transpose(0, 1)


def open_autoencoder(component: Component, device: torch.device | str = "cpu") -> Autoencoder:
    kinds = {kind.class_name: kind for kind in (ImageAutoencoder, VideoAutoencoder, QwenAutoencoder, Flux2Autoencoder)}
    name = str(component.config.get("_class_name"))
    if name not in kinds:
        raise ModelError(f"{component.key}: {component} holds {name}, not {' or '.join(kinds)}.")
    return kinds[name](component, device)
