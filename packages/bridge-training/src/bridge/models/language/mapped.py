"""Describes a decoder of a known family, on Megatron's layers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from bridge.assembly.exporting import Trained, trained_tensors
from bridge.assembly.hollow import hollow_parameters
from bridge.assembly.spec import Network
from bridge.errors import ConfigError
from bridge.models.language.architecture import MOE, Architecture
from bridge.models.language.families import Family
from bridge.models.language.spec import DecoderSpec, linear_layers_of, require_equal_copies
from bridge.nn.pieces import Shape, Weights
from bridge.nn.weights import RandomWeights

if TYPE_CHECKING:
    from bridge.assembly.adapters import AdapterPlan
    from bridge.training.config import ConfigContainer
    from bridge.training.runtime.distributed import Runtime


class MappedSpec(DecoderSpec):
    """Tensors have the names that they are stored under, so each expert has its own."""

    @property
    def family(self) -> Family:
        assert self.source.family is not None
        return self.source.family

    @property
    def architecture(self) -> Architecture:
        assert self.source.architecture is not None
        return self.source.architecture

    @property
    def balances_experts(self) -> bool:
        shape = self.architecture
        return bool(shape.moe and shape.moe.balance_weight and MOE in shape.pattern)

    def run_name(self, loaded_name: str) -> str:
        stored, loaded = self.family.loaded_prefix
        return stored + loaded_name.removeprefix(loaded) if loaded_name.startswith(loaded) else loaded_name

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        model = self.source.skeleton
        stored = revert_weight_conversion(model, {name: each.detach() for name, each in model.named_parameters()})
        return {self.run_name(name): tuple(tensor.shape) for name, tensor in stored.items()}

    @cached_property
    def linear_layers(self) -> dict[str, Shape]:
        return {self.run_name(name): shape for name, shape in linear_layers_of(self.source.skeleton).items()}

    @cached_property
    def _frozen(self) -> set[str]:
        return self.source.frozen

    def is_frozen(self, name: str) -> bool:
        return name in self._frozen

    def block_of(self, name: str) -> str:
        """A layer's attention and its MLP are a block each."""
        layer = super().block_of(name)
        return f"{layer}self_attn" if ".self_attn." in name else layer

    def _require_loadable_whole_modules(self) -> None:
        """PEFT knows a tensor by its name once transformers has loaded it, and these layers by the stored one."""
        plan = self.adapters
        if plan is None or not plan.train_whole:
            return
        loaded = {self.run_name(name) for name, _ in self.source.skeleton.named_parameters()}
        renamed = sorted(filter(plan.holds_whole, loaded ^ self.shapes.keys()))
        if renamed:
            raise ConfigError(
                f"lora.train_whole: Megatron's layers and PEFT hold {renamed[0]} in different forms. "
                "Set model.backend=transformers to train it beside adapters."
            )

    def _draft_tensors(self) -> list[str]:
        prefix = self.family.draft_prefix
        return [name for name in self.source.weights.shapes if prefix and name.startswith(prefix)]

    def check(self, config: ConfigContainer) -> list[str]:
        notices = super().check(config)
        self._require_loadable_whole_modules()
        if self.family.has_draft_layers(self.source.config):
            if config.model.init == "random":
                raise ConfigError(
                    "model.init=random cannot train multi-token-prediction layers. "
                    "Set num_nextn_predict_layers to 0 in the model's config.json."
                )
            notices.append("the multi-token-prediction layers are not trained, and an export has them as they were")
        if config.model.trust_remote_code and getattr(self.source.config, "auto_map", None):
            notices.append(
                "Megatron's layers take the place of the model's own code; model.backend=transformers runs it"
            )
        return notices

    def construct(self, config: ConfigContainer, runtime: Runtime) -> Network:
        from bridge.models.language.blocks import Blocks
        from bridge.models.language.decoder import Decoder
        from bridge.models.language.mapping import map_decoder
        from bridge.training.building import megatron_config

        shape = self.architecture
        settings = megatron_config(
            config,
            runtime,
            num_layers=len(shape.pattern),
            hidden_size=shape.hidden_size,
            num_moe_experts=shape.moe.experts if shape.moe and MOE in shape.pattern else None,
            layernorm_epsilon=shape.norm_eps,
        )
        blocks = Blocks(settings, runtime.groups, config.model.backend == "te", architecture=shape)
        stages = shape.stages(config.parallel.pipeline, config.parallel.stage_layers)
        # Megatron sends a tied embedding from the first stage to the last as it constructs them.
        sends_embedding = shape.tied_embeddings and len(stages) > 1
        with hollow_parameters(False) if sends_embedding else nullcontext():
            decoder = Decoder(blocks, stages, self.source.skeleton.get_input_embeddings().padding_idx)
        return Network.of(decoder, map_decoder(decoder, self.family), list(decoder.decoder.layers))

    def open_weights(self, config: ConfigContainer, needed: dict[str, Shape]) -> Weights:
        if config.model.init == "random":
            return RandomWeights(config.train.seed, self.source.config)
        weights = self.with_new_tokens(self.source.weights)
        ignored = list(filter(self.source.is_left_out, weights.shapes)) + self._draft_tensors()
        head = f"{self.family.names['output_layer']}.weight"
        embedding = f"{self.family.names['embedding.word_embeddings']}.weight"
        if self.architecture.tied_embeddings and head in weights.shapes and embedding in weights.shapes:
            require_equal_copies(weights, embedding, head)
            ignored.append(head)
        weights.require_exactly(needed, ignored)
        return weights

    def exported_tensors(
        self, checkpoint: Trained, plan: AdapterPlan | None, dtype: torch.dtype, seed: int
    ) -> Iterator[tuple[str, Tensor]]:
        """A checkpoint with every weight needs no source."""
        source = self.source
        names = list(checkpoint.weights)
        if not self.shapes.keys() <= set(names):
            names = [name for name in source.weights.shapes if not source.is_left_out(name)]
        if self.family.has_draft_layers(source.config):
            names = list({*names, *self._draft_tensors()})
        if self.architecture.tied_embeddings and self.head_name in checkpoint.weights:
            # The source's copy of the embedding would be out of date.
            names = [name for name in names if name != f"{self.family.names['output_layer']}.weight"]
        tensor = trained_tensors(checkpoint, lambda name: source.weights.tensor(name), plan)
        for name in sorted(names):
            yield name, tensor(name).to(torch.float32 if name.endswith(self.family.fp32_suffixes) else dtype)
