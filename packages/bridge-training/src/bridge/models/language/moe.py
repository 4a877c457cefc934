"""Routed experts. Expert parallelism divides the experts; tensor parallelism divides the tokens they get."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.models.language.architecture import MOE, Moe
from bridge.models.language.blocks import Blocks
from bridge.models.language.dense import ACTIVATIONS, FeedForward
from bridge.models.language.pack import Pack
from bridge.nn import balance
from bridge.nn.layers import mark, new_parameter, replicated
from bridge.nn.routing import run_experts
from bridge.nn.stacks import StackHost


class Router(nn.Module):
    def __init__(self, blocks: Blocks, shape: Moe) -> None:
        super().__init__()
        self.shape = shape
        self.routed_experts = shape.experts  # inspection counts the choices of such a module
        self.weight = replicated(blocks.config, shape.experts, blocks.architecture.hidden_size, dtype=torch.float32)
        if shape.scores == "biased_sigmoid":
            self.expert_bias = new_parameter(blocks.config, shape.experts, dtype=torch.float32).requires_grad_(False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Every expert's score, the chosen experts, and their weights."""
        shape = self.shape
        logits = F.linear(x.float(), self.weight)
        scores = logits.softmax(-1) if shape.scores == "softmax" else logits.sigmoid()
        merit = scores.detach() if shape.scores == "softmax" else scores.detach() + self.expert_bias
        if shape.active_groups < shape.groups:  # a group stands or falls by its two best experts
            grouped = merit.unflatten(1, (shape.groups, -1))
            worst = grouped.topk(2).values.sum(-1).topk(shape.groups - shape.active_groups, largest=False).indices
            merit = grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
        chosen = merit.topk(shape.active).indices
        weights = scores.gather(1, chosen)
        if shape.normalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return scores, chosen, weights * shape.scale


class GroupedLinear(nn.Module):
    stack_names = ("weight",)

    def __init__(self, blocks: Blocks, experts: int, outputs: tuple[int, ...], inputs: int) -> None:
        super().__init__()
        weight = new_parameter(blocks.config, experts // blocks.groups.ep.size(), sum(outputs), inputs)
        # `allreduce=False` has Megatron reduce these gradients over the ranks that hold the same experts.
        self.weight = mark(weight, allreduce=False, fused_sizes=outputs)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        return StackHost(self, "weight").product(x, counts)


class Experts(nn.Module):
    is_expert_parallel = True

    def __init__(self, blocks: Blocks, shape: Moe) -> None:
        super().__init__()
        hidden_size = shape.latent_size or blocks.architecture.hidden_size
        self.linear_fc1 = GroupedLinear(blocks, shape.experts, shape.expert.inputs, hidden_size)
        self.activation = ACTIVATIONS[shape.expert.activation]
        self.linear_fc2 = GroupedLinear(blocks, shape.experts, (hidden_size,), shape.expert.width)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        return self.linear_fc2(self.activation(self.linear_fc1(x, counts)), counts)


def _whole_linear(blocks: Blocks, inputs: int, outputs: int, bias: bool) -> nn.Linear:
    """Each tensor-parallel rank has a copy, for its own tokens."""
    linear = nn.Linear(inputs, outputs, bias, device="meta")
    linear.weight = replicated(blocks.config, outputs, inputs)
    if bias:
        linear.bias = replicated(blocks.config, outputs)
    return linear


class MixtureOfExperts(nn.Module):
    def __init__(self, blocks: Blocks, layer: int) -> None:
        super().__init__()
        assert blocks.architecture.moe is not None
        self.shape = blocks.architecture.moe
        groups = blocks.groups
        self.expert_group = groups.ep if groups.ep.size() > 1 else None
        self.token_group = groups.tp_cp if groups.tp_cp.size() > 1 else None
        self.token_parts = groups.tp_cp.size()
        self.token_part = groups.cp.rank() * groups.tp.size() + groups.tp.rank()
        self.moe_layers = blocks.architecture.pattern.count(MOE)
        self.router = Router(blocks, self.shape)
        self.experts = Experts(blocks, self.shape)
        self.shared_experts = FeedForward(blocks, self.shape.shared) if self.shape.shared else None
        self.to_latent: nn.Module = nn.Identity()
        self.from_latent: nn.Module = nn.Identity()
        if self.shape.latent_size:
            hidden_size = blocks.architecture.hidden_size
            self.to_latent = _whole_linear(blocks, hidden_size, self.shape.latent_size, self.shape.latent_bias)
            self.from_latent = _whole_linear(blocks, self.shape.latent_size, hidden_size, self.shape.latent_bias)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        x = hidden.squeeze(1)
        scores, chosen, weights = self.router(x)
        if self.shape.balance_weight:
            imbalance = self._imbalance(scores, chosen, pack)
            pack.balance_losses[0] = pack.balance_losses[0] + imbalance.detach()
            weights = balance.with_loss(weights, imbalance * self.shape.balance_weight)
        routed = run_experts(self.to_latent(x), chosen, weights, self.shape.experts, self.experts, self.expert_group)
        mixed = self.from_latent(routed.unsqueeze(1))
        return mixed if self.shared_experts is None else mixed + self.shared_experts(hidden, pack)

    def _own_tokens(self, per_token: Tensor) -> Tensor:
        return per_token.view(self.token_parts, -1)[self.token_part]

    def _imbalance(self, scores: Tensor, chosen: Tensor, pack: Pack) -> Tensor:
        """This rank's part of the loss."""
        assert pack.balance_weights is not None
        ids = self._own_tokens(pack.segments.ids)
        # One row more than there are, since a size of 1 would be compiled apart.
        counts = balance.choice_counts(scores, chosen, ids, len(pack.segments.boundaries))
        if self.token_group is not None:
            dist.all_reduce(counts, group=self.token_group)
        slopes = balance.imbalance_slopes(counts, ids, self._own_tokens(pack.balance_weights))
        return (scores * slopes).sum() / self.moe_layers
