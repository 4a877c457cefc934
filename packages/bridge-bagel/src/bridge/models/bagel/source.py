"""What a run starts from: a BAGEL checkpoint, or a decoder, a SigLIP and an autoencoder to assemble."""

import hashlib
import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from torch import Tensor

from bridge.assembly.files import folder_hint
from bridge.diffusion.autoencoder import ImageAutoencoder
from bridge.diffusion.components import Component
from bridge.errors import ConfigError, ModelError
from bridge.models.bagel.architecture import LATENT_TABLE, VIT, BagelArchitecture, DecoderShape, VitShape
from bridge.models.bagel.config import BagelModelConfig
from bridge.models.bagel.tokens import BagelTokenizer
from bridge.models.bagel.vae import find_vae
from bridge.models.bagel.weights import AssembledWeights, FreshWeights, parameter_shapes, past_layers, position_table
from bridge.nn.pieces import Shape, Weights, whole
from bridge.nn.weights import StoredWeights

LLM_CONFIG = "llm_config.json"
VIT_CONFIG = "vit_config.json"
WEIGHTS_FILE = "ema.safetensors"
DECODER_TYPES = ("qwen2", "qwen3", "llama")
_OFFICIAL_LATENT_GRID = 64
_OFFICIAL_LATENT_PATCH = 2
_VOCABULARY_MULTIPLE = 128


def _parsed[S: BaseModel](kind: type[S], config: dict[str, Any], files: Component) -> S:
    try:
        return kind.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        given = "" if isinstance(first["input"], dict) else f", not {first['input']!r}"
        problem = ": ".join([*map(str, first["loc"]), first["msg"] + given])
        raise ModelError(f"{files.key}: BAGEL cannot use the config of {files}. {problem}.") from None
    except (TypeError, ValueError) as error:
        raise ModelError(f"{files.key}: the config of {files} is damaged ({error}).") from None


class BagelSource:
    """The configs, the tokenizer, the autoencoder and the weights that a BAGEL run starts from."""

    def __init__(self, settings: BagelModelConfig, seed: int = 0) -> None:
        if settings.source is None:
            raise ConfigError("model.source is not set. Add model.source=NAME_OR_FOLDER.")
        self.settings = settings
        self._seed = seed
        self.files = Component(settings.source, revision=settings.revision)
        self.is_checkpoint = self.files.file(LLM_CONFIG) is not None
        if self.is_checkpoint and settings.vit:
            raise ConfigError(f"model.vit: {self.files} is a BAGEL checkpoint, and has its own ViT. Unset model.vit.")
        if not self.is_checkpoint and not settings.vit:
            raise ModelError(
                f"model.source: {self.files} has no {LLM_CONFIG}, so it is no BAGEL checkpoint."
                f"{folder_hint(self.files.source)} To build a BAGEL on a plain decoder, also set model.vit and "
                "model.vae. To start from a run, export it first."
            )
        self._vit_files = Component(settings.vit, key="model.vit") if settings.vit else self.files

    @cached_property
    def tokens(self) -> BagelTokenizer:
        return BagelTokenizer(self.files)

    @cached_property
    def vae_files(self) -> Component:
        return find_vae(self.settings.vae, self.files)

    @cached_property
    def llm_config(self) -> dict[str, Any]:
        """The decoder's config, as an export should hold it."""
        config = self.files.json(LLM_CONFIG) if self.is_checkpoint else self.files.config
        shape = _parsed(DecoderShape, config, self.files)
        layers = self.settings.layers
        if layers and layers > shape.num_hidden_layers:
            raise ConfigError(f"model.layers is {layers}, but {self.files} has {shape.num_hidden_layers}.")
        is_short = shape.vocab_size < self.tokens.size
        if self.is_checkpoint:
            if is_short:
                raise ModelError(
                    f"{self.files}: with BAGEL's four special tokens its tokenizer has {self.tokens.size:,} ids, "
                    f"but its vocab_size is {shape.vocab_size:,}."
                )
            return config | ({"num_hidden_layers": layers} if layers else {})
        if config.get("model_type") not in DECODER_TYPES:
            raise ModelError(
                f"model.source: {self.files} is a {config.get('model_type')} model. BAGEL's decoder can start from "
                f"{', '.join(DECODER_TYPES)}."
            )
        grown = math.ceil(self.tokens.size / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
        return shape.model_dump(exclude={"rope_type"}, exclude_none=True) | {
            "model_type": "qwen2",
            "vocab_size": grown if is_short else shape.vocab_size,
            "num_hidden_layers": layers or shape.num_hidden_layers,
            "tie_word_embeddings": False,
        }

    @cached_property
    def vit_config(self) -> dict[str, Any]:
        """The ViT's config. By the official convention it counts SigLIP's last layer, which BAGEL leaves out."""
        if self.is_checkpoint:
            return self.files.json(VIT_CONFIG)
        config = self._vit_files.config
        if not str(config.get("model_type")).startswith("siglip"):
            raise ModelError(f"model.vit: {self._vit_files} is a {config.get('model_type')} model, not a SigLIP.")
        shape = _parsed(VitShape, config.get("vision_config") or config, self._vit_files)
        return shape.model_dump() | {"model_type": "siglip_vision_model"}

    @cached_property
    def weight_files(self) -> list[Path]:
        """A checkpoint's safetensors files. The moving average is preferred, as the official code samples from it."""
        average = self.files.file(WEIGHTS_FILE)
        return [average] if average else [path for path in self.files.weight_files if path.suffix == ".safetensors"]

    @cached_property
    def stored(self) -> StoredWeights | None:
        """A checkpoint's tensors, unless the run starts from others."""
        if not self.is_checkpoint or self.settings.init == "random":
            return None
        return StoredWeights(str(self.files), self.weight_files)

    def _side(self, tensor: str, default: int, *, key: str | None = None, axis: int = 0, per_cell: int = 1) -> int:
        """The side of the square that a stored tensor was made for: its `axis` has `per_cell` values for each cell.

        The setting `key` may not contradict it. Without the tensor, that setting or the `default` decides.
        """
        wanted: int | None = getattr(self.settings, key) if key else None
        if self.stored is None or len(self.stored.shapes.get(tensor, ())) != 2:
            return wanted or default
        side = max(math.isqrt(self.stored.shapes[tensor][axis] // per_cell), 1)
        if wanted and wanted != side:
            raise ConfigError(
                f"model.{key} is {wanted}, but {tensor} in {self.files} was made for {side}. Unset model.{key}."
            )
        return side

    @cached_property
    def architecture(self) -> BagelArchitecture:
        vit = _parsed(VitShape, self.vit_config, self._vit_files)
        vae = ImageAutoencoder(self.vae_files)
        last_layer = f"{VIT}.encoder.layers.{vit.num_hidden_layers - 1}.layer_norm1.weight"
        has_last_layer = self.stored is not None and last_layer in self.stored.shapes
        used_layers = vit.num_hidden_layers if has_last_layer else vit.num_hidden_layers - 1
        vit_positions = f"{VIT}.embeddings.position_embedding.weight"
        shape = BagelArchitecture(
            decoder=_parsed(DecoderShape, self.llm_config, self.files),
            vit=vit.model_copy(update={"num_hidden_layers": used_layers}),
            vit_grid=self._side(vit_positions, vit.image_size // vit.patch_size),
            latent_grid=self._side(LATENT_TABLE, _OFFICIAL_LATENT_GRID, key="max_latent_size"),
            latent_channels=vae.channels,
            latent_patch_size=self._side(
                "vae2llm.weight", _OFFICIAL_LATENT_PATCH, key="latent_patch_size", axis=1, per_cell=vae.channels
            ),
            vae_stride=vae.stride,
        )
        taken = self.stored.shapes.get("vae2llm.weight", ())[1:] if self.stored else ()
        if taken and taken != (shape.slot_size,):
            raise ModelError(
                f"{self.files} takes {taken[0]} values for each latent patch, which the {vae.channels} channels of "
                f"{self.vae_files} cannot fill. Use the autoencoder that it was trained with."
            )
        return shape

    @cached_property
    def parameter_shapes(self) -> dict[str, Shape]:
        return parameter_shapes(self.architecture)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shapes of all that an export holds: the parameters, and the position tables if the source has them."""
        shapes = dict(self.parameter_shapes)
        for name, side in self.architecture.tables.items():
            if self.stored is None or name in self.stored.shapes:
                shapes[name] = (side**2, self.architecture.decoder.hidden_size)
        return shapes

    @cached_property
    def weights(self) -> Weights:
        """The starting weights, downloaded and checked against the configs."""
        layers = self.settings.layers
        if self.stored:
            self.stored.require_exactly(self.shapes, past_layers(self.stored, layers))
            return self.stored
        if self.settings.init == "random":
            return FreshWeights(self.architecture, self._seed)
        return AssembledWeights(self.architecture, self._seed, self.files.weights, self._vit_files.weights, layers)

    def tensor(self, name: str) -> Tensor:
        """One whole starting tensor, by its official name."""
        side = self.architecture.tables.get(name)
        if side:
            return position_table(side, self.architecture.decoder.hidden_size)
        values = self.weights.read(whole(name, self.shapes[name]))
        assert values is not None
        return values

    def identity(self) -> dict[str, Any]:
        """What must stay the same about the model for a run to resume."""
        settings = self.settings
        shape = self.architecture
        is_assembled = isinstance(self.weights, AssembledWeights)
        sources = [self.files.weights, self._vit_files.weights] if is_assembled else [self.stored]
        weights = [source.fingerprint for source in sources if source]
        described = [shape.decoder.model_dump(), shape.vit.model_dump(), self.tokens.fingerprint, weights]
        return {
            "model.init": settings.init,
            "model.layers": settings.layers,
            "model.source": "sha256:" + hashlib.sha256(json.dumps(described).encode()).hexdigest(),
            "model.vae": self.vae_files.fingerprint,
            "model.max_latent_size": shape.latent_grid,
            "model.latent_patch_size": shape.latent_patch_size,
        }
