"""Any module that returns a loss, inside Megatron's loop."""

from typing import Any

from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from bridge.builders.engine.calling import ComputeLoss, call_model
from bridge.builders.errors import UnusableModelError
from bridge.nn.single_stage import SingleStage


class CollatedModel(SingleStage):
    def __init__(self, config: TransformerConfig, model: nn.Module) -> None:
        super().__init__(config)
        self.model = model
        settings: Any = getattr(model, "config", None)
        if hasattr(settings, "get_text_config"):
            settings.get_text_config().use_cache = False  # a cache would join packed samples

    def forward(
        self, inputs: dict[str, Any], compute_loss: ComputeLoss | None = None, label_count: int = 0
    ) -> tuple[Tensor, Tensor | None]:
        """The loss, and the logits if the model gives them."""
        output = call_model(self.model, inputs, compute_loss, label_count)
        if output.loss is None:
            raise UnusableModelError(
                f"{type(self.model).__name__} gave no loss for a batch of {', '.join(inputs)}. "
                "Return the mean loss under the key `loss`."
            )
        return output.loss, output.logits
