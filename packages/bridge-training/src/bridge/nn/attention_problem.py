"""What every attention kernel is given, and what it must offer."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor


@dataclass(frozen=True)
class AttentionProblem:
    """Everything about one call of attention but its queries, keys and values."""

    lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    boundaries: Tensor
    """On the device, as in `Segments`."""
    key_boundaries: Tensor
    causal: bool
    window: int | None
    scale: float
    soft_cap: float | None


class Attended(NamedTuple):
    output: Tensor
    """[tokens, heads, size]."""
    log_total: Tensor
    """[tokens, heads] in fp32: the log of each query's summed exponentials."""


type Gradients = tuple[Tensor, Tensor, Tensor]
"""Of the queries, the keys and the values."""


class AttentionKernel(Protocol):
    """Keys and values may have fewer heads than the queries. A kernel knows nothing of sinks."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, problem: AttentionProblem) -> Attended: ...

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, attended: Attended, problem: AttentionProblem
    ) -> Gradients:
        """Takes each probability as exp(score - log total), so a sink is one more term in `attended.log_total`."""
        ...
