"""What is known of an encoder of pictures or sound before it is built. Each kind is one row of `KINDS`."""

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

RADIO, SIGLIP, CLIP, WHISPER, PARAKEET = (
    "radio",
    "siglip_vision_model",
    "clip_vision_model",
    "whisper",
    "parakeet_encoder",
)
PROJECTOR_EPS = 1e-5
_NOISE = ("dropout", "drop_path_rate", "encoder_layerdrop")


@dataclass(frozen=True)
class TowerKind:
    sense: Sense
    model_class: str
    """In `transformers.models`."""
    anchor: str
    """A weight whose stored name shows where the tower is in a larger model."""
    merge: int
    """The default number of features, along each axis, that make a token."""
    names: Mapping[str, str | tuple[str, ...]]
    """From a module or parameter here to transformers'. Those of a layer are relative to `names["layers"]`."""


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
    """Of a stack of pre-norm transformer layers."""

    width: int
    layers: int
    heads: int
    mlp_width: int
    activation: str
    eps: float = 1e-5
    biases: Literal["qkv", "qv", ""] = "qkv"


@dataclass(frozen=True)
class Tower:
    config: Any
    processor: Any
    """transformers' image processor or feature extractor."""
    token: int
    """The placeholder of one feature."""
    merge: int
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
        return ("vision", "vision_projector") if self.kind.sense == "vision" else ("audio", "audio_projector")

    @property
    def model_class(self) -> Any:
        module, _, name = self.kind.model_class.rpartition(".")
        return getattr(import_module(f"transformers.models.{module}"), name)

    @cached_property
    def weights(self) -> StoredWeights:
        return self.open_weights()

    def projector_weights(self, seed: int) -> StoredWeights | RandomWeights:
        if self.open_projector:
            return self.open_projector()
        return RandomWeights(2 * seed + (self.kind.sense == "audio"), SimpleNamespace(initializer_range=0.02))

    @cached_property
    def shape(self) -> EncoderShape:
        c = self.config
        if self.model_type == WHISPER:
            sizes = c.d_model, c.encoder_layers, c.encoder_attention_heads, c.encoder_ffn_dim
            return EncoderShape(*sizes, c.activation_function, biases="qv")
        mlp_width = int(c.hidden_size * c.mlp_ratio) if self.model_type == RADIO else c.intermediate_size
        sizes = c.hidden_size, c.num_hidden_layers, c.num_attention_heads, mlp_width
        biases: Literal["qkv", ""] = "qkv" if getattr(c, "qkv_bias", True) else ""
        return EncoderShape(*sizes, c.hidden_act, getattr(c, "layer_norm_eps", 1e-5), biases)

    @property
    def features_per_token(self) -> int:
        return self.merge**2 if self.kind.sense == "vision" else self.merge

    @property
    def projector_shapes(self) -> dict[str, tuple[int, ...]]:
        inputs, width, outputs = self.shape.width * self.features_per_token, self.projector_width, self.output_width
        shapes = {
            "layer_norm.weight": (inputs,),
            "linear_1.weight": (width, inputs),
            "linear_2.weight": (outputs, width),
        }
        return {**shapes, **({"linear_1.bias": (width,), "linear_2.bias": (outputs,)} if self.projector_bias else {})}

    @cached_property
    def skeleton(self) -> Any:
        with torch.device("meta"):
            return self.model_class(self.config)

    @cached_property
    def layer_weights(self) -> int:
        """The weights that every feature meets."""
        products = (nn.Linear, nn.Conv1d)
        modules = self.skeleton.named_modules()
        return sum(
            module.weight.numel() for name, module in modules if isinstance(module, products) and "layer" in name
        )

    def can_learn(self, name: str) -> bool:
        """Not so a table that is fixed, or a part of transformers' class that only its own outputs need."""
        if self.model_type == WHISPER and name == self.kind.names["positions"]:
            return False
        return not UNUSED.search(name) or name.startswith(f"{self.kind.names.get('final_norm')}.")

    def runs(self, tokens: NDArray[Any]) -> list[int]:
        """The lengths of the runs of this tower's placeholder."""
        is_feature = np.concatenate([[False], tokens == self.token, [False]])
        edges = np.flatnonzero(is_feature[1:] != is_feature[:-1])
        return (edges[1::2] - edges[::2]).tolist()

    def picture_tokens(self, grid: Grid) -> int:
        return parts_of(grid[0], self.merge) * parts_of(grid[1], self.merge)

    def sound_features(self, frames: int) -> int:
        """For Parakeet, transformers' count, which takes in the empty frame that ends its mel tensor."""
        return parts_of(frames, 2) if self.model_type == WHISPER else frames // self.config.subsampling_factor + 1

    def sound_tokens(self, frames: int) -> int:
        return parts_of(self.sound_features(frames), self.merge)

    def require_no_noise(self, name: str) -> None:
        settings = {} if self.model_type == PARAKEET else vars(self.config)
        if noisy := [key for key, value in settings.items() if value and any(word in key for word in _NOISE)]:
            raise ModelError(
                f"{name} has {noisy[0]}={settings[noisy[0]]}, which Megatron layers lack. "
                "Set model.dropout=false to train without it, or freeze the tower."
            )
