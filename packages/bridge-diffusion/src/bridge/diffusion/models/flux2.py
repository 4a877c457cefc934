"""FLUX.2 and its smaller klein: text to image, with any reference pictures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.diffusion.config import SampleConfig
from bridge.diffusion.flow import TIMESTEPS
from bridge.diffusion.models import original_names
from bridge.diffusion.models.family import DiffusionFamily
from bridge.diffusion.models.flux import frame_positions
from bridge.diffusion.models.inputs import DenoiserInputs, unrounded

_FRAMES_BETWEEN_IMAGES = 10


class Flux2(DiffusionFamily):
    """FLUX.2, from text and up to ten reference pictures to an image."""

    name = "FLUX.2"
    pipeline_class = "Flux2Pipeline"
    transformer_class = "Flux2Transformer2DModel"
    example_source = "black-forest-labs/FLUX.2-dev"
    text_encoder_class = "Mistral3ForConditionalGeneration"
    tokenizer_class = "AutoProcessor"
    pictures = range(11)
    sample_defaults = SampleConfig(width=1024, height=1024, frames=1, fps=1, steps=50, guidance=1)
    embedded_guidance = 4.0
    patch = (1, 1, 1)  # its autoencoder has already cut the patches
    layer_keys = ("num_layers", "num_single_layers")
    original_names = original_names.FLUX2

    def read_settings(self) -> None:
        settings = self.settings
        self.channels = settings["in_channels"]
        self.text_width = settings["joint_attention_dim"]
        self.takes_guidance = settings["guidance_embeds"]
        if settings["out_channels"] not in (None, self.channels) or settings["patch_size"] != 1:
            raise ValueError("its output differs in shape from its input")

    @classmethod
    def encode_text(cls, pipeline: Any, text: str, length: int) -> Tensor:
        embeddings, *_ = pipeline.encode_prompt(text, max_sequence_length=length)
        return embeddings[0]

    @classmethod
    def text_tokens(cls, pipeline: Any, text: str) -> list[int]:
        from diffusers.pipelines.flux2.pipeline_flux2 import format_input

        chats = format_input([text], pipeline.system_message)
        encoded = pipeline.tokenizer.apply_chat_template(chats, tokenize=True, return_dict=True)
        return list(encoded["input_ids"][0])

    def velocity(self, model: Any, inputs: DenoiserInputs) -> Tensor:
        """Positions have four axes: an image's frame, row and column, and a text token's number."""
        images = [inputs.latents, *inputs.references]
        frames = []
        for number, image in enumerate(images):
            rows, columns = image.shape[2:]
            frames.append(frame_positions(_FRAMES_BETWEEN_IMAGES * number, rows, columns))
        image_positions = F.pad(torch.cat(frames), (0, 1))
        text_positions = F.pad(torch.arange(len(inputs.text))[:, None], (3, 0))
        embedder = model.time_guidance_embed
        with unrounded(embedder.time_proj, inputs.timestep, inputs.guidance * TIMESTEPS):
            output = model(
                torch.cat([self.to_tokens(image) for image in images])[None],
                inputs.text[None],
                timestep=inputs.timestep / TIMESTEPS,
                guidance=inputs.guidance if self.takes_guidance else None,
                img_ids=image_positions.to(inputs.latents.device),
                txt_ids=text_positions.to(inputs.latents.device),
            )
        without_references = output.sample[0, : len(frames[0])]
        return self.from_tokens(without_references, self.grid(inputs.latents.shape))

    def log_shift(self, scheduler_settings: Any, steps: int, tokens: int) -> float:
        from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu

        return compute_empirical_mu(tokens, steps)


class Flux2Klein(Flux2):
    """The smaller FLUX.2, whose text encoder is Qwen3."""

    name = "FLUX.2 klein"
    pipeline_class = "Flux2KleinPipeline"
    example_source = "black-forest-labs/FLUX.2-klein-base-4B"
    text_encoder_class = "Qwen3ForCausalLM"
    tokenizer_class = "AutoTokenizer"
    sample_defaults = DiffusionFamily.sample_defaults

    @classmethod
    def describes(cls, index: Mapping[str, Any]) -> bool:
        return super().describes(index) and not index.get("is_distilled")

    @classmethod
    def text_tokens(cls, pipeline: Any, text: str) -> list[int]:
        chat = [{"role": "user", "content": text}]
        options = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": True}
        return list(pipeline.tokenizer.apply_chat_template(chat, **options)["input_ids"])


class DistilledFlux2Klein(Flux2Klein):
    """The klein that samples in four steps, with no classifier-free guidance."""

    example_source = "black-forest-labs/FLUX.2-klein-4B"
    sample_defaults = SampleConfig(steps=4).over(Flux2.sample_defaults)

    @classmethod
    def describes(cls, index: Mapping[str, Any]) -> bool:
        return index.get("_class_name") == cls.pipeline_class and bool(index.get("is_distilled"))
