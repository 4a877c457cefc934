"""Draws, edits and answers on one device, with a cache of the context's keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt
from torch import Tensor

from bridge.diffusion.autoencoder import ImageAutoencoder
from bridge.diffusion.flow import shifted
from bridge.models.bagel.config import Probability, split_commas
from bridge.models.bagel.data.batches import patchify, position_ids, unpatchify
from bridge.models.bagel.data.images import to_pixels
from bridge.models.bagel.nn.model import Bagel
from bridge.models.bagel.tokens import Tokens
from bridge.models.bagel.vae import encode_slots
from bridge.settings import Section

_TEXT_AT_ONCE = 512  # so that the causal mask grows only with the length of the context


class SamplingOptions(Section):
    width: PositiveInt | None = None
    """In pixels; unset, that of the last `--image` after resizing, or the longest side trained on."""
    height: PositiveInt | None = None
    """Likewise."""
    steps: int = Field(default=50, ge=2, le=10_000)
    """Noise levels from 1 to 0, so one more than the Euler steps."""
    shift: PositiveFloat = 3.0
    """Above 1, more of the steps are at high noise."""
    text_guidance: float = Field(default=3.0, ge=0, le=1000)
    """Away from the image drawn without the prompt; 1 or less turns all guidance off."""
    image_guidance: float = Field(default=1.5, ge=0, le=1000)
    """Away from the image drawn without `--image`; 1 or less turns it off."""
    guidance_interval: Annotated[tuple[Probability, Probability], BeforeValidator(split_commas)] = (0.4, 1.0)
    """Guidance applies at levels above the first number, up to the second."""
    renorm: Literal["global", "channel", "text_channel"] = "global"
    """Limit the guided velocity to the plain one's norm: over the image, by token, or before image guidance."""
    renorm_min: Probability = 0.0
    """The least that `renorm` may scale by; 1 turns it off."""
    system: str | None = None
    """A text that comes before everything else."""
    think: bool = False
    """Write and print reasoning first, and then draw with it in the context."""


@dataclass(frozen=True)
class Context:
    """Never changed, so the contexts of guidance can share their beginnings."""

    cache: tuple[tuple[Tensor, Tensor], ...] = ()
    """Each layer's keys and values."""
    position: int = 0


def guided(full: Tensor, without_text: Tensor, text_only: Tensor, options: SamplingOptions) -> Tensor:
    """The official guidance, from the velocities [slots, size] under three contexts."""

    def towards_images(velocity: Tensor) -> Tensor:
        return text_only.lerp(velocity, options.image_guidance) if options.image_guidance > 1 else velocity

    def renormalised(velocity: Tensor) -> Tensor:
        norm = partial(torch.linalg.vector_norm, dim=None if options.renorm == "global" else -1, keepdim=True)
        return velocity * (norm(full) / (norm(velocity) + 1e-8)).clamp(options.renorm_min, 1)

    velocity = without_text.lerp(full, options.text_guidance)
    if options.renorm == "text_channel":
        return towards_images(renormalised(velocity))
    return renormalised(towards_images(velocity))


def _attend(query: Tensor, key: Tensor, value: Tensor, causal: bool = False) -> Tensor:
    """The queries are the last of the keys."""
    mask = None
    if causal and len(query) > 1:
        mask = torch.ones(len(query), len(key), dtype=torch.bool, device=key.device).tril(len(key) - len(query))
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1)


class Session:
    """One request's passes through the model. Use it under `torch.inference_mode`."""

    def __init__(self, model: Bagel, tokens: Tokens, vae: ImageAutoencoder, generator: torch.Generator) -> None:
        self._model, self._tokens, self._vae, self._generator = model, tokens, vae, generator
        self._shape, self._device = model.shape, model.parts.device
        self._delimiters = self._embedded([tokens.special["start_of_image"], tokens.special["end_of_image"]])

    def _embedded(self, ids: list[int]) -> Tensor:
        return self._model.embed_tokens(torch.tensor(ids, device=self._device))

    def _run(self, context: Context, hidden: list[Tensor], is_text: bool) -> tuple[list[Tensor], Context]:
        """A text or an image after the context. An image's tokens share a position and all see each other."""
        cache: list[tuple[Tensor, Tensor]] = []

        def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if context.cache:
                key, value = map(torch.cat, zip(context.cache[len(cache)], (key, value), strict=True))
            cache.append((key, value))
            return _attend(query, key, value, causal=is_text)

        positions = [context.position + torch.arange(len(x), device=self._device) * is_text for x in hidden]
        outputs = self._model.backbone(hidden, positions, [attention] * len(self._model.backbone.layers))
        return outputs, Context(tuple(cache), context.position + (len(hidden[0]) if is_text else 1))

    def _run_latents(self, context: Context, embedded: Tensor) -> tuple[Tensor, Context]:
        (_, slots), context = self._run(context, [self._delimiters, embedded], is_text=False)
        return slots, context

    def _cells(self, size: tuple[int, int], patch: int, grid: int) -> Tensor:
        return position_ids(size[1], size[0], patch, grid).to(self._device)

    def with_text(self, context: Context, text: str) -> Context:
        special = self._tokens.special
        ids = [special["bos_token_id"], *self._tokens.encode(text), special["eos_token_id"]]
        for part in self._embedded(ids).split(_TEXT_AT_ONCE):
            context = self._run(context, [part], is_text=True)[1]
        return context

    def with_patches(self, context: Context, image: Image.Image) -> Context:
        size = self._shape.vit.patch_size
        patches, cells = patchify(to_pixels(image), size), self._cells(image.size, size, self._shape.vit_grid)
        embedded = self._model.embed_patches(patches.to(self._device), cells, _attend)
        return self._run(context, [torch.cat([self._delimiters, embedded])], is_text=False)[1]

    def with_latents(self, context: Context, image: Image.Image) -> Context:
        shape = self._shape
        sides = (side // shape.vae_stride for side in image.size[::-1])
        noise = torch.randn(shape.latent_channels, *sides, generator=self._generator)
        slots = encode_slots(self._vae, [to_pixels(image)], [noise], shape)
        cells = self._cells(image.size, shape.slot_pixels, shape.latent_grid)
        return self._run_latents(context, self._model.embed_latents(slots, slots.new_zeros(1), cells))[1]

    def reply(self, context: Context, max_tokens: int, temperature: float) -> str:
        ids = [self._tokens.special["bos_token_id"]]
        while len(ids) <= max_tokens:
            (hidden,), context = self._run(context, [self._embedded(ids[-1:])], is_text=True)
            logits = F.linear(hidden[0], self._model.head[: self._tokens.size]).float()
            if temperature:
                chances = ((logits - logits.max()).cpu().double() / temperature).softmax(-1)
                token = int(chances.multinomial(1, generator=self._generator))
            else:
                token = int(logits.argmax())
            if token == self._tokens.special["eos_token_id"]:
                break
            ids.append(token)
        return self._tokens.decode(ids[1:])

    def draw(self, contexts: Sequence[Context], size: tuple[int, int], options: SamplingOptions) -> Tensor:
        """uint8 [height, width, 3]. `contexts` hold everything, all but the prompt, and the texts alone."""
        shape, (full, without_text, text_only), (low, high) = self._shape, contexts, options.guidance_interval
        cells = self._cells(size, shape.slot_pixels, shape.latent_grid)
        x = torch.randn(len(cells), shape.slot_size, generator=self._generator).to(self._device)

        def velocity(context: Context, embedded: Tensor) -> Tensor:
            return self._model.llm2vae(self._run_latents(context, embedded)[0])[0].float()

        for level, following in pairwise(shifted(torch.linspace(1, 0, options.steps), options.shift)):
            embedded = self._model.embed_latents(x, level[None].to(self._device), cells)
            step = velocity(full, embedded)
            if options.text_guidance > 1 and low < level <= high:
                differs = options.image_guidance > 1 and text_only is not full
                step = guided(
                    step, velocity(without_text, embedded), velocity(text_only, embedded) if differs else step, options
                )
            x = x - (level - following) * step
        latents = unpatchify(x, size[1] // shape.slot_pixels, shape.latent_patch_size)
        pixels = self._vae.decode(latents[None])[0]
        return ((pixels / 2 + 0.5).clamp(0, 1) * 255).to("cpu", torch.uint8).permute(1, 2, 0)
