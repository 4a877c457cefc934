"""What Megatron's schedule asks of a model that is never divided into pipeline stages."""

from megatron.core.enums import ModelType
from megatron.core.transformer import MegatronModule


class SingleStage(MegatronModule):
    model_type = ModelType.encoder_or_decoder
    pre_process = post_process = True
    share_embeddings_and_output_weights = False  # a model that ties them does so itself

    def set_input_tensor(self, input_tensor: object) -> None:
        """There is no earlier stage, so nothing arrives."""
