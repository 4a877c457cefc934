"""How attention turns the product of a query and a key into a score."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scoring:
    scale: float | None = None
    """Multiplies each product. Unset, one over the root of the head size."""
    soft_cap: float | None = None
    """Scores are squashed by a tanh to lie within this of zero, as in Gemma 2."""
    sinks: Tensor | None = None
    """[heads]: the score of one more key, whose value is zero, as in gpt-oss."""

    def scale_for(self, query: Tensor) -> float:
        return query.shape[-1] ** -0.5 if self.scale is None else self.scale


PLAIN = Scoring()


def soft_capped(values: Tensor, cap: float | None) -> Tensor:
    return values if cap is None else (values / cap).tanh() * cap


def add_sinks(output: Tensor, log_total: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Corrects the results of a kernel that knows no sinks. Given these, its backward pass needs no change.

    `log_total` is [tokens, heads]: the log of each query's summed exponentials.
    """
    corrected_total = torch.logaddexp(log_total, sinks.float())
    share_of_keys = (log_total - corrected_total).exp()
    return (output * share_of_keys[..., None]).to(output.dtype), corrected_total


def sink_gradient(grad_output: Tensor, output: Tensor, log_total: Tensor, sinks: Tensor) -> Tensor:
    """Takes what `add_sinks` gave."""
    share_of_sink = (sinks.float() - log_total).exp()
    pull = (grad_output.float() * output.float()).sum(-1)
    return -(share_of_sink * pull).sum(0).to(sinks.dtype)
