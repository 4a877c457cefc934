"""Builds one rank's model: construct, load, then freeze or adapt."""

from megatron.core.enums import ModelType

from bridge.models.bagel.config import BagelConfig
from bridge.models.bagel.costs import part_of
from bridge.models.bagel.nn.model import Bagel
from bridge.models.bagel.nn.sharded_parts import ShardedParts
from bridge.models.bagel.source import BagelSource
from bridge.models.language.peft_files import AdapterPlan
from bridge.models.language.provider import add_lora
from bridge.nn.layers import Layers
from bridge.nn.pieces import Layout, fill
from bridge.training.building import megatron_config
from bridge.training.runtime.distributed import Runtime


def build_model(
    source: BagelSource, adapters: AdapterPlan | None, config: BagelConfig, runtime: Runtime
) -> tuple[Bagel, Layout]:
    parts = ShardedParts(Layers(settings := megatron_config(config, runtime), runtime.groups), runtime)
    model = Bagel(parts, source.architecture, config.model.recompute)
    # What Megatron's schedule asks of a model that is a whole pipeline.
    vars(model).update(config=settings, model_type=ModelType.encoder_or_decoder, set_input_tensor=lambda _: None)
    with runtime.together():
        fill(parts.layout, source.weights)
    if adapters:
        return model, add_lora(model, parts.layout, adapters, config.train.seed, runtime)
    for parameter, pieces in parts.layout.items():
        parameter.requires_grad_(part_of(pieces[0].name) not in config.model.freeze)
    return model, parts.layout
