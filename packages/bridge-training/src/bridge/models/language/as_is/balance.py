"""The load-balancing loss of a transformers model's experts, taken per row as on Megatron's layers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bridge.models.language.as_is.passes import decoder_of, size_of
from bridge.models.language.as_is.rows import current_rows
from bridge.nn.balance import choice_counts, imbalance_slopes, token_weights
from bridge.nn.segments import Segments


def balance_weight(model: Any) -> float:
    config = model.config.get_text_config()
    return float(getattr(config, "router_aux_loss_coef", None) or 0) if active_experts(config) else 0.0


def active_experts(config: Any) -> int:
    """For each token, or 0 if the config does not say."""
    return max(size_of(config, key) for key in ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk"))


def find_routers(model: Any) -> Iterator[tuple[str, int]]:
    """The modules whose output transformers would record as `router_logits`, and which of their outputs that is."""
    recordable = getattr(decoder_of(model).base_model, "_can_record_outputs", None) or {}
    recorder = recordable.get("router_logits")
    kind = getattr(recorder, "target_class", recorder)
    if not isinstance(kind, type):
        return
    place = getattr(recorder, "layer_name", None) or ""
    for name, module in model.named_modules():
        if isinstance(module, kind) and place in name:
            yield name, getattr(recorder, "index", 1)


def router_logits(module: Any, output: Any) -> Tensor:
    logits = output[module.place_of_logits] if isinstance(output, tuple) else output
    return logits.flatten(0, -2)


def _slopes(scores: Tensor, active_experts: int) -> Tensor:
    """The gradient of the current rows' loss by the scores, in which it is linear. Notes that loss with the rows."""
    rows = current_rows()
    if rows is None or rows.weights is None:
        return torch.zeros_like(scores)
    real = torch.cat(rows.split(scores.unflatten(0, rows.shape)))
    segments = rows.segments or Segments.of(rows.lengths).to(scores.device)
    counts = choice_counts(real, real.topk(active_experts).indices, segments.ids, len(rows.lengths))
    slopes = imbalance_slopes(counts, segments.ids, token_weights(segments, rows.weights))
    rows.imbalances.append((real * slopes).sum())
    return rows.join(slopes.split(rows.lengths)).flatten(0, 1)


# An operator, since a compiled block cannot ask for the current rows.
@torch.library.custom_op("bridge::balanced", mutates_args=())
def _balanced(scores: Tensor, outputs: list[Tensor], active_experts: int, weight: float) -> list[Tensor]:
    """The weighted loss's gradient, and then the router's `outputs` again. Their backward pass applies it."""
    return [_slopes(scores, active_experts).contiguous() * weight, *(output.clone() for output in outputs)]


@_balanced.register_fake
def _balanced_shapes(scores: Tensor, outputs: list[Tensor], active_experts: int, weight: float) -> list[Tensor]:
    return [scores.new_empty(scores.shape), *(output.clone() for output in outputs)]


def _keep_slopes(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.save_for_backward(output[0])


def _balanced_gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor, list[Tensor], None, None]:
    return ctx.saved_tensors[0], grads[1:], None, None


_balanced.register_autograd(_balanced_gradients, setup_context=_keep_slopes)


def _add_imbalance(module: Any, inputs: Any, output: Any) -> Any:
    scores = router_logits(module, output).float().softmax(-1)
    values = list(output) if isinstance(output, tuple) else [output]
    places = [place for place, value in enumerate(values) if isinstance(value, Tensor) and value.is_floating_point()]
    _, *copies = _balanced(scores, [values[place] for place in places], module.active_experts, module.balance_weight)
    for place, copy in zip(places, copies, strict=True):
        values[place] = copy
    return tuple(values) if isinstance(output, tuple) else values[0]


def watch_routers(model: Any) -> list[nn.Module]:
    """From now on the backward pass also minimises the mean of the routers' losses, times `balance_weight`."""
    found = list(find_routers(model))
    routers = []
    for name, place in found:
        router = model.get_submodule(name)
        router.place_of_logits = place
        router.active_experts = active_experts(model.config.get_text_config())
        router.balance_weight = balance_weight(model) / len(found)
        router.register_forward_hook(_add_imbalance)
        routers.append(router)
    return routers
