"""`bridge generate`: with `--out` an image, otherwise a reply."""

from functools import cached_property
from pathlib import Path

import torch
from PIL import Image

from bridge.data import media
from bridge.data.rows import BadRowError
from bridge.diffusion.autoencoder import ImageAutoencoder
from bridge.diffusion.pictures import STILL_FORMATS, check_destination, write_sample
from bridge.errors import ConfigError
from bridge.models.bagel.data.images import resized, sizing
from bridge.models.bagel.exporting import trained_sizes
from bridge.models.bagel.nn.model import Bagel
from bridge.models.bagel.nn.parts import BagelParts
from bridge.models.bagel.sampling import Context, SamplingOptions, Session
from bridge.models.bagel.source import BagelSource
from bridge.nn.pieces import fill
from bridge.settings import user_path
from bridge.training.console import printable, say
from bridge.training.runtime import hardware
from bridge.training.runtime.hardware import sampling_dtype
from bridge.training.sampling import Request

MAX_CONTEXT_TOKENS = 1 << 17
_MOST_CHARACTERS_PER_TOKEN = 64
_OFFICIAL_VIT_SIDES = 224, 980


def load_model(source: BagelSource) -> Bagel:
    """Loads the whole model onto this machine's device, for sampling. It needs no process group."""
    weights = source.weights  # checked before any memory is taken
    parts = BagelParts(sampling_dtype(), torch.device(hardware.device_type()))
    model = Bagel(parts, source.architecture)
    fill(parts.layout, weights)
    return model.eval().requires_grad_(False)


class BagelGenerator:
    """Answers one request at a time. The model loads with the first request that passes its checks."""

    def __init__(self, source: BagelSource) -> None:
        self._source = source
        self._shape = source.architecture
        self._sizes = trained_sizes(source)
        self._vae = ImageAutoencoder(source.vae_files, hardware.device_type())
        self._latent = sizing(self._sizes, "latent_sides", self._shape)

    @cached_property
    def _model(self) -> Bagel:
        return load_model(self._source)

    def _views(self, path: Path, vit_key: str) -> tuple[Image.Image, Image.Image]:
        """An input image, resized for the autoencoder and for the ViT."""
        try:
            image = media.read_image(user_path(path))
        except BadRowError as error:
            raise ConfigError(f"--image: the request {error}.") from None
        latent = resized(image, self._latent.size(image.size))
        vit = sizing(self._sizes, vit_key, self._shape, _OFFICIAL_VIT_SIDES)
        # The official code makes the second from the first. At other sizes, keep to what training does.
        if getattr(self._sizes, vit_key) is None and self._latent.longest >= vit.longest:
            image = latent
        return latent, resized(image, vit.size(image.size))

    def _size(self, images: list[Image.Image], options: SamplingOptions) -> tuple[int, int]:
        """The width and height to draw: as the options say, or else the last image's, or else the largest square."""
        stride = self._shape.slot_pixels
        largest = stride * self._shape.latent_grid
        longest = self._latent.longest
        default_width, default_height = images[-1].size if images else self._latent.size((longest, longest))
        size = (options.width or default_width, options.height or default_height)
        for name, side in zip(("width", "height"), size, strict=True):
            if side % stride or side > largest:
                raise ConfigError(f"{name}={side}: this model draws multiples of {stride} pixels, up to {largest}.")
        return size

    def _check(self, request: Request, options: SamplingOptions) -> None:
        changed = options.model_dump(exclude_defaults=True).keys() - {"system"}
        if request.out is None and changed:
            raise ConfigError(f"{min(changed)} applies to drawing an image. Say where to write it with --out FILE.png.")
        low, high = options.guidance_interval
        if low > high:
            raise ConfigError("guidance_interval: give the smaller number first.")
        text = request.prompt + (options.system or "")
        if text != text.encode(errors="replace").decode():
            raise ConfigError("--prompt holds bytes that are not UTF-8.")
        is_huge = len(text) > _MOST_CHARACTERS_PER_TOKEN * MAX_CONTEXT_TOKENS  # not worth tokenising
        if is_huge or len(self._source.tokens.encode(text)) > MAX_CONTEXT_TOKENS:
            raise ConfigError(f"--prompt is over the limit of {MAX_CONTEXT_TOKENS:,} tokens.")

    @torch.inference_mode()
    def __call__(self, request: Request) -> str:
        """Returns the reply, or the path of the image that was drawn."""
        options = SamplingOptions.model_validate(request.options)
        self._check(request, options)
        destination = check_destination(request.out, STILL_FORMATS) if request.out else None
        vit_key = "edit_vit_sides" if destination else "vit_sides"
        images = [self._views(path, vit_key) for path in request.images]
        size = self._size([latent for latent, _ in images], options)
        generator = torch.Generator()
        generator.manual_seed(generator.seed() if request.seed is None else request.seed)
        session = Session(self._model, self._source.tokens, self._vae, generator)

        def with_prompt(context: Context) -> Context:
            return session.with_text(context, request.prompt) if request.prompt else context

        opening = session.with_text(Context(), options.system) if options.system else Context()
        without_prompt = opening
        for latent, vit in images:
            if destination:
                without_prompt = session.with_latents(without_prompt, latent)
            without_prompt = session.with_patches(without_prompt, vit)
        full = with_prompt(without_prompt)
        if not destination:
            return session.reply(full, request.max_new_tokens, request.temperature)

        text_only = with_prompt(opening) if images else full
        if options.think:
            thoughts = session.reply(full, request.max_new_tokens, request.temperature)
            say(printable(thoughts))
            full = session.with_text(full, thoughts)
        image = session.draw([full, without_prompt, text_only], size, options)
        write_sample(image, destination)
        return str(destination)
