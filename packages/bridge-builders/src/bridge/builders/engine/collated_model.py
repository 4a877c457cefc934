"""Any module that returns a loss, inside Megatron's loop."""

from collections.abc import Mapping
from typing import Any

from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from bridge.builders.errors import UnusableModelError
from bridge.nn.single_stage import SingleStage


class CollatedModel(SingleStage):
    def __init__(self, config: TransformerConfig, model: nn.Module) -> None:
        super().__init__(config)
        self.model = model
        if hasattr(settings := getattr(model, "config", None), "get_text_config"):
            settings.get_text_config().use_cache = False  # type: ignore[union-attr]  # a cache would join packed samples

    def _placed(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        dtype = self.config.params_dtype if value.is_floating_point() else value.dtype
        return value.to(next(self.parameters()).device, dtype)

    def forward(self, inputs: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """The mean loss, and the logits if the model gives them."""
        output = self.model(**{name: self._placed(value) for name, value in inputs.items()})
        if isinstance(output, Mapping):
            loss, logits = output.get("loss"), output.get("logits")
        else:
            loss, logits, *_ = (*output, None) if isinstance(output, tuple) else (output, None)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UnusableModelError(
                f"{type(self.model).__name__} gave no loss for a batch of {', '.join(inputs)}. "
                "Return the mean loss under the key `loss`."
            )
        return loss.reshape(()), logits
