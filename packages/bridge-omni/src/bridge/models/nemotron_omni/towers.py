"""Describes a tower, an encoder of pictures or sound, before it is built. Each kind is one row of `KINDS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from bridge.errors import ModelError
from bridge.models.nemotron_omni.config import Part
from bridge.models.nemotron_omni.geometry import Grid, parts_of
from bridge.models.nemotron_omni.names import UNUSED
from bridge.nn.weights import RandomWeights, StoredWeights

type Sense = Literal["vision", "audio"]

RADIO = "radio"
SIGLIP = "siglip_vision_model"
CLIP = "clip_vision_model"
WHISPER = "whisper"
PARAKEET = "parakeet_encoder"
PROJECTOR_EPS = 1e-5
_NOISE = ("dropout", "drop_path_rate", "encoder_layerdrop")


@dataclass(frozen=True)
class TowerKind:
    """What all towers of one model type have in common."""

    sense: Sense
    model_class: str
    """Its class's path within `transformers.models`."""
    anchor: str
    """A weight whose stored name shows where the tower is in a larger model."""
    merge: int
    """The default number of features, along each axis, that make a token."""
    names: Mapping[str, str | tuple[str, ...]]
    """transformers' name for each of our modules and parameters. A layer's are relative to `names["layers"]`."""


def _attention(module: str, output: str) -> dict[str, str | tuple[str, ...]]:
    return {"linear_qkv": tuple(f"{module}.{role}_proj" for role in "qkv"), "linear_proj": f"{module}.{output}"}


_MLP = {"linear_fc1": "mlp.fc1", "linear_fc2": "mlp.fc2"}
_CLIP_LIKE = {
    "patch_weight": "embeddings.patch_embedding.weight",
    "positions": "embeddings.position_embedding.weight",
    "layers": "encoder.layers",
    "attention_norm": "layer_norm1",
    "mlp_norm": "layer_norm2",
    **_attention("self_attn", "out_proj"),
    **_MLP,
}
_RADIO = {
    "patch_weight": "embeddings.patch_projection.weight",
    "tubelet_weight": "embeddings.video_patch_projection.weight",
    "positions": "embeddings.position_embedding",
    "class_tokens": "embeddings.cls_register_token",
    "layers": "encoder.layer",
    "attention_norm": "norm1",
    "attention_scale": "layer_scale1.lambda1",
    "mlp_norm": "norm2",
    "mlp_scale": "layer_scale2.lambda1",
    "final_norm": "final_layernorm",
    **_attention("attention", "o_proj"),
    **_MLP,
}
_SIGLIP = _CLIP_LIKE | {"patch_bias": "embeddings.patch_embedding.bias", "final_norm": "post_layernorm"}
_CLIP = _CLIP_LIKE | {"class_tokens": "embeddings.class_embedding", "first_norm": "pre_layrnorm"}
_WHISPER = {
    "conv1": "conv1",
    "conv2": "conv2",
    "positions": "embed_positions.weight",
    "layers": "layers",
    "attention_norm": "self_attn_layer_norm",
    "query_bias": "self_attn.q_proj.bias",
    "value_bias": "self_attn.v_proj.bias",
    "mlp_norm": "final_layer_norm",
    "linear_fc1": "fc1",
    "linear_fc2": "fc2",
    "final_norm": "layer_norm",
    **_attention("self_attn", "out_proj"),
}
_PATCHES = "embeddings.patch_embedding.weight"
KINDS = {
    RADIO: TowerKind("vision", "radio.RadioModel", "embeddings.patch_projection.weight", 2, _RADIO),
    SIGLIP: TowerKind("vision", "siglip.SiglipVisionModel", _PATCHES, 2, _SIGLIP),
    CLIP: TowerKind("vision", "clip.CLIPVisionModel", _PATCHES, 2, _CLIP),
    WHISPER: TowerKind("audio", "whisper.modeling_whisper.WhisperEncoder", "conv1.weight", 4, _WHISPER),
    PARAKEET: TowerKind("audio", "parakeet.ParakeetEncoder", "subsampling.linear.weight", 1, {}),
}


@dataclass(frozen=True)
class EncoderShape:
    """The sizes of a stack of pre-norm transformer layers."""

    width: int
    layers: int
    heads: int
    mlp_width: int
    activation: str
    eps: float = 1e-5
    biases: Literal["qkv", "qv", ""] = "qkv"


@dataclass(frozen=True)
class Tower:
    """One model's vision or audio encoder, with the projector that joins it to the decoder."""

    config: Any
    processor: Any
    """transformers' image processor or feature extractor."""
    token: int
    """The id of the placeholder that its features replace."""
    merge: int
    """How many features, along each axis, make a token."""
    projector_width: int
    output_width: int
    open_weights: Callable[[], StoredWeights]
    open_projector: Callable[[], StoredWeights] | None
    """None for a new projector."""
    projector_bias: bool = False

    @property
    def model_type(self) -> str:
        return str(self.config.model_type)

    @property
    def kind(self) -> TowerKind:
        return KINDS[self.model_type]

    @property
    def parts(self) -> tuple[Part, Part]:
        """The names of the encoder and the projector, as `model.freeze` takes them."""
        return ("vision", "vision_projector") if self.kind.sense == "vision" else ("audio", "audio_projector")

    @property
    def model_class(self) -> Any:
        module, _, name = self.kind.model_class.rpartition(".")
        return getattr(import_module(f"transformers.models.{module}"), name)

    @cached_property
    def weights(self) -> StoredWeights:
        return self.open_weights()

    def projector_weights(self, seed: int) -> StoredWeights | RandomWeights:
        """The projector's stored weights, or random ones if it is new."""
        if self.open_projector:
            return self.open_projector()
        own_seed = 2 * seed + int(self.kind.sense == "audio")  # so that the two projectors differ
        return RandomWeights(own_seed, SimpleNamespace(initializer_range=0.02))

    @cached_property
    def shape(self) -> EncoderShape:
        config = self.config
        if self.model_type == WHISPER:
            return EncoderShape(
                width=config.d_model,
                layers=config.encoder_layers,
                heads=config.encoder_attention_heads,
                mlp_width=config.encoder_ffn_dim,
                activation=config.activation_function,
                biases="qv",
            )
        is_radio = self.model_type == RADIO
        return EncoderShape(
            width=config.hidden_size,
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            mlp_width=int(config.hidden_size * config.mlp_ratio) if is_radio else config.intermediate_size,
            activation=config.hidden_act,
            eps=getattr(config, "layer_norm_eps", 1e-5),
            biases="qkv" if getattr(config, "qkv_bias", True) else "",
        )

    @property
    def features_per_token(self) -> int:
        return self.merge**2 if self.kind.sense == "vision" else self.merge

    @property
    def projector_shapes(self) -> dict[str, tuple[int, ...]]:
        inputs = self.shape.width * self.features_per_token
        shapes: dict[str, tuple[int, ...]] = {
            "layer_norm.weight": (inputs,),
            "linear_1.weight": (self.projector_width, inputs),
            "linear_2.weight": (self.output_width, self.projector_width),
        }
        if self.projector_bias:
            shapes["linear_1.bias"] = (self.projector_width,)
            shapes["linear_2.bias"] = (self.output_width,)
        return shapes

    @cached_property
    def skeleton(self) -> Any:
        """transformers' encoder on the meta device, with shapes and no values."""
        with torch.device("meta"):
            return self.model_class(self.config)

    @cached_property
    def layer_weights(self) -> int:
        """The number of weights that every feature is multiplied by."""
        count = 0
        for name, module in self.skeleton.named_modules():
            if isinstance(module, nn.Linear | nn.Conv1d) and "layer" in name:
                count += module.weight.numel()
        return count

    def can_learn(self, name: str) -> bool:
        """False for a fixed table, and for a part of transformers' class that only its own outputs need."""
        if self.model_type == WHISPER and name == self.kind.names["positions"]:
            return False
        return not UNUSED.search(name) or name.startswith(f"{self.kind.names.get('final_norm')}.")

    def runs(self, tokens: NDArray[Any]) -> list[int]:
        """The lengths of the runs of this tower's placeholder."""
        is_feature = np.concatenate([[False], tokens == self.token, [False]])
        edges = np.flatnonzero(is_feature[1:] != is_feature[:-1])
        starts = edges[::2]
        ends = edges[1::2]
        return (ends - starts).tolist()

    def picture_tokens(self, grid: Grid) -> int:
        rows, columns = grid
        return parts_of(rows, self.merge) * parts_of(columns, self.merge)

    def sound_features(self, frames: int) -> int:
        """How many features the encoder makes of a clip with so many mel frames."""
        if self.model_type == WHISPER:
            return parts_of(frames, 2)
        # transformers' count for Parakeet takes in the empty frame that ends its mel tensor.
        return frames // self.config.subsampling_factor + 1

    def sound_tokens(self, frames: int) -> int:
        return parts_of(self.sound_features(frames), self.merge)

    def require_no_noise(self, name: str) -> None:
        """Refuses dropout and stochastic depth, which only Parakeet, in transformers' own layers, can apply."""
        if self.model_type == PARAKEET:
            return
        for key, value in vars(self.config).items():
            if value and any(word in key for word in _NOISE):
                raise ModelError(
                    f"{name} has {key}={value}, which Megatron layers lack. "
                    "Set model.dropout=false to train without it, or freeze the tower."
                )
