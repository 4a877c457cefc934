"""A decoder's shape, in the same terms for every model family."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

ATTENTION = "*"
MLP = "-"
MOE = "E"
MAMBA = "M"


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding."""

    frequencies: Tensor
    """The angle by which each pair of a head's channels turns from one position to the next."""
    magnitude: float = 1.0
    """Multiplies the cosines and sines, as YaRN does."""


@dataclass(frozen=True)
class Attention:
    """The shape of grouped-query attention."""

    heads: int
    key_heads: int
    head_size: int
    rope: Rope | None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    windows: dict[int, int] = field(default_factory=dict)
    """The sliding window of each block that has one."""


@dataclass(frozen=True)
class Mlp:
    """The shape of a dense MLP, or of one expert."""

    width: int
    activation: Literal["swiglu", "squared_relu"] = "swiglu"
    bias: bool = False

    @property
    def inputs(self) -> tuple[int, ...]:
        """The sizes of the projections that are fused into the first layer."""
        return (self.width,) * (2 if self.activation == "swiglu" else 1)


@dataclass(frozen=True)
class Moe:
    """The shape and the routing of a mixture of experts."""

    experts: int
    active: int
    """How many experts each token goes to."""
    expert: Mlp
    shared: Mlp | None = None
    """An expert that every token goes to, beside the routed ones."""
    scores: Literal["softmax", "biased_sigmoid"] = "softmax"
    normalise: bool = True
    """Whether a token's weights for its experts are scaled to add up to 1."""
    scale: float = 1.0
    """Multiplies those weights."""
    groups: int = 1
    active_groups: int = 1
    """A token's experts come from this many of the `groups`."""
    balance_weight: float = 0.0
    """The coefficient of the auxiliary load-balancing loss."""
    latent_size: int | None = None
    """The routed experts work at this width, between two projections that they share."""
    latent_bias: bool = False


@dataclass(frozen=True)
class Mamba:
    """The shape of a Mamba-2 layer."""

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
    """All that Bridge needs to know of a decoder to build it from Megatron's layers."""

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
        """The symbols of all Megatron layers, in order."""
        return "".join(self.blocks)

    def block_of(self, layer: int) -> int:
        """The number of the block that holds a Megatron layer."""
        block_of_each_layer = [number for number, block in enumerate(self.blocks) for _ in block]
        return block_of_each_layer[layer]

    def stage_sizes(self, count: int, blocks_per_stage: list[int] | None = None) -> list[int]:
        """The number of blocks on each pipeline stage. By default the last, which also has the head, gets fewest."""
        even, extra = divmod(len(self.blocks), count)
        return blocks_per_stage or [even + 1 if stage < extra else even for stage in range(count)]

    def stages(self, count: int, blocks_per_stage: list[int] | None = None) -> list[str]:
        """The pattern of each pipeline stage."""
        patterns = []
        start = 0
        for size in self.stage_sizes(count, blocks_per_stage):
            patterns.append("".join(self.blocks[start : start + size]))
            start += size
        return patterns
