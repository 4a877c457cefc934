"""`BagelParts` on Megatron's tensor-parallel layers. Between them, each rank holds a share of the tokens."""

from collections.abc import Mapping
from dataclasses import replace

from megatron.core import tensor_parallel
from torch import Tensor, nn

from bridge.models.bagel.nn.parts import BagelParts
from bridge.nn.layers import Layers, mark, pieces_of
from bridge.nn.loss import Vocabulary
from bridge.training.runtime.distributed import Runtime


class _Embedding(tensor_parallel.VocabParallelEmbedding):
    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids[None]).squeeze(1)


class ShardedParts(BagelParts):
    def __init__(self, layers: Layers, runtime: Runtime) -> None:
        super().__init__(runtime.dtype, runtime.device)
        self._layers = layers
        self._group = runtime.groups.tp
        self.ranks = self._group.size()

    def _parameter(self, sizes: Mapping[str, int], suffix: str, *rest: int) -> nn.Parameter:
        parameter = super()._parameter(sizes, suffix, *rest)
        self.layout[parameter] = [replace(piece, is_copy=self._group.rank() > 0) for piece in self.layout[parameter]]
        # Each copy sees other tokens or heads, so Megatron must sum their gradients.
        return mark(parameter, sequence_parallel=self._layers.config.sequence_parallel)

    def _recorded(self, module: nn.Module, names: list[str]) -> nn.Module:
        for suffix, parameter in module.named_parameters():
            self.layout[parameter] = pieces_of(parameter, [f"{name}.{suffix}" for name in names], self._group)
        return module

    def column(self, inputs: int, outputs: Mapping[str, int], bias: bool = True) -> nn.Module:
        return self._recorded(self._layers.column_linear(inputs, tuple(outputs.values()), bias), list(outputs))

    def row(self, inputs: int, outputs: Mapping[str, int], bias: bool = True) -> nn.Module:
        return self._recorded(self._layers.row_linear(inputs, sum(outputs.values()), bias), list(outputs))

    def vocabulary_table(self, name: str, rows: int, width: int) -> nn.Module:
        config = self._layers.config
        table = _Embedding(
            rows,
            width,
            init_method=config.init_method,
            reduce_scatter_embeddings=True,
            config=config,
            tp_group=self._group,
        )
        mark(table.weight, fused_sizes=(rows,))
        return self._recorded(table, [name])

    def vocabulary(self, size: int) -> Vocabulary:
        return Vocabulary(size, self._group)

    def all_tokens(self, x: Tensor) -> Tensor:
        return tensor_parallel.gather_from_sequence_parallel_region(x, group=self._group)
