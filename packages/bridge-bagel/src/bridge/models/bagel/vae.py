"""The frozen autoencoder: the official `ae.safetensors`, or any diffusers `AutoencoderKL`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from bridge.diffusion.autoencoder import ImageAutoencoder
from bridge.diffusion.components import Component
from bridge.errors import ModelError
from bridge.models.bagel.architecture import BagelArchitecture
from bridge.models.bagel.data.batches import patchify
from bridge.nn.segments import send
from bridge.settings import user_path

OFFICIAL_FILE = "ae.safetensors"
FOLDER = "vae"


@dataclass(frozen=True)
class OfficialFile(Component):
    """FLUX's autoencoder under its makers' names, presented as a diffusers model. It comes with no config."""

    name: str = OFFICIAL_FILE

    def __str__(self) -> str:
        return str(Path(self.source, self.name))

    @cached_property
    def weight_files(self) -> list[Path]:
        return list(filter(None, [self.file(self.name)]))

    @cached_property
    def config(self) -> dict[str, Any]:
        shapes = self.weights.shapes
        found = (re.fullmatch(r"encoder\.down\.(\d+)\.block\.(\d+)\.conv2\.weight", name) for name in shapes)
        blocks = {(int(match[1]), int(match[2])): shapes[match[0]][0] for match in found if match}
        if not blocks or "decoder.conv_in.weight" not in shapes or "quant_conv.weight" in shapes:
            raise ModelError(f"{self.key}: {self} is not in the form of {OFFICIAL_FILE}. Give a diffusers folder.")
        widths = [width for (_, block), width in sorted(blocks.items()) if block == 0]
        return {
            "block_out_channels": widths,
            "down_block_types": ["DownEncoderBlock2D"] * len(widths),
            "up_block_types": ["UpDecoderBlock2D"] * len(widths),
            "layers_per_block": len(blocks) // len(widths),
            "latent_channels": shapes["decoder.conv_in.weight"][1],
            "use_quant_conv": False,
            "use_post_quant_conv": False,
            "scaling_factor": 0.3611,
            "shift_factor": 0.1159,
        }

    def load(self, kind: Any, **options: Any) -> Any:
        from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

        with self.loading("the weights"):
            with torch.device("meta"):
                model = kind(**self.config)
            model.load_state_dict(convert_ldm_vae_checkpoint(load_file(self.weight_files[0]), self.config), assign=True)
        return model.float().eval().requires_grad_(False)


def find_vae(named: str | None, model: Component) -> Component:
    """`named` is a file, or a folder or Hub name with the autoencoder in it or in its `vae`. Otherwise the model's."""
    if named and user_path(named).is_file():
        path = user_path(named)
        return OfficialFile(str(path.parent), key="model.vae", name=path.name)
    place = Component(named, key="model.vae") if named else model
    in_subfolder = replace(place, subfolder=FOLDER)
    for candidate in [place, in_subfolder] if named else [in_subfolder]:
        if candidate.file("config.json") and candidate.config.get("_class_name") == ImageAutoencoder.class_name:
            return candidate
    if place.file(OFFICIAL_FILE):
        return OfficialFile(place.source, revision=place.revision, key=place.key)
    raise ModelError(
        f"{place.key}: {place} has no {OFFICIAL_FILE} and no AutoencoderKL. Name one in model.vae, such as "
        "stabilityai/sd-vae-ft-mse."
    )


def computing_in(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[object]:
    """On CUDA the autoencoder follows the run's precision. Left alone, cuDNN would give it neither, but TF32."""
    if device.type != "cuda":
        return nullcontext()
    is_wide = dtype == torch.float32
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if is_wide else torch.autocast("cuda", dtype)


def _first_uses(images: Sequence[Tensor | None]) -> dict[int, int]:
    """For each image, the number under which it is encoded. An edit's result comes again as the next edit's input."""
    first_uses: dict[int, int] = {}
    for number, image in enumerate(images):
        if image is None:
            continue
        previous = images[number - 1] if number else None
        is_repeated = previous is not None and torch.equal(previous, image)
        first_uses[number] = first_uses[number - 1] if is_repeated else number
    return first_uses


def encode_slots(
    vae: ImageAutoencoder, images: Sequence[Tensor | None], noise: Sequence[Tensor], shape: BagelArchitecture
) -> Tensor:
    """The images' latent tokens, [slots, size]. `noise` picks each one's sample of the posterior. None gives zeros.

    Only images of one size are encoded together. Padding would make a latent depend on its neighbours in the pack.
    """
    first_uses = _first_uses(images)
    by_size: dict[torch.Size, dict[int, Tensor]] = defaultdict(dict)
    for number, image in enumerate(images):
        if image is not None and first_uses[number] == number:
            by_size[image.shape][number] = image
    posteriors: dict[int, tuple[Tensor, Tensor]] = {}
    for alike in by_size.values():
        means, deviations = vae.posterior(torch.stack(list(alike.values())))
        posteriors.update(zip(alike, zip(means, deviations, strict=True), strict=True))

    slots = [torch.zeros(0, shape.slot_size, device=vae.device)]
    for number, own_noise in enumerate(noise):
        if number in first_uses:
            mean, deviation = posteriors[first_uses[number]]
            latents = vae.standardise(mean + deviation * send(own_noise, vae.device).to(mean.dtype))
        else:
            latents = torch.zeros(own_noise.shape, device=vae.device)
        slots.append(patchify(latents, shape.latent_patch_size))
    return torch.cat(slots)
