"""Refuses settings for adapters and 4-bit weights that a model cannot take. Needs no weights."""

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.spec import ModelSpec
from bridge.assembly.stacked_adapters import PARTS
from bridge.errors import ConfigError, ModelError, did_you_mean
from bridge.training.config import ConfigContainer


def check_quantisation(spec: ModelSpec, config: ConfigContainer) -> None:
    if config.model.quantize is None:
        return
    if spec.adapters is None:
        raise ConfigError("model.quantize=nf4 freezes the weights that it holds in 4 bits. Add lora.rank=16.")
    if not spec.quantisable:
        raise ConfigError("model.quantize=nf4: this model has no frozen linear layer to hold in 4 bits.")


def check_adapters(spec: ModelSpec, config: ConfigContainer) -> list[str]:
    """Returns notices."""
    plan = spec.plan
    if plan is None:
        return []
    if config.model.init == "random":
        raise ConfigError("LoRA would leave the random weights of model.init=random frozen. Unset one of them.")
    _check_targets(spec, plan)
    _check_whole_modules(spec, plan)
    _check_experts(spec, plan, config)
    plan.require_stored(spec.adapter_shapes)

    notices = []
    if spec.expert_stacks and not spec.adapted_stacks:
        notices.append("LoRA adapts no routed expert and no router; lora.targets=all-linear,experts adds the experts")
    unloadable = [layer for layer in spec.linear_layers if spec.is_adapted(layer) and not spec.is_default_target(layer)]
    if unloadable:
        notices.append(f"PEFT refuses an adapter on {unloadable[0]}, so export this run merged")
    return notices


def _check_targets(spec: ModelSpec, plan: AdapterPlan) -> None:
    layers = [layer for layer in spec.linear_layers if not spec.is_frozen(f"{layer}.weight")]
    for target in plan.targets or ():
        if not any(plan.matches(target, layer) for layer in layers) and not spec.stacks_named_by(target):
            kinds = {layer.rpartition(".")[2] for layer in layers}
            advice = did_you_mean(target, kinds | {"experts"} if spec.expert_stacks else kinds)
            raise ConfigError(f"lora.targets: {target} is no layer that takes an adapter. {advice}")
    for layer in filter(spec.is_adapted, spec.linear_layers):
        if (plan.rank_of(layer), plan.scale_of(layer)) != (plan.rank, plan.scale):
            raise ModelError(
                f"lora.adapter uses rank_pattern or alpha_pattern on {layer}. Bridge implements them for experts only."
            )


def _check_whole_modules(spec: ModelSpec, plan: AdapterPlan) -> None:
    names = {name: plan.loaded_name(name) for name in spec.shapes}
    for module in plan.train_whole if plan.stored is None else ():
        held = [name for name, loaded in names.items() if plan.lies_in(loaded, module)]
        if not held and not any(plan.lies_in(alias, module) for alias in spec.tied_names):
            modules = {part for loaded in names.values() for part in loaded.split(".")[:-1] if not part.isdigit()}
            raise ConfigError(f"lora.train_whole: {module} is no module with weights. {did_you_mean(module, modules)}")
        if held and all(map(spec.is_frozen, held)):
            raise ConfigError(f"lora.train_whole: {module} lies in a part of the model that is frozen.")
    if plan.train_whole and not spec.adapter_shapes:
        raise ConfigError("lora.train_whole leaves no layer for an adapter. Unset lora.rank to train without any.")
    for name, shape in spec.shapes.items():
        stored = plan.stored_whole_shape(name)
        if stored not in (None, shape):
            raise ConfigError(
                f"lora.adapter has {name} in the shape {stored}, but the model's is {shape}. "
                "Give the model.source and model.add_tokens that it was trained with."
            )


def _check_experts(spec: ModelSpec, plan: AdapterPlan, config: ConfigContainer) -> None:
    if config.lora.expert_rank and not spec.adapted_stacks:
        raise ConfigError("lora.expert_rank is for routed experts, and lora.targets names none. Add experts to it.")
    if spec.adapted_stacks and (plan.dora or plan.dropout):
        raise ConfigError("As in PEFT, adapters on routed experts take neither lora.dora nor lora.dropout.")
    for stack, parts in spec.adapted_stacks.items():
        if 0 < len(parts) < len(PARTS[stack.rpartition(".")[2]]):
            raise ConfigError("lora.targets: an expert's gate and up projections share one adapter. Name both.")
