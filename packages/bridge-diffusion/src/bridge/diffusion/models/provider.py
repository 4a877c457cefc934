"""Builds one rank's network: construct, load, adapt."""

import torch
from torch import Tensor, nn

from bridge.diffusion.models.parts import Parts
from bridge.diffusion.source import PipelineSource
from bridge.models.language.peft_files import AdapterPlan
from bridge.models.language.provider import add_lora
from bridge.nn.layers import Layers
from bridge.nn.pieces import Layout, Piece, fill
from bridge.nn.seeding import generator_for
from bridge.training.building import megatron_config
from bridge.training.config import ConfigContainer
from bridge.training.runtime.distributed import Runtime

_MODULATIONS = ("time_proj.weight", ".linear.weight")


class NewWeights:
    """As for DiT: the output layer and the modulations start at zero. A tensor follows from the seed and its name."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def read(self, piece: Piece) -> Tensor:
        name, shape = piece.name, piece.full_shape
        if name == "proj_out.weight" or name.endswith(("bias", *_MODULATIONS)):
            return torch.zeros(piece.shape)
        if len(shape) == 1:
            return torch.ones(piece.shape)
        values = torch.randn(shape, generator=generator_for(self._seed, name))
        return values[piece.box] / values[0].numel() ** 0.5


def build_network(
    source: PipelineSource, adapters: AdapterPlan | None, config: ConfigContainer, runtime: Runtime
) -> tuple[nn.Module, Layout]:
    family, seed = source.family, config.train.seed
    settings = megatron_config(config, runtime, num_layers=family.blocks, hidden_size=family.width)
    parts = Parts(Layers(settings, runtime.groups), family, source.settings.recompute, source.settings.keep_attention)
    network = family.network(parts)
    with runtime.together():
        fill(parts.layout, NewWeights(seed) if config.model.init == "random" else source.transformer.weights)
    return network, add_lora(network, parts.layout, adapters, seed, runtime) if adapters else parts.layout
