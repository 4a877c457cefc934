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
    """The linear layers of both experts, the ViT's layers and the connector."""
    return [match[0] for match in map(_ADAPTABLE.match, tensors) if match]


def plan_lora(config: BagelLoraConfig, tensors: Iterable[str]) -> AdapterPlan | None:
    """Without targets, all of the decoder. A target such as `q_proj` means both experts', unless one is chosen."""
    plan = plan_adapters(config)
    if plan is None or plan.stored is not None:
        return plan
    modules = adaptable(tensors)
    if config.expert or plan.targets is None:
        experts = [config.expert == "generation"] if config.expert else [False, True]
        modules = [module for module in modules if module.startswith(DECODER) and (GENERATION in module) in experts]
    names = {module: {module, module.replace(GENERATION, "")} for module in modules}
    chosen = set() if plan.targets else set(modules)
    for target in plan.targets or ():
        if not (found := {module for module in modules if any(plan.matches(target, name) for name in names[module])}):
            kinds = {module.rpartition(".")[2] for module in modules}
            place = f" of the {config.expert} expert" if config.expert else ""
            raise ConfigError(
                f"lora.targets: {target} is no layer{place} that takes an adapter. {did_you_mean(target, kinds)}"
            )
        chosen |= found
    return replace(plan, targets=sorted(chosen))
