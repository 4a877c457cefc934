"""Describes a model that is trained in transformers' own modules."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from bridge.assembly.exporting import Trained, trained_tensors
from bridge.assembly.hollow import hollow_parameters
from bridge.assembly.spec import Network, named_tensors, repeated_blocks
from bridge.errors import ConfigError
from bridge.models.language.architecture import ATTENTION, MLP, MOE, Architecture, Attention, Mlp, Moe
from bridge.models.language.as_is.balance import active_experts
from bridge.models.language.as_is.parts import PROJECTOR, parts_of
from bridge.models.language.as_is.passes import decoder_of, size_of
from bridge.models.language.as_is.probe import Abilities, probe, refuse_as_not_causal, sees_later_tokens
from bridge.models.language.as_is.weights import LoadedWeights, in_stored_form, names_by_tensor, stays_in_fp32
from bridge.models.language.spec import LANGUAGE, DecoderSpec, linear_layers_of
from bridge.nn.pieces import Shape, Weights, whole
from bridge.nn.sharded import run_inside
from bridge.nn.stacks import library_stacks

if TYPE_CHECKING:
    from bridge.assembly.adapters import AdapterPlan
    from bridge.models.language.wrapped import WrappedModel
    from bridge.training.config import ConfigContainer
    from bridge.training.runtime.distributed import Runtime

# The model's own logits, two steps of its head, the rows at labels, and cross entropy's values and gradient.
_FP32_COPIES_OF_ALL_LOGITS = 7


class AsIsSpec(DecoderSpec):
    """Tensors have the names that the transformers class gives them. Any towers are kept, and frozen."""

    overlap_problem = "a model that runs in transformers may leave some unused"

    @cached_property
    def abilities(self) -> Abilities:
        return probe(self.source.skeleton, self.source.name)

    @property
    def is_packed(self) -> bool:  # type: ignore[override]
        return self.abilities.batching == "packed"

    @property
    def has_soft_cap(self) -> bool:  # type: ignore[override]
        return self.abilities.finish is not None and self.abilities.finish.soft_cap is not None

    @property
    def balances_experts(self) -> bool:
        return self.abilities.has_routers

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: tuple(parameter.shape) for name, parameter in self.source.skeleton.named_parameters()}

    @cached_property
    def linear_layers(self) -> dict[str, Shape]:
        return linear_layers_of(self.source.skeleton)

    @cached_property
    def architecture(self) -> Architecture:
        """A Llama or Mixtral of the same sizes."""
        config = self.source.config.get_text_config()
        vocab_size, width = self.source.skeleton.get_input_embeddings().weight.shape
        hidden = size_of(config, "hidden_size", width)
        heads = size_of(config, "num_attention_heads", 1)
        head_size = size_of(config, "head_dim", hidden // heads)
        attention = Attention(heads, size_of(config, "num_key_value_heads", heads), head_size, None)
        mlp = Mlp(size_of(config, "intermediate_size", 4 * hidden))
        stacked = [shape[0] for name, shape in self.shapes.items() if self.is_expert(name) and len(shape) == 3]
        moe = None
        active = active_experts(config)
        if stacked and active:
            moe = Moe(stacked[0], active, Mlp(size_of(config, "moe_intermediate_size", mlp.width)))
        layers = size_of(config, "num_hidden_layers", max(len(repeated_blocks(self.source.skeleton)), 1))
        blocks = (ATTENTION + (MOE if moe else MLP),) * layers
        return Architecture(blocks, hidden, vocab_size, True, 0.0, attention, mlp, moe)

    @cached_property
    def _parts(self) -> dict[str, str]:
        """By the path of each module."""
        model = self.source.skeleton
        parts = {
            inner: part for part, modules in parts_of(model).items() for each in modules for inner in each.modules()
        }
        return {path: parts.get(module, PROJECTOR) for path, module in model.named_modules(remove_duplicate=False)}

    def module_of(self, name: str) -> str:
        """The path of the module that holds a tensor, or that an adapter's tensor adapts."""
        while name not in self._parts:
            name = name.rpartition(".")[0]
        return name

    def part_of(self, name: str) -> str:
        return self._parts[self.module_of(name)]

    @cached_property
    def _frozen(self) -> set[str]:
        parameters = self.source.skeleton.named_parameters()
        if self.source.starts_from_files:  # `from_pretrained` trains even what a class freezes, such as sine tables
            return self.source.frozen | {name for name, parameter in parameters if not parameter.is_floating_point()}
        return self.source.frozen | {name for name, parameter in parameters if not parameter.requires_grad}

    def is_frozen(self, name: str) -> bool:
        return name in self._frozen or self._is_in_frozen_part(name)

    def _is_in_frozen_part(self, name: str) -> bool:
        return self.part_of(name) != LANGUAGE

    @cached_property
    def _cross_attention_blocks(self) -> tuple[str, ...]:
        """Those that rows without media skip, as in Llama 3.2 Vision."""
        modules = self.source.skeleton.named_modules()
        return tuple(f"{path}." for path, module in modules if hasattr(module, "cross_attn"))

    def may_go_unused(self, name: str) -> bool:
        return self.part_of(name) != LANGUAGE or name.startswith(self._cross_attention_blocks)

    @property
    def can_recompute(self) -> bool:  # type: ignore[override]
        return bool(self.source.skeleton.supports_gradient_checkpointing)

    def is_saved(self, name: str) -> bool:
        return self.is_trained(name)

    def check(self, config: ConfigContainer) -> list[str]:
        notices = super().check(config)
        kind = self.source.config.model_type
        if config.model.recompute not in (False, "auto") and not self.can_recompute:
            raise ConfigError(f"model.recompute: transformers cannot recompute a {kind} model.")
        if config.parallel.shard and config.model.dropout and getattr(self.source.config, "layerdrop", None):
            raise ConfigError(
                "parallel.shard needs every rank to run every layer. Set model.dropout=false, for layerdrop."
            )
        if self.is_packed:
            notices.append(f"{kind} runs in transformers, packed, with Bridge's attention")
        else:
            how = "padded" if self.abilities.batching == "padded" else "one row at a time"
            notices.append(f"{kind} runs in transformers, {how} rather than packed, since {self.abilities.reason}")
        if self.architecture.moe and not self.balances_experts:
            has_weight = getattr(self.source.config.get_text_config(), "router_aux_loss_coef", None)
            cause = "its routers' logits were not found" if has_weight else "its config sets no router_aux_loss_coef"
            notices.append(f"the experts get no load-balancing loss, since {cause}")
        return notices

    def _new_model(self, config: ConfigContainer, runtime: Runtime) -> Any:
        """Made on the device, with the buffers that it computes itself. Its files are read into it later."""
        if not self.source.starts_from_files:
            with hollow_parameters(False):
                model = self.source.load_in_transformers(runtime.dtype, config.train.seed)
            # What will be sharded or quantised goes to the device a block at a time.
            return model if config.parallel.shard or config.model.quantize else model.to(runtime.device)
        with runtime.device, no_init_weights():
            model = self.source.new_model(runtime.dtype)
        model.tie_weights()
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        for name, tensor in model.state_dict(keep_vars=True).items():
            if stays_in_fp32(model, name) and tensor.is_floating_point():
                tensor.data = tensor.data.float()
        return model

    def _wrapper(self) -> type[WrappedModel]:
        from bridge.models.language.wrapped import WrappedModel

        return WrappedModel

    def construct(self, config: ConfigContainer, runtime: Runtime) -> Network:
        from bridge.training.building import megatron_config

        model = self._new_model(config, runtime)
        wrapped = self._wrapper()(megatron_config(config, runtime), model, self.abilities)
        stored = model.state_dict().keys()
        tensors = ((name, tensor) for name, tensor in named_tensors(model) if name in stored)
        pieces = {f"model.{name}": [whole(name, tensor.shape)] for name, tensor in tensors}
        compiled = repeated_blocks(decoder_of(model)) if self.is_packed else []
        return Network(wrapped, pieces, repeated_blocks(model), compiled)

    def open_weights(self, config: ConfigContainer, needed: dict[str, Shape]) -> Weights | None:
        if not self.source.starts_from_files:
            return None
        weights = self.with_new_tokens(LoadedWeights(self.source))
        weights.require_exactly(needed)
        return weights

    def finish(self, network: Network, config: ConfigContainer) -> None:
        model: Any = network.module.model
        if not self.abilities.is_probed and run_inside(network.module, lambda: sees_later_tokens(model.eval())):
            raise refuse_as_not_causal(self.source.name)

    def _logit_bytes(self, config: ConfigContainer, device: str, logits: float) -> float:
        if self.abilities.finish is None:
            return 4 * _FP32_COPIES_OF_ALL_LOGITS * logits
        return super()._logit_bytes(config, device, logits)

    def exported_tensors(
        self, checkpoint: Trained, plan: AdapterPlan | None, dtype: torch.dtype, seed: int
    ) -> Iterator[tuple[str, Tensor]]:
        """Buffers and whatever is frozen come from the source."""
        source = self.source
        model = self.source.skeleton
        transposed = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Conv1D)}
        for path, module in model.named_modules():
            transposed |= {f"{path}.{name}" for name in library_stacks(module) if module.is_transposed}
        if source.starts_from_files:
            weights = LoadedWeights(source)
            model = weights.as_loaded_model()
            current = trained_tensors(checkpoint, weights.tensor, plan, transposed)
            yield from ((name, source.weights.tensor(name)) for name in weights.passed_on)
        else:
            drawn = cache(lambda: source.load_in_transformers(dtype, seed).state_dict())
            current = trained_tensors(checkpoint, lambda name: drawn()[name], plan, transposed)

        def exported(name: str) -> Tensor:
            tensor = current(name)
            if not tensor.is_floating_point():
                return tensor
            return tensor.to(torch.float32 if stays_in_fp32(model, name) else dtype)

        yield from in_stored_form(model, names_by_tensor(model), exported)
