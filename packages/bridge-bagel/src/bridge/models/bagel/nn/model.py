"""BAGEL: text, ViT patches and noised latents in; the next token and the latents' velocity out."""

from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.diffusion import flow
from bridge.models.bagel.architecture import DECODER, BagelArchitecture
from bridge.models.bagel.nn.experts import BagelDecoder
from bridge.models.bagel.nn.pack import BagelPack
from bridge.models.bagel.nn.parts import BagelParts
from bridge.models.bagel.nn.vision import Attention, GeluMlp, Vit
from bridge.nn.loss import summed_loss, token_losses

TIME_FEATURES = 256


class GridEmbedding:
    """The fixed embedding of a cell: sines and cosines of its column, then of its row."""

    def __init__(self, side: int, width: int, dtype: torch.dtype, device: torch.device | None = None) -> None:
        frequencies = 10_000 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
        angles = torch.arange(side)[:, None] * frequencies
        self._lines = torch.cat([angles.sin(), angles.cos()], dim=1).float().to(device, dtype)

    def __call__(self, cells: Tensor) -> Tensor:
        side = len(self._lines)
        return torch.cat([self._lines[cells % side], self._lines[cells // side]], dim=1)


class Bagel(nn.Module):
    def __init__(self, parts: BagelParts, shape: BagelArchitecture) -> None:
        super().__init__()
        self.parts = parts
        self.shape = shape
        width = shape.decoder.hidden_size
        words = shape.decoder.vocab_size
        self.embed_tokens = parts.vocabulary_table(f"{DECODER}.embed_tokens", words, width)
        self.vit = Vit(parts, shape)
        self.connector = GeluMlp(parts, "connector", shape.vit.hidden_size, width, width)
        self.vae2llm = parts.linear(shape.slot_size, {"vae2llm": width})
        self.time_fc1 = parts.linear(TIME_FEATURES, {"time_embedder.mlp.0": width})
        self.time_fc2 = parts.linear(width, {"time_embedder.mlp.2": width})
        self.backbone = BagelDecoder(parts, shape.decoder)
        self.llm2vae = parts.linear(width, {"llm2vae": shape.slot_size})
        self.lm_head = parts.vocabulary_table("language_model.lm_head", words, width)
        self.vit_grid = GridEmbedding(shape.vit_grid, width, parts.dtype, parts.device)
        self.latent_grid = GridEmbedding(shape.latent_grid, width, parts.dtype, parts.device)

    @property
    def head(self) -> Tensor:
        return self.lm_head.get_parameter("weight")

    def real_values_of(self, module: nn.Module, like: Tensor) -> Callable[[Tensor], Tensor]:
        """For inspection: how to cut the padding from a module's input or output in the current pack."""
        if module not in self._kinds:
            return lambda values: values
        is_real = self._is_real[self._kinds[module]]
        is_real = is_real if len(like) == len(is_real) else self._share.own(is_real)
        return lambda values: values[is_real]

    @cached_property
    def _kinds(self) -> dict[nn.Module, str]:
        layers = self.backbone.layers
        norms = self.backbone.norms
        holders = {
            "text": [self.embed_tokens],
            "patches": [self.vit, self.connector],
            "understanding": [norms[0], *(layer.get_submodule("understanding") for layer in layers)],
            "generation": [norms[1], *(layer.get_submodule("generation") for layer in layers)],
        }
        holders["generation"] += [self.vae2llm, self.time_fc1, self.time_fc2]
        return {module: kind for kind, parts in holders.items() for part in parts for module in part.modules()}

    def embed_patches(self, patches: Tensor, cells: Tensor, attention: Attention) -> Tensor:
        return self.connector(self.vit(patches.to(self.parts.dtype), cells, attention)) + self.vit_grid(cells)

    def embed_latents(self, latents: Tensor, levels: Tensor, cells: Tensor) -> Tensor:
        """`levels` has one for each slot, or one for all."""
        features = flow.sinusoids(levels, TIME_FEATURES).to(self.parts.dtype)
        time = self.time_fc2(F.silu(self.time_fc1(features)[0]))[0]
        return self.vae2llm(latents.to(self.parts.dtype))[0] + time + self.latent_grid(cells)

    def forward(self, pack: BagelPack, clean: Tensor, per_label: bool = False) -> tuple[Tensor, Tensor]:
        """Takes the latents of all slots. Gives the summed cross entropy, and squared errors [own noised slots, size].

        Every parameter takes part whatever the pack lacks, so all ranks reduce the same gradients.
        """
        self._share = pack.share
        self._is_real = pack.is_real
        clean = pack.share.own(clean)
        patches = self.embed_patches(pack.patches, pack.patch_cells, pack.vit_attention)
        latents = self.embed_latents(flow.noised(clean, pack.noise, pack.levels[:, None]), pack.levels, pack.slot_cells)
        understood, generated = self.backbone(
            [torch.cat([self.embed_tokens(pack.text_ids), patches]), latents],
            [pack.understanding_positions, pack.generation_positions],
            [pack.attention] * len(self.backbone.layers),
        )
        labelled = self.parts.all_tokens(understood).index_select(0, pack.label_rows)
        vocabulary = self.parts.vocabulary(self.shape.decoder.vocab_size)
        cross_entropy = (token_losses if per_label else summed_loss)(labelled, self.head, pack.labels, vocabulary)
        predicted = self.llm2vae(generated.index_select(0, pack.noised_rows))[0]
        return cross_entropy, (predicted.float() - flow.velocity(clean, pack.noise)[pack.noised_rows]).square()
