"""Which layers LoRA adapts."""

import re
from collections.abc import Iterable
from dataclasses import replace

from bridge.assembly.adapters import AdapterPlan, plan_adapters
from bridge.errors import ConfigError, did_you_mean
from bridge.models.bagel.architecture import DECODER, GENERATION
from bridge.models.bagel.config import BagelLoraConfig

_ADAPTABLE = re.compile(rf".*(_proj({GENERATION})?|\.fc[12])(?=\.weight$)")


def adaptable(tensors: Iterable[str]) -> list[str]:
    """The layers that can take an adapter: the linear layers of both experts, of the ViT and of the connector."""
    matches = [_ADAPTABLE.match(name) for name in tensors]
    return [match[0] for match in matches if match]


def _expert_of(layer: str) -> str:
    return "generation" if GENERATION in layer else "understanding"


def _is_target(plan: AdapterPlan, target: str, layer: str) -> bool:
    """`q_proj` names the generation expert's `q_proj_moe_gen` too."""
    return plan.matches(target, layer) or plan.matches(target, layer.replace(GENERATION, ""))


def plan_lora(config: BagelLoraConfig, tensors: Iterable[str]) -> AdapterPlan | None:
    """The run's adapters, with `lora.targets` and `lora.expert` resolved to a list of layers.

    Without targets, the whole decoder is adapted. A target such as `q_proj` means both experts', unless one is chosen.
    """
    plan = plan_adapters(config)
    if plan is None or plan.stored is not None:
        return plan
    layers = adaptable(tensors)
    if config.expert or plan.targets is None:
        layers = [layer for layer in layers if layer.startswith(DECODER)]
    if config.expert:
        layers = [layer for layer in layers if _expert_of(layer) == config.expert]
    if not plan.targets:
        return replace(plan, targets=sorted(layers))

    chosen = set()
    for target in plan.targets:
        found = {layer for layer in layers if _is_target(plan, target, layer)}
        if not found:
            kinds = {layer.rpartition(".")[2] for layer in layers}
            place = f" of the {config.expert} expert" if config.expert else ""
            raise ConfigError(
                f"lora.targets: {target} is no layer{place} that takes an adapter. {did_you_mean(target, kinds)}"
            )
        chosen |= found
    return replace(plan, targets=sorted(chosen))
