"""SigLIP on the patches of many images of any size, and the connector to the decoder."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from bridge.models.bagel.architecture import VIT, BagelArchitecture, VitShape
from bridge.models.bagel.nn.parts import BagelParts

type Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class GeluMlp(nn.Module):
    def __init__(self, parts: BagelParts, name: str, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.fc1 = parts.column(inputs, {f"{name}.fc1": width})
        self.fc2 = parts.row(width, {f"{name}.fc2": outputs})

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)[0], approximate="tanh"))[0]


class VitLayer(nn.Module):
    def __init__(self, parts: BagelParts, name: str, shape: VitShape) -> None:
        super().__init__()
        width = shape.hidden_size
        self.head_size = shape.hidden_size // shape.num_attention_heads
        self.layer_norm1 = parts.norm(f"{name}.layer_norm1", width, shape.layer_norm_eps, bias=True)
        self.qkv_proj = parts.column(width, {f"{name}.self_attn.{kind}_proj": width for kind in "qkv"})
        self.out_proj = parts.row(width, {f"{name}.self_attn.out_proj": width})
        self.layer_norm2 = parts.norm(f"{name}.layer_norm2", width, shape.layer_norm_eps, bias=True)
        self.mlp = GeluMlp(parts, f"{name}.mlp", width, shape.intermediate_size, width)

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        qkv = self.qkv_proj(self.layer_norm1(x))[0].unflatten(1, (3, -1, self.head_size))
        x = x + self.out_proj(attention(*qkv.unbind(1)).flatten(1))[0]
        return x + self.mlp(self.layer_norm2(x))


class Vit(nn.Module):
    def __init__(self, parts: BagelParts, architecture: BagelArchitecture) -> None:
        super().__init__()
        shape = architecture.vit
        width = shape.hidden_size
        cells = architecture.vit_grid**2
        self.patch_embedding = parts.linear(3 * shape.patch_size**2, {f"{VIT}.embeddings.patch_embedding": width})
        self.position_embedding = parts.table(f"{VIT}.embeddings.position_embedding", cells, width)
        self.layers = nn.ModuleList(
            VitLayer(parts, f"{VIT}.encoder.layers.{number}", shape) for number in range(shape.num_hidden_layers)
        )
        self.post_layernorm = parts.norm(f"{VIT}.post_layernorm", width, shape.layer_norm_eps, bias=True)

    def forward(self, patches: Tensor, cells: Tensor, attention: Attention) -> Tensor:
        x = self.patch_embedding(patches)[0] + self.position_embedding(cells)
        for layer in self.layers:
            x = layer(x, attention)
        return self.post_layernorm(x)
