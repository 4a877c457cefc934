"""A decoder's shape, in terms that no family owns."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

ATTENTION, MLP, MOE, MAMBA = "*", "-", "E", "M"


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    magnitude: float = 1.0


@dataclass(frozen=True)
class Attention:
    heads: int
    key_heads: int
    head_size: int
    rope: Rope | None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    windows: dict[int, int] = field(default_factory=dict)
    """By block, for those with a sliding window."""


@dataclass(frozen=True)
class Mlp:
    width: int
    activation: Literal["swiglu", "squared_relu"] = "swiglu"
    bias: bool = False

    @property
    def inputs(self) -> tuple[int, ...]:
        """The sizes of the projections that are fused into the first layer."""
        return (self.width,) * (2 if self.activation == "swiglu" else 1)


@dataclass(frozen=True)
class Moe:
    experts: int
    active: int
    expert: Mlp
    shared: Mlp | None = None
    scores: Literal["softmax", "biased_sigmoid"] = "softmax"
    normalise: bool = True
    scale: float = 1.0
    groups: int = 1
    active_groups: int = 1
    balance_weight: float = 0.0
    latent_size: int | None = None
    """The routed experts work at this width, between two projections that they share."""
    latent_bias: bool = False


@dataclass(frozen=True)
class Mamba:
    heads: int
    head_size: int
    groups: int
    state_size: int
    convolution_width: int
    convolution_bias: bool
    bias: bool
    step_limits: tuple[float, float]


@dataclass(frozen=True)
class Architecture:
    blocks: tuple[str, ...]
    """For each layer of the source model, its Megatron layers: `*` attention, `-` MLP, `E` MoE, `M` Mamba."""
    hidden_size: int
    vocab_size: int
    tied_embeddings: bool
    norm_eps: float
    attention: Attention
    mlp: Mlp
    moe: Moe | None = None
    mamba: Mamba | None = None

    @property
    def pattern(self) -> str:
        return "".join(self.blocks)

    def block_of(self, layer: int) -> int:
        return [number for number, block in enumerate(self.blocks) for _ in block][layer]

    def stage_sizes(self, count: int, blocks_per_stage: list[int] | None = None) -> list[int]:
        """The number of blocks on each pipeline stage. By default the last, which also has the head, gets fewest."""
        even, extra = divmod(len(self.blocks), count)
        return blocks_per_stage or [even + (stage < extra) for stage in range(count)]

    def stages(self, count: int, blocks_per_stage: list[int] | None = None) -> list[str]:
        """The pattern of each pipeline stage."""
        blocks = iter(self.blocks)
        sizes = self.stage_sizes(count, blocks_per_stage)
        return ["".join(next(blocks) for _ in range(size)) for size in sizes]
