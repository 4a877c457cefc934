"""Any transformers causal model, as it is, inside Megatron's loop.

Nothing is known of how it mixes tokens, so sequences are never joined. Those of similar length
share a batch, padded on the right, which no causal model can see.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from bridge.errors import ModelError
from bridge.models.language.pack import Pack
from bridge.nn.loss import Vocabulary, summed_loss, token_losses
from bridge.nn.single_stage import SingleStage

_SHORTEST_SHARE_OF_BATCH = 0.8


def disable_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and any(word in name for word in ("dropout", "layerdrop", "jitter")):
                setattr(module, name, 0.0)


def similar_lengths(lengths: Sequence[int], share: float = _SHORTEST_SHARE_OF_BATCH) -> Iterator[list[int]]:
    batch: list[int] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if batch and lengths[row] < share * lengths[batch[0]]:
            yield batch
            batch = []
        batch.append(row)
    yield batch


def length_share(config: Any) -> float:
    """Some rotations depend on the longest sequence in the batch, so only equal lengths may share one."""
    rope = str(getattr(config.get_text_config(), "rope_parameters", ""))
    return 1.0 if "dynamic" in rope or "longrope" in rope else _SHORTEST_SHARE_OF_BATCH


class WrappedModel(SingleStage):
    def __init__(self, config: TransformerConfig, model: Any) -> None:
        super().__init__(config)
        self.model = model
        self._batch_lengths: list[int] = []
        self._batch_shape = 0, 0
        self._has_plain_head = self._probe()
        self._length_share = length_share(model.config)

    @torch.no_grad()
    def _probe(self) -> bool:
        """Refuses a model that looks ahead, and tells whether its logits are just one product."""
        model = self.model.eval()
        tokens = torch.tensor([[3, 4, 5, 6], [3, 4, 7, 8]], device=model.device)
        logits = model(input_ids=tokens, use_cache=False).logits
        if not torch.allclose(
            logits[0, :2], logits[1, :2], atol=1e-2 if logits.dtype == torch.bfloat16 else 1e-5, rtol=1e-4
        ):
            raise ModelError(f"{model.config.name_or_path} lets tokens see later ones, so it is not a causal model.")
        head = model.get_output_embeddings()
        if type(head) is not nn.Linear or head.bias is not None or model.base_model is model:
            return False
        hidden = model.base_model(input_ids=tokens, use_cache=False)[0]
        text = model.config.get_text_config()
        # A soft cap leaves small logits exactly as they are, so it may not show in the probe.
        is_capped = any("softcap" in key and "attn" not in key and value for key, value in vars(text).items())
        return not is_capped and hidden.shape[-1] == head.in_features and torch.equal(head(hidden), logits)

    def real_values(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        """For inspection: how to cut the padding from one of the current batch's tensors, in the usual shapes."""
        lengths, (rows, tokens) = self._batch_lengths, self._batch_shape

        def cut(values: Tensor) -> Tensor:
            if values.ndim == 2 and len(values) == rows * tokens:
                values = values.unflatten(0, (rows, tokens))
            elif values.ndim == 4 and values.shape[1] != tokens:
                values = values.transpose(1, 2)  # heads came first
            if values.ndim < 3 or values.shape[:2] != (rows, tokens):
                return values
            return torch.cat([row[:length] for row, length in zip(values, lengths, strict=True)])

        return cut

    def embed(self, pack: Pack) -> Tensor:
        return self.model.get_input_embeddings()(pack.tokens)[:, None]

    def batches(self, pack: Pack) -> Iterator[tuple[list[int], dict[str, Any]]]:
        """The segments that go through the model together, and its further arguments for them."""
        return ((rows, {}) for rows in similar_lengths(pack.segments.lengths, self._length_share))

    def forward(self, pack: Pack, per_token: bool = False, embedded: Tensor | None = None) -> Tensor:
        lengths = pack.segments.lengths
        argument, values = ("input_ids", pack.tokens) if embedded is None else ("inputs_embeds", embedded[:, 0])
        sequences = values.split(lengths)
        outputs: dict[int, Tensor] = {}
        for rows, further in self.batches(pack):
            tokens = nn.utils.rnn.pad_sequence([sequences[row] for row in rows], batch_first=True)
            self._batch_lengths = [lengths[row] if row < pack.sequences else 0 for row in rows]
            self._batch_shape = len(rows), tokens.shape[1]
            body = self.model.base_model if self._has_plain_head else self.model
            mask = pack.tokens.new_ones(self._batch_shape)
            batch = body(**{argument: tokens}, attention_mask=mask, use_cache=False, **further)[0]
            outputs |= {row: output[: lengths[row]] for row, output in zip(rows, batch.unbind(), strict=True)}
        at_labels = torch.cat([outputs[row] for row in range(len(lengths))]).index_select(0, pack.label_places)
        if not self._has_plain_head:
            return F.cross_entropy(at_labels.float(), pack.labels, reduction="none" if per_token else "sum")
        weight = self.model.get_output_embeddings().weight
        return (token_losses if per_token else summed_loss)(at_labels, weight, pack.labels, Vocabulary(len(weight)))
