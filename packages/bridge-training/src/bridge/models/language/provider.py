"""Builds one rank's model: construct, map to the source's tensors, load, adapt."""

from collections.abc import Iterator

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from bridge.errors import ConfigError, ModelError, did_you_mean
from bridge.models.language.architecture import MOE, Architecture
from bridge.models.language.blocks import Blocks
from bridge.models.language.decoder import Decoder
from bridge.models.language.families import Family
from bridge.models.language.mapping import map_decoder
from bridge.models.language.peft_files import AdapterPlan, peft_name
from bridge.models.language.source import ModelSource
from bridge.models.language.weights import RandomWeights
from bridge.models.language.wrapped import WrappedModel, disable_dropout
from bridge.nn.lora import Host, LoraSettings, add_adapters
from bridge.nn.pieces import MAGNITUDE, Layout, Piece, Shape, fill, whole
from bridge.training.config import ConfigContainer
from bridge.training.runtime.distributed import Runtime

_TIE_CHECK_ROWS = 64


def _megatron_config(config: ConfigContainer, runtime: Runtime, shape: Architecture | None) -> TransformerConfig:
    """What Megatron's schedules, buffers and linear layers read. The layers' own shapes come from `Architecture`."""
    parallel = config.parallel
    return TransformerConfig(
        num_layers=len(shape.pattern) if shape else 1,
        hidden_size=shape.hidden_size if shape else 1,
        num_attention_heads=parallel.tensor,
        num_moe_experts=shape.moe.experts if shape and shape.moe and MOE in shape.pattern else None,
        moe_token_dispatcher_type="alltoall",
        add_bias_linear=False,
        hidden_dropout=0.0,
        layernorm_epsilon=shape.norm_eps if shape else 1e-5,
        perform_initialization=False,
        bf16=runtime.dtype == torch.bfloat16,
        params_dtype=runtime.dtype,
        pipeline_dtype=runtime.dtype,
        tensor_model_parallel_size=parallel.tensor,
        sequence_parallel=parallel.tensor > 1,
        pipeline_model_parallel_size=parallel.pipeline,
        context_parallel_size=parallel.context,
        expert_model_parallel_size=parallel.expert,
        expert_tensor_parallel_size=1,
        variable_seq_lengths=True,
        batch_p2p_sync=False,
        calculate_per_token_loss=True,
        **({"fp8": "hybrid", "fp8_recipe": config.model.fp8} if config.model.fp8 else {}),
    )


def _all_shapes(layout: Layout, runtime: Runtime) -> dict[str, Shape]:
    """Of the whole model, over every stage and expert."""
    own = {piece.name: piece.full_shape for pieces in layout.values() for piece in pieces}
    return {name: shape for shapes in runtime.gather(own) for name, shape in shapes.items()}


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
    settings = _megatron_config(config, runtime, shape)
    blocks = Blocks(shape, settings, runtime.groups, config.model.backend == "te", config.model.recompute)
    stages = shape.stages(config.parallel.pipeline, config.parallel.stage_layers)
    decoder = Decoder(blocks, stages, source.skeleton.get_input_embeddings().padding_idx)
    layout = map_decoder(decoder, family)
    if config.model.init == "random":
        fill(layout, RandomWeights(config.train.seed, source.config))
        return decoder, layout
    expected = _all_shapes(layout, runtime)
    with runtime.together():
        ignored = [*filter(source.is_left_out, source.weights.shapes), *_stored_copy_of_tied_head(source, family)]
        source.weights.require_exactly(expected, ignored)
        fill(layout, source.weights)
    return decoder, layout


def _wrapped(source: ModelSource, config: ConfigContainer, runtime: Runtime) -> tuple[nn.Module, Layout]:
    with runtime.together():
        model = source.load_in_transformers(runtime.dtype, config.train.seed).to(runtime.device)
        if not config.model.dropout:
            disable_dropout(model)
        if config.model.recompute:
            if not model.supports_gradient_checkpointing:
                raise ConfigError(f"model.recompute: transformers cannot recompute a {source.config.model_type} model.")
            model.gradient_checkpointing_enable({"use_reentrant": False})
        wrapped = WrappedModel(_megatron_config(config, runtime, None), model)
    return wrapped, {parameter: [whole(name, parameter.shape)] for name, parameter in model.named_parameters()}


def build_base(source: ModelSource, config: ConfigContainer, runtime: Runtime) -> tuple[nn.Module, Layout]:
    return (_decoder if source.family else _wrapped)(source, config, runtime)


def _hosts(model: nn.Module, groups: ProcessGroupCollection) -> Iterator[Host]:
    """The linear layers that can take an adapter: all but the head, routers and routed experts."""
    head = (
        model.model.get_output_embeddings() if isinstance(model, WrappedModel) else getattr(model, "output_layer", None)
    )
    for module in list(model.modules()):
        kind = type(module).__name__
        if module is head:
            continue
        if kind.endswith(("ColumnParallelLinear", "RowParallelLinear")):
            yield Host(module, "output" if "Column" in kind else "input", groups.tp)
        elif type(module) in (nn.Linear, Conv1D):
            yield Host(module, transposed=isinstance(module, Conv1D))


def add_lora(model: nn.Module, base: Layout, plan: AdapterPlan, seed: int, runtime: Runtime) -> Layout:
    """Freezes the model and adapts it. Returns the adapters' layout, which is all that a checkpoint then holds."""
    model.requires_grad_(False)
    hosts = [(host, base[host.module.get_parameter("weight")]) for host in _hosts(model, runtime.groups)]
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
    expected = {peft_name(name, plan.family): shape for name, shape in _all_shapes(layout, runtime).items()}
    if plan.stored is not None:
        plan.stored.require_exactly(expected)
        fill(layout, plan)
    else:
        matrices = {parameter: pieces for parameter, pieces in layout.items() if not pieces[0].name.endswith(MAGNITUDE)}
        fill(matrices, RandomWeights(seed, None))
    return layout
