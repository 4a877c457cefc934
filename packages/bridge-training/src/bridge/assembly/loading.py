"""Gives a constructed model its weights, a block at a time. Each is quantised and sharded before the next is read."""

from collections import Counter

from megatron.core.tensor_parallel import VocabParallelEmbedding
from torch import Tensor, nn

from bridge.assembly.hollow import allocate, is_hollow
from bridge.assembly.hosts import Hosts
from bridge.assembly.offloading import keep_on_host
from bridge.assembly.sharding import Sharder
from bridge.assembly.spec import ModelSpec, Network, named_tensors
from bridge.errors import ConfigError
from bridge.nn import nf4
from bridge.nn.linear import hold_in_nf4
from bridge.nn.lora import Adapter, Host
from bridge.nn.pieces import Layout, Piece, Weights, fill
from bridge.nn.sharded import is_shard
from bridge.nn.stacks import StackHost
from bridge.training.config import ConfigContainer
from bridge.training.runtime.distributed import Runtime


class _Required:
    """For a hollow parameter, which has no values of its own to keep."""

    def __init__(self, weights: Weights | None) -> None:
        self._weights = weights

    def read(self, piece: Piece) -> Tensor:
        values = None if self._weights is None else self._weights.read(piece)
        if values is None:
            raise RuntimeError(f"Nothing gives {piece.name} its values. Construct it inside hollow_parameters(False).")
        return values


def _require_whole_blocks(pieces: list[Piece]) -> None:
    """Otherwise tensor parallelism would change which values share a scale, and so the model."""
    for piece in pieces:
        width = piece.full_shape[-1]
        has_whole_rows = piece.shape[-1] == width
        edges = (piece.offset[-2] * width, piece.shape[-2] * width) if has_whole_rows else (piece.shape[-1],)
        if any(edge % nf4.BLOCK for edge in edges):
            raise ConfigError(
                f"model.quantize=nf4 scales blocks of {nf4.BLOCK} values, and parallel.tensor would cut those of "
                f"{piece.name}. Use parallel.shard=true in its place."
            )


def _parameter_uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


class Loader:
    def __init__(
        self, spec: ModelSpec, network: Network, hosts: Hosts, base: Layout, config: ConfigContainer, runtime: Runtime
    ) -> None:
        """`base` is kept up to date: what is quantised or offloaded leaves it, and shards replace what they divide."""
        self._spec = spec
        self._network = network
        self._base = base
        self._config = config
        self._runtime = runtime
        self._waiting = set(base)
        self._sharder = Sharder(spec, base, runtime, config.optimizer.state) if config.parallel.shard else None
        self._hosts: dict[Tensor, list[Host | StackHost]] = {}
        for host in hosts.linear.values():
            self._hosts.setdefault(host.module.get_parameter("weight"), []).append(host)
        for stack in hosts.stacks.values():
            self._hosts.setdefault(stack.module.get_parameter(stack.name), []).append(stack)

    def load(self, weights: Weights | None) -> None:
        """Does not communicate, so that a rank may fail to read."""
        uses = _parameter_uses(self._network.module)
        # A block that shares a parameter, as Zamba's do, goes with the weights outside the blocks.
        apart = [block for block in self._network.blocks if _parameter_uses(block).items() <= uses.items()]
        blocks = [block for block in apart if self._is_in_every_pass(block)]
        for block in blocks:
            self._load_within(block, weights)
            if self._sharder is not None:
                self._sharder.shard_block(block)
        self._load_within(self._network.module, weights)

    def finish(self) -> None:
        model = self._network.module
        for adapter in self._new_adapters(model):
            adapter.reset_magnitude()
        offloaded = self._spec.offloaded_tables(self._config)
        for table in [module for module in model.modules() if type(module) in (nn.Embedding, VocabParallelEmbedding)]:
            weight = table.get_parameter("weight")
            if any(piece.name in offloaded for piece in self._base.get(weight, ())):
                del self._base[weight]
                keep_on_host(table)
        if self._sharder is not None:
            self._sharder.shard_rest(model)

    def _new_adapters(self, module: nn.Module) -> list[Adapter]:
        plan = self._spec.adapters
        is_new = plan is not None and plan.stored is None
        return [inner for inner in module.modules() if is_new and isinstance(inner, Adapter)]

    def _is_in_every_pass(self, block: nn.Module) -> bool:
        names = [self._base[parameter][0].name for parameter in block.parameters() if parameter in self._base]
        return not any(map(self._spec.may_go_unused, names))

    def _load_within(self, module: nn.Module, weights: Weights | None) -> None:
        for _, tensor in list(named_tensors(module)):
            if tensor in self._waiting:
                self._waiting.remove(tensor)
                self._load_tensor(tensor, weights)
            elif is_hollow(tensor) and isinstance(tensor, nn.Parameter):
                raise RuntimeError(f"A parameter of shape {tuple(tensor.shape)} has neither pieces nor values.")
            elif not is_shard(tensor):
                tensor.data = tensor.data.to(self._runtime.device)
        for adapter in self._new_adapters(module):
            adapter.note_starting_norms()

    def _load_tensor(self, tensor: nn.Parameter, weights: Weights | None) -> None:
        pieces = self._base[tensor]
        plan = self._spec.adapters
        if plan is not None and plan.stored_whole_shape(pieces[0].name):
            weights = plan
        if is_hollow(tensor):
            allocate(tensor, self._runtime.device)
            weights = _Required(weights)
        tensor.data = tensor.data.to(self._runtime.device)
        if weights is not None:
            fill({tensor: pieces}, weights)
        if self._config.model.quantize and self._can_quantise(tensor, pieces):
            self._quantise(tensor, self._base.pop(tensor))

    def _can_quantise(self, tensor: Tensor, pieces: list[Piece]) -> bool:
        is_chosen = all(piece.name in self._spec.quantisable for piece in pieces)
        return is_chosen and tensor in self._hosts and tensor.dtype == self._runtime.dtype

    def _quantise(self, tensor: Tensor, pieces: list[Piece]) -> None:
        hosts = self._hosts.pop(tensor)
        if self._config.parallel.tensor > 1:
            _require_whole_blocks(pieces)
        # Blocks run along the inputs of a linear layer, as in bitsandbytes.
        values = hosts[0].weight if isinstance(hosts[0], Host) else tensor
        weight = nf4.Nf4Weight(values, (piece.name for piece in pieces))
        for host in hosts:
            if isinstance(host, Host):
                hold_in_nf4(host, weight)
            else:
                host.hold_in_nf4(weight)
        tensor.data = tensor.new_empty(0)
