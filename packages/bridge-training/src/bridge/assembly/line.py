"""From a model's description to one rank's trainable model. Every kind of model is built here."""

from torch import Tensor, nn

from bridge.assembly.compiling import compare_compiler_with_eager, compile_blocks, forget_other_layouts
from bridge.assembly.fp8 import quantise_frozen_weights, use_fp8
from bridge.assembly.hollow import hollow_parameters
from bridge.assembly.hosts import Hosts, adapt
from bridge.assembly.loading import Loader
from bridge.assembly.recomputing import recompute_blocks
from bridge.assembly.spec import ModelSpec, Network, named_tensors
from bridge.assembly.tiling import tile_mlps
from bridge.errors import ConfigError
from bridge.nn.pieces import Layout, Piece, fill
from bridge.nn.weights import RandomWeights
from bridge.training.building import all_shapes
from bridge.training.config import ConfigContainer
from bridge.training.runtime.distributed import Runtime

_NOISE = ("dropout", "layerdrop", "jitter")


def assemble(spec: ModelSpec, config: ConfigContainer, runtime: Runtime) -> tuple[nn.Module, Layout]:
    """The model, and the parameters that its checkpoints hold."""
    settings = config.model
    with runtime.together(), hollow_parameters(config.parallel.shard or settings.quantize is not None):
        network = spec.construct(config, runtime)
    if not settings.dropout:
        disable_dropout(network.module)
    base = _base_layout(network)
    hosts = Hosts.of(network, runtime)
    if spec.adapted_stacks or settings.quantize:
        hosts.take_over_experts()
    adapters = adapt(spec, network, hosts)
    differing = all_shapes(adapters, runtime).items() ^ spec.adapter_shapes.items()
    if differing:
        raise RuntimeError(f"{type(spec).__name__} and its network disagree about the adapter {min(differing)}.")
    with runtime.together():
        _freeze(spec, base | adapters)

    hosts.take_over_linear_layers(spec, settings)
    fp8_layers = use_fp8(network, hosts, runtime.device, runtime.dtype) if settings.fp8 == "rowwise" else []
    is_recomputed = settings.recompute not in (False, "auto")
    if is_recomputed and settings.backend != "te":
        tile_mlps(network.blocks, runtime.device.type)
    if settings.compile is True and runtime.device.type == "cuda":
        compare_compiler_with_eager(runtime.device, runtime.dtype)
    if settings.compile is True and settings.backend != "te":
        forget_other_layouts(vars(runtime.groups))
        compile_blocks(network.compiled_blocks)
    if is_recomputed:
        recompute_blocks(network.blocks, settings)

    needed = all_shapes(base, runtime)
    loader = Loader(spec, network, hosts, base, config, runtime)
    with runtime.together():
        if spec.plan is not None:
            fill(adapters, RandomWeights(config.train.seed, None) if spec.plan.stored is None else spec.plan)
        loader.load(spec.open_weights(config, needed))
    loader.finish()
    spec.finish(network, config)
    for block in network.blocks:
        vars(block)["is_block"] = True  # the optimizer need not have gathered its weights until it is called

    saved = {tensor: pieces for tensor, pieces in base.items() if _is_saved(spec, tensor, pieces)}
    is_dora = spec.adapters is not None and spec.adapters.dora  # which needs the exact weights for their norms
    if not config.parallel.shard and not is_dora:
        quantise_frozen_weights(network, fp8_layers, saved)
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


def _freeze(spec: ModelSpec, layout: Layout) -> None:
    for tensor, pieces in layout.items():
        trained = [piece.name for piece in pieces if spec.is_trained(piece.name)]
        frozen = [piece.name for piece in pieces if not spec.is_trained(piece.name)]
        if trained and frozen:
            raise ConfigError(
                f"Megatron's layers hold {trained[0]} and {frozen[0]} as one parameter, so they cannot train just "
                "one of them. Name both in lora.train_whole, or set model.backend=transformers."
            )
        if frozen:
            tensor.requires_grad_(False)


def _is_saved(spec: ModelSpec, tensor: Tensor, pieces: list[Piece]) -> bool:
    """A rank's shard may have no pieces."""
    if not isinstance(tensor, nn.Parameter):
        return False
    return tensor.requires_grad or any(spec.is_saved(piece.name) for piece in pieces)
