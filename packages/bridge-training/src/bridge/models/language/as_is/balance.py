"""The load-balancing loss of a transformers model's experts, taken per row as on Megatron's layers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bridge.models.language.as_is.passes import decoder_of, size_of
from bridge.models.language.as_is.rows import current_rows
from bridge.nn.balance import choice_counts, imbalance
from bridge.nn.compiling import uncompiled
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


@uncompiled
def _add_imbalance(module: Any, inputs: Any, output: Any) -> None:
    rows = current_rows()
    if rows is None or rows.weights is None:
        return
    logits = torch.cat(rows.split(router_logits(module, output).unflatten(0, rows.shape)))
    segments = rows.segments or Segments.of(rows.lengths).to(logits.device)
    scores = logits.float().softmax(-1)
    counts = choice_counts(scores, scores.topk(module.active_experts).indices, segments.ids, len(rows.lengths))
    rows.imbalances.append(imbalance(scores, counts, segments.ids, segments, rows.weights))


def watch_routers(model: Any) -> list[nn.Module]:
    routers = []
    for name, place in find_routers(model):
        router = model.get_submodule(name)
        router.place_of_logits = place
        router.active_experts = active_experts(model.config.get_text_config())
        router.register_forward_hook(_add_imbalance)
        routers.append(router)
    return routers
