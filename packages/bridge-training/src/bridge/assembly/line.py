"""From a model's description to one rank's trainable model. Every kind of model is built here."""

from collections.abc import Iterator

from torch import nn
from transformers.pytorch_utils import Conv1D

from bridge.assembly.compiling import compile_blocks
from bridge.assembly.recomputing import recompute_blocks
from bridge.assembly.spec import ModelSpec, Network, named_tensors
from bridge.nn.lora import Adapter, Host, LoraSettings, add_adapters
from bridge.nn.pieces import Layout, fill
from bridge.nn.weights import RandomWeights
from bridge.training.building import all_shapes
from bridge.training.config import ConfigContainer
from bridge.training.runtime.distributed import Runtime

_NOISE = ("dropout", "layerdrop", "jitter")


def assemble(spec: ModelSpec, config: ConfigContainer, runtime: Runtime) -> tuple[nn.Module, Layout]:
    """The model, and the parameters that its checkpoints hold."""
    with runtime.together():
        network = spec.construct(config, runtime)
    if not config.model.dropout:
        disable_dropout(network.module)
    base = _base_layout(network)
    adapters = _adapt(spec, network, runtime)
    _freeze(spec, base | adapters)
    if config.model.compile is True:
        compile_blocks(network.compiled_blocks)
    if config.model.recompute:
        recompute_blocks(network.blocks, config.model.backend == "te")
    _load_base(spec, base, config, runtime)
    _load_adapters(spec, network, base, adapters, config.train.seed)
    spec.finish(network, config)

    parameters = {tensor: pieces for tensor, pieces in base.items() if isinstance(tensor, nn.Parameter)}
    saved = {parameter: pieces for parameter, pieces in parameters.items() if spec.is_saved(pieces[0].name)}
    return network.module, saved | adapters


def disable_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and any(word in name for word in _NOISE):
                setattr(module, name, 0.0)


def _base_layout(network: Network) -> Layout:
    """A tied tensor goes by the first of its names."""
    layout: Layout = {}
    for name, tensor in named_tensors(network.module):
        if name in network.pieces:
            layout.setdefault(tensor, network.pieces[name])
    return layout


def _linear_layers(network: Network, runtime: Runtime) -> Iterator[tuple[str, Host]]:
    for path, module in list(network.module.named_modules()):
        kind = type(module).__name__
        if kind.endswith(("ColumnParallelLinear", "RowParallelLinear")):
            yield path, Host(module, "output" if "Column" in kind else "input", runtime.groups.tp)
        elif type(module) in (nn.Linear, Conv1D):
            yield path, Host(module, transposed=isinstance(module, Conv1D))


def _adapt(spec: ModelSpec, network: Network, runtime: Runtime) -> Layout:
    plan = spec.adapters
    if plan is None:
        return {}
    settings = LoraSettings(plan.rank, plan.scale, plan.dropout, plan.dora)
    layout: Layout = {}
    for path, host in _linear_layers(network, runtime):
        pieces = network.pieces.get(f"{path}.weight", [])  # a tied head has no weight of its own
        if pieces:
            layout |= add_adapters(host, pieces, spec.is_adapted, settings)
    if differing := all_shapes(layout, runtime).items() ^ spec.adapter_shapes.items():
        raise RuntimeError(f"{type(spec).__name__} and its network disagree about the adapter {min(differing)}.")
    return layout


def _freeze(spec: ModelSpec, layout: Layout) -> None:
    for tensor, pieces in layout.items():
        if not spec.is_trained(pieces[0].name):
            tensor.requires_grad_(False)


def _load_base(spec: ModelSpec, base: Layout, config: ConfigContainer, runtime: Runtime) -> None:
    needed = all_shapes(base, runtime)
    with runtime.together():
        weights = spec.open_weights(config, needed)
        if weights is not None:
            fill(base, weights)


def _load_adapters(spec: ModelSpec, network: Network, base: Layout, adapters: Layout, seed: int) -> None:
    plan = spec.adapters
    if plan is None:
        return
    if plan.stored is not None:
        whole = {tensor: pieces for tensor, pieces in base.items() if plan.stored_whole_shape(pieces[0].name)}
        fill(adapters | whole, plan)
        return
    fill(adapters, RandomWeights(seed, None))
    for module in network.module.modules():
        if isinstance(module, Adapter):
            module.reset_magnitude()
