"""Builds one rank's model: construct, map to the source's tensors, load, adapt."""

from collections.abc import Iterable, Iterator

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import nn
from transformers.pytorch_utils import Conv1D

from bridge.errors import ConfigError, ModelError, did_you_mean
from bridge.models.language.architecture import MOE
from bridge.models.language.blocks import Blocks
from bridge.models.language.decoder import Decoder
from bridge.models.language.families import Family
from bridge.models.language.mapping import map_decoder
from bridge.models.language.peft_files import AdapterPlan, peft_name
from bridge.models.language.source import ModelSource
from bridge.models.language.wrapped import WrappedModel, disable_dropout
from bridge.nn.lora import Host, LoraSettings, add_adapters
from bridge.nn.pieces import MAGNITUDE, Layout, Piece, fill, whole
from bridge.nn.weights import RandomWeights
from bridge.training.building import all_shapes, megatron_config
from bridge.training.config import ConfigContainer
from bridge.training.runtime.distributed import Runtime

_TIE_CHECK_ROWS = 64


def _stored_copy_of_tied_head(source: ModelSource, family: Family) -> list[str]:
    head, embedding = (f"{family.names[module]}.weight" for module in ("output_layer", "embedding.word_embeddings"))
    shapes = source.weights.shapes
    if not (source.config.tie_word_embeddings and head in shapes and embedding in shapes):
        return []
    corner = min(shapes[head][0], _TIE_CHECK_ROWS), shapes[head][1]
    if shapes[head] != shapes[embedding] or not torch.equal(
        *(source.weights.read(Piece(name, shapes[name], (0, 0), corner)) for name in (head, embedding))
    ):
        raise ModelError(
            f"{source.name} sets tie_word_embeddings, but {head} differs from {embedding}. Correct its config.json."
        )
    return [head]


def _decoder(source: ModelSource, config: ConfigContainer, runtime: Runtime) -> tuple[nn.Module, Layout]:
    shape, family = source.architecture, source.family
    assert shape is not None
    assert family is not None
    settings = megatron_config(
        config,
        runtime,
        num_layers=len(shape.pattern),
        hidden_size=shape.hidden_size,
        num_moe_experts=shape.moe.experts if shape.moe and MOE in shape.pattern else None,
        layernorm_epsilon=shape.norm_eps,
    )
    uses_engine, recompute = config.model.backend == "te", config.model.recompute
    blocks = Blocks(settings, runtime.groups, uses_engine, architecture=shape, recompute=recompute)
    stages = shape.stages(config.parallel.pipeline, config.parallel.stage_layers)
    decoder = Decoder(blocks, stages, source.skeleton.get_input_embeddings().padding_idx)
    layout = map_decoder(decoder, family)
    if config.model.init == "random":
        fill(layout, RandomWeights(config.train.seed, source.config))
        return decoder, layout
    expected = all_shapes(layout, runtime)
    with runtime.together():
        ignored = [*filter(source.is_left_out, source.weights.shapes), *_stored_copy_of_tied_head(source, family)]
        source.weights.require_exactly(expected, ignored)
        fill(layout, source.weights)
    return decoder, layout


def build_wrapped(
    source: ModelSource, config: ConfigContainer, runtime: Runtime, wrapper: type[WrappedModel] = WrappedModel
) -> tuple[nn.Module, Layout]:
    with runtime.together():
        model = source.load_in_transformers(runtime.dtype, config.train.seed).to(runtime.device)
        if not config.model.dropout:
            disable_dropout(model)
        if config.model.recompute:
            if not model.supports_gradient_checkpointing:
                raise ConfigError(f"model.recompute: transformers cannot recompute a {source.config.model_type} model.")
            model.gradient_checkpointing_enable({"use_reentrant": False})
        wrapped = wrapper(megatron_config(config, runtime), model)
    return wrapped, {parameter: [whole(name, parameter.shape)] for name, parameter in model.named_parameters()}


def build_base(source: ModelSource, config: ConfigContainer, runtime: Runtime) -> tuple[nn.Module, Layout]:
    return _decoder(source, config, runtime) if source.family else build_wrapped(source, config, runtime)


def _hosts(model: nn.Module, groups: ProcessGroupCollection) -> Iterator[Host]:
    """The linear layers that can take an adapter: all but the head, routers and routed experts."""
    heads = [
        part.model.get_output_embeddings() if isinstance(part, WrappedModel) else getattr(part, "output_layer", None)
        for part in model.modules()
    ]
    heads = [head for head in heads if head is not None]
    for module in list(model.modules()):
        kind = type(module).__name__
        if module in heads:
            continue
        if kind.endswith(("ColumnParallelLinear", "RowParallelLinear")):
            yield Host(module, "output" if "Column" in kind else "input", groups.tp)
        elif type(module) in (nn.Linear, Conv1D):
            yield Host(module, transposed=isinstance(module, Conv1D))


def add_lora(
    model: nn.Module, base: Layout, plan: AdapterPlan, seed: int, runtime: Runtime, without: Iterable[nn.Module] = ()
) -> Layout:
    """Freezes the model and adapts it, but for the parts `without`. Returns the adapters' layout."""
    model.requires_grad_(False)
    skipped = {module for part in without for module in part.modules()}
    adaptable = (host for host in _hosts(model, runtime.groups) if host.module not in skipped)
    hosts = [(host, base[host.module.get_parameter("weight")]) for host in adaptable]
    own_modules = {piece.name.removesuffix(".weight") for _, pieces in hosts for piece in pieces}
    modules = set().union(*runtime.gather(own_modules))
    for target in plan.targets or ():
        if not any(plan.matches(target, module) for module in modules):
            kinds = {module.rpartition(".")[2] for module in modules}
            raise ConfigError(
                f"lora.targets: {target} is no layer that takes an adapter. {did_you_mean(target, kinds)}"
            )

    settings = LoraSettings(plan.rank, plan.scale, plan.dropout, plan.dora)
    layout: Layout = {}
    for host, pieces in hosts:
        layout |= add_adapters(host, pieces, plan.adapts, settings)
    expected = {peft_name(name, plan.family): shape for name, shape in all_shapes(layout, runtime).items()}
    if plan.stored is not None:
        plan.stored.require_exactly(expected, filter(plan.holds_whole, plan.stored.shapes))
        fill(layout, plan)
    else:
        matrices = {parameter: pieces for parameter, pieces in layout.items() if not pieces[0].name.endswith(MAGNITUDE)}
        fill(matrices, RandomWeights(seed, None))
    return layout
