"""Self-attention and the MLP. Hidden states are [tokens, 1, hidden size], as everywhere in Megatron."""

from torch import Tensor, nn

from bridge.models.language.architecture import Mlp
from bridge.models.language.blocks import Blocks
from bridge.models.language.pack import Pack
from bridge.nn.context import to_all_heads, to_all_tokens
from bridge.nn.functional import split_and_rotate, squared_relu, swiglu

ACTIVATIONS = {"swiglu": swiglu, "squared_relu": squared_relu}


class SelfAttention(nn.Module):
    def __init__(self, blocks: Blocks, layer: int) -> None:
        super().__init__()
        shape = blocks.architecture.attention
        ranks = blocks.groups.tp.size()
        self.heads = (shape.heads // ranks, shape.key_heads // ranks, shape.key_heads // ranks)
        self.head_size = shape.head_size
        self.eps = blocks.architecture.norm_eps
        self.context = blocks.groups.cp
        self.window = shape.windows.get(blocks.architecture.block_of(layer))
        self.linear_qkv = blocks.column(tuple(n * ranks * shape.head_size for n in self.heads), shape.qkv_bias)
        self.q_layernorm = blocks.norm(shape.head_size) if shape.qk_norm else None
        self.k_layernorm = blocks.norm(shape.head_size) if shape.qk_norm else None
        self.linear_proj = blocks.row(shape.heads * shape.head_size, shape.output_bias)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        qkv = self.linear_qkv(hidden)[0].view(-1, sum(self.heads), self.head_size)
        if pack.rotation is None:
            parts = qkv.split(self.heads, dim=1)
        else:
            norms = (
                (self.q_layernorm.weight, self.k_layernorm.weight) if self.q_layernorm and self.k_layernorm else None
            )
            parts = split_and_rotate(qkv, *pack.rotation, self.heads, norms, self.eps)
        query, key, value = (to_all_tokens(part, self.context) for part in parts)
        attended = pack.mixing.attend(self, query, key, value, pack.segments, self.window)
        attended = to_all_heads(attended, self.context)
        return self.linear_proj(attended.flatten(1)[:, None])[0]


class FeedForward(nn.Module):
    def __init__(self, blocks: Blocks, shape: Mlp) -> None:
        super().__init__()
        self.linear_fc1 = blocks.column(shape.inputs, shape.bias)
        self.activation = ACTIVATIONS[shape.activation]
        self.linear_fc2 = blocks.row(shape.width, shape.bias)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        return self.linear_fc2(self.activation(self.linear_fc1(hidden)[0]))[0]
