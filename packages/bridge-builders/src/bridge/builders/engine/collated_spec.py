"""Describes any module that returns a loss. Nothing is known of it but its parameters."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from transformers import PreTrainedConfig

from bridge.assembly.spec import ModelSpec, Network, repeated_blocks
from bridge.builders.engine.held import copy_to_train, inner_model
from bridge.builders.errors import OumiConfigError
from bridge.nn.pieces import Shape, whole
from bridge.training.config import ConfigContainer

if TYPE_CHECKING:
    from bridge.training.runtime.distributed import Runtime


def refuse_for_custom_model(command: str) -> NoReturn:
    raise OumiConfigError(f"`bridge {command}` needs a transformers model, and this one is custom.")


class CollatedSpec(ModelSpec):
    is_packed = False
    overlap_problem = "a custom model may leave some unused"

    may_take_own_gradients = True

    def __init__(self, model: Any) -> None:
        super().__init__(adapters=None)  # PEFT's own layers are parts of the model
        self._model = model
        self.can_recompute = getattr(model, "supports_gradient_checkpointing", False)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: tuple(parameter.shape) for name, parameter in self._model.named_parameters()}

    @property
    def linear_layers(self) -> dict[str, Shape]:
        return {}

    def part_of(self, name: str) -> str:
        return "model"

    def is_frozen(self, name: str) -> bool:
        return not self._model.get_parameter(name).requires_grad

    def may_go_unused(self, name: str) -> bool:
        """Only the layers of a transformers model of text are known to run once in every pass."""
        config = getattr(inner_model(self._model), "config", None)
        if not isinstance(config, PreTrainedConfig):
            return True
        return config.get_text_config() is not config and ".language_model." not in f".{name}"

    def is_saved(self, name: str) -> bool:
        return self.is_trained(name)

    def check(self, config: ConfigContainer) -> list[str]:
        if not self.trained_sizes:
            raise OumiConfigError("The model has no trainable parameter.")
        if config.model.recompute not in (False, "auto") and not self.can_recompute:
            raise OumiConfigError("training.enable_gradient_checkpointing: this model does not support it.")
        return []

    def construct(self, config: ConfigContainer, runtime: Runtime) -> Network:
        from bridge.builders.engine.collated_model import CollatedModel
        from bridge.training.building import megatron_config

        model = copy_to_train(self._model, runtime.dtype).to(runtime.device)
        pieces = {f"model.{name}": [whole(name, shape)] for name, shape in self.shapes.items()}
        return Network(CollatedModel(megatron_config(config, runtime), model), pieces, repeated_blocks(model))

    def open_weights(self, config: ConfigContainer, needed: dict[str, Shape]) -> None:
        return None

    def stacks(self, config: ConfigContainer, pack_tokens: int, stage: int) -> NoReturn:
        refuse_for_custom_model("check")
