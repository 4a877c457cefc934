"""Qwen-Image, text to image."""

from typing import Any

from torch import Tensor

from bridge.diffusion.flow import TIMESTEPS
from bridge.diffusion.models.family import DiffusionFamily
from bridge.diffusion.models.inputs import DenoiserInputs, unrounded


class QwenImage(DiffusionFamily):
    """Qwen-Image, whose text encoder is Qwen2.5-VL."""

    name = "Qwen-Image"
    pipeline_class = "QwenImagePipeline"
    transformer_class = "QwenImageTransformer2DModel"
    example_source = "Qwen/Qwen-Image"
    text_encoder_class = "Qwen2_5_VLForConditionalGeneration"
    masks_text = True
    obsolete_settings = ("pooled_projection_dim",)

    def read_settings(self) -> None:
        settings = self.settings
        self.channels = settings["in_channels"] // 4
        self.text_width = settings["joint_attention_dim"]
        if settings["out_channels"] != self.channels or settings["patch_size"] != 2:
            raise ValueError("its output differs in shape from its input")
        if settings["guidance_embeds"] or settings["zero_cond_t"] or settings["use_additional_t_cond"]:
            raise ValueError("it takes more than a text and a timestep")

    @classmethod
    def encode_text(cls, pipeline: Any, text: str, length: int) -> Tensor:
        pipeline.tokenizer_max_length = length
        embeddings, *_ = pipeline.encode_prompt(text, max_sequence_length=length)
        return embeddings[0]

    @classmethod
    def text_tokens(cls, pipeline: Any, text: str) -> list[int]:
        """The pipeline drops the rows of its system message."""
        chat = pipeline.prompt_template_encode.format(text)
        return super().text_tokens(pipeline, chat)[pipeline.prompt_template_encode_start_idx :]

    def velocity(self, model: Any, inputs: DenoiserInputs) -> Tensor:
        grid = self.grid(inputs.latents.shape)
        level = inputs.timestep / TIMESTEPS
        with unrounded(model.time_text_embed.time_proj, level):
            output = model(self.to_tokens(inputs.latents)[None], inputs.text[None], timestep=level, img_shapes=[[grid]])
        return self.from_tokens(output.sample[0], grid)

    def guided(self, velocity: Tensor, unguided: Tensor, scale: float) -> Tensor:
        """Guidance changes the direction of each token's velocity, and keeps its length."""
        lengths = self.to_tokens(velocity).norm(dim=1, keepdim=True)
        turned = self.to_tokens(super().guided(velocity, unguided, scale))
        rescaled = turned * lengths / turned.norm(dim=1, keepdim=True)
        return self.from_tokens(rescaled, self.grid(velocity.shape))
