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
from bridge.models.bagel.tokens import BagelTokenizer
from bridge.models.bagel.vae import encode_slots
from bridge.nn.compiling import eager_blocks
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
    """The KV cache of what the model has read. It is immutable, so the contexts of guidance share their beginnings."""

    cache: tuple[tuple[Tensor, Tensor], ...] = ()
    """Each layer's keys and values."""
    position: int = 0


def guided(full: Tensor, without_text: Tensor, text_only: Tensor, options: SamplingOptions) -> Tensor:
    """The official classifier-free guidance, from the velocities [slots, size] under three contexts."""

    def towards_images(velocity: Tensor) -> Tensor:
        return text_only.lerp(velocity, options.image_guidance) if options.image_guidance > 1 else velocity

    def renormalised(velocity: Tensor) -> Tensor:
        norm = partial(torch.linalg.vector_norm, dim=None if options.renorm == "global" else -1, keepdim=True)
        ratio = norm(full) / (norm(velocity) + 1e-8)
        return velocity * ratio.clamp(options.renorm_min, 1)

    velocity = without_text.lerp(full, options.text_guidance)
    if options.renorm == "text_channel":
        return towards_images(renormalised(velocity))
    return renormalised(towards_images(velocity))


def _attend(query: Tensor, key: Tensor, value: Tensor, causal: bool = False) -> Tensor:
    """Attention on [tokens, heads, size]. The queries belong to the same tokens as the last keys."""
    mask = None
    if causal and len(query) > 1:
        mask = torch.ones(len(query), len(key), dtype=torch.bool, device=key.device).tril(len(key) - len(query))
    queries, keys, values = (part.transpose(0, 1)[None] for part in (query, key, value))
    attended = F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)
    return attended[0].transpose(0, 1)


class Session:
    """One request's passes through the model. Use it under `torch.inference_mode`."""

    def __init__(self, model: Bagel, tokens: BagelTokenizer, vae: ImageAutoencoder, generator: torch.Generator) -> None:
        self._model = model
        self._tokens = tokens
        self._vae = vae
        self._generator = generator
        self._shape = model.shape
        self._device = model.parts.device
        self._delimiters = self._embedded([tokens.special["start_of_image"], tokens.special["end_of_image"]])

    def _embedded(self, ids: list[int]) -> Tensor:
        return self._model.embed_tokens(torch.tensor(ids, device=self._device))

    def _run(self, context: Context, hidden: list[Tensor], is_text: bool) -> tuple[list[Tensor], Context]:
        """Runs a text or an image after the context, and returns its hidden states and the longer context.

        `hidden` has the tokens of each expert. An image's tokens share one position and all see each other.
        """
        cache: list[tuple[Tensor, Tensor]] = []

        def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if context.cache:
                layer = len(cache)  # the layers call in turn
                cached_key, cached_value = context.cache[layer]
                key = torch.cat([cached_key, key])
                value = torch.cat([cached_value, value])
            cache.append((key, value))
            return _attend(query, key, value, causal=is_text)

        stride = 1 if is_text else 0
        positions = [context.position + stride * torch.arange(len(tokens), device=self._device) for tokens in hidden]
        with eager_blocks():
            outputs = self._model.backbone(hidden, positions, [attention] * len(self._model.backbone.layers))
        used_positions = len(hidden[0]) if is_text else 1
        return outputs, Context(tuple(cache), context.position + used_positions)

    def _run_latents(self, context: Context, embedded: Tensor) -> tuple[Tensor, Context]:
        (_, slots), context = self._run(context, [self._delimiters, embedded], is_text=False)
        return slots, context

    def _cells(self, size: tuple[int, int], patch: int, grid: int) -> Tensor:
        """Each patch's row in the position table."""
        width, height = size
        return position_ids(height, width, patch, grid).to(self._device)

    def with_text(self, context: Context, text: str) -> Context:
        """The context, followed by a text."""
        special = self._tokens.special
        ids = [special["bos_token_id"], *self._tokens.encode(text), special["eos_token_id"]]
        for part in self._embedded(ids).split(_TEXT_AT_ONCE):
            _, context = self._run(context, [part], is_text=True)
        return context

    def with_patches(self, context: Context, image: Image.Image) -> Context:
        """The context, followed by an image as the ViT sees it."""
        patch_size = self._shape.vit.patch_size
        patches = patchify(to_pixels(image), patch_size)
        cells = self._cells(image.size, patch_size, self._shape.vit_grid)
        embedded = self._model.embed_patches(patches.to(self._device), cells, _attend)
        _, context = self._run(context, [torch.cat([self._delimiters, embedded])], is_text=False)
        return context

    def with_latents(self, context: Context, image: Image.Image) -> Context:
        """The context, followed by an image's clean latents."""
        shape = self._shape
        rows = image.height // shape.vae_stride
        columns = image.width // shape.vae_stride
        noise = torch.randn(shape.latent_channels, rows, columns, generator=self._generator)
        slots = encode_slots(self._vae, [to_pixels(image)], [noise], shape)
        cells = self._cells(image.size, shape.slot_pixels, shape.latent_grid)
        embedded = self._model.embed_latents(slots, slots.new_zeros(1), cells)
        _, context = self._run_latents(context, embedded)
        return context

    def _next_token(self, logits: Tensor, temperature: float) -> int:
        if not temperature:
            return int(logits.argmax())
        scaled = (logits - logits.max()).cpu().double() / temperature
        return int(scaled.softmax(-1).multinomial(1, generator=self._generator))

    def reply(self, context: Context, max_tokens: int, temperature: float) -> str:
        """Writes a text after the context."""
        ids = [self._tokens.special["bos_token_id"]]
        while len(ids) <= max_tokens:
            (hidden,), context = self._run(context, [self._embedded(ids[-1:])], is_text=True)
            logits = F.linear(hidden[0], self._model.head[: self._tokens.size]).float()
            token = self._next_token(logits, temperature)
            if token == self._tokens.special["eos_token_id"]:
                break
            ids.append(token)
        return self._tokens.decode(ids[1:])

    def draw(self, contexts: Sequence[Context], size: tuple[int, int], options: SamplingOptions) -> Tensor:
        """Draws an image of this width and height by Euler steps, as uint8 [height, width, 3].

        The three `contexts` of guidance hold everything, all but the prompt, and the texts alone.
        """
        shape = self._shape
        full, without_text, text_only = contexts
        low, high = options.guidance_interval
        has_image_guidance = options.image_guidance > 1 and text_only is not full
        cells = self._cells(size, shape.slot_pixels, shape.latent_grid)
        slots = torch.randn(len(cells), shape.slot_size, generator=self._generator).to(self._device)

        def predict(context: Context, embedded: Tensor) -> Tensor:
            hidden, _ = self._run_latents(context, embedded)
            return self._model.llm2vae(hidden)[0].float()

        levels = shifted(torch.linspace(1, 0, options.steps), options.shift)
        for level, next_level in pairwise(levels):
            embedded = self._model.embed_latents(slots, level[None].to(self._device), cells)
            velocity = predict(full, embedded)
            if options.text_guidance > 1 and low < level <= high:
                velocity_without_text = predict(without_text, embedded)
                velocity_of_text = predict(text_only, embedded) if has_image_guidance else velocity
                velocity = guided(velocity, velocity_without_text, velocity_of_text, options)
            slots = slots - (level - next_level) * velocity

        _, height = size
        latents = unpatchify(slots, height // shape.slot_pixels, shape.latent_patch_size)
        pixels = self._vae.decode(latents[None])[0]
        brightness = (pixels / 2 + 0.5).clamp(0, 1)
        return (brightness * 255).to("cpu", torch.uint8).permute(1, 2, 0)
