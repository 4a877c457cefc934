"""A transformers model inside Megatron's loop: it takes a `Pack`, and gives the loss."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from bridge.models.language.as_is import probe
from bridge.models.language.as_is.balance import watch_routers
from bridge.models.language.as_is.passes import run_model
from bridge.models.language.as_is.probe import Abilities
from bridge.models.language.as_is.rows import RowBatch, current_rows
from bridge.models.language.generation.padded import pad_left, padded_inputs
from bridge.models.language.pack import Pack
from bridge.nn.compiling import uncompiled
from bridge.nn.head import Predictions
from bridge.nn.loss import Vocabulary
from bridge.nn.segments import Segments, pick
from bridge.nn.sharded import keeping_in_step, most_calls
from bridge.nn.single_stage import SingleStage
from bridge.nn.stacks import library_experts_forward, library_stacks


@uncompiled
def _eager_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


class WrappedModel(SingleStage):
    def __init__(self, config: TransformerConfig, model: Any, abilities: Abilities) -> None:
        super().__init__(config)
        self.model = model
        self.abilities = abilities
        self._is_filler = False
        self._routers = len(watch_routers(model)) if abilities.has_routers else 0
        if abilities.batching == "packed":
            probe.pack(model, abilities)
        for name, module in model.named_modules():
            if library_stacks(module):
                module.forward = MethodType(library_experts_forward, module)
            elif name.endswith(".experts") and "forward" not in vars(module):
                # Experts of the model's own design. The number of tokens that each gets differs with every pack.
                module.forward = MethodType(_eager_forward, module)

    def real_values(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        """For inspection: how to cut the padding from one of the current batch's tensors, in the usual shapes."""
        rows = current_rows()
        is_filler = self._is_filler
        if rows is None:
            return lambda values: values
        lines, tokens = rows.shape

        def cut(values: Tensor) -> Tensor:
            if values.ndim == 2 and len(values) == lines * tokens:
                values = values.unflatten(0, rows.shape)
            elif values.ndim == 4 and values.shape[1] != tokens:
                values = values.transpose(1, 2)  # heads came first
            if values.ndim < 3 or not rows.fits(values):
                return values
            return values[0, :0] if is_filler else torch.cat(rows.split(values))

        return cut

    def embed(self, pack: Pack) -> Tensor:
        return self.model.get_input_embeddings()(pack.tokens)[:, None]

    def batches(self, pack: Pack) -> Iterator[tuple[list[int], dict[str, Any]]]:
        """The rows that go through the model together, and its further arguments for them."""
        return ((numbers, {}) for numbers in self.abilities.batches(pack.segments.lengths))

    def _rows(self, pack: Pack, numbers: list[int]) -> RowBatch:
        lengths = tuple(pack.segments.lengths[number] for number in numbers)
        is_whole_pack = numbers == list(range(len(pack.segments.lengths)))
        segments = None
        if self.abilities.batching == "packed":
            segments = pack.segments if is_whole_pack else Segments.of(lengths).to(pack.tokens.device)
        weights = pack.segment_weights if is_whole_pack else pick(pack.segment_weights, numbers)
        return RowBatch(lengths, segments, weights)

    def _filler_call(self) -> Tensor:
        """Zero, by way of every block. Under `parallel.shard`, a rank with more to do needs this one's weights."""
        self._is_filler = True
        tokens = torch.zeros(1, 2, dtype=torch.long, device=self.model.device)
        segments = Segments.of([2]).to(tokens.device) if self.abilities.batching == "packed" else None
        until_head = self.abilities.finish is not None
        (output,) = run_model(self.model, RowBatch((2,), segments), {"input_ids": tokens}, until_head)
        return output[:0].sum()

    def forward(self, pack: Pack, per_token: bool = False, embedded: Tensor | None = None) -> Tensor:
        """What `pack.head` gives, or else the summed loss or each label's. `embedded` replaces `embed(pack)`."""
        self._is_filler = pack.sequences == 0
        finish = self.abilities.finish
        argument, values = ("input_ids", pack.tokens) if embedded is None else ("inputs_embeds", embedded[:, 0])
        inputs = values.split(pack.segments.lengths)
        if pack.continuation is not None:
            with keeping_in_step(self, self.model, self._filler_call):
                if pack.sequences:
                    self._continue_rows(pack, argument, inputs)
            return values.new_zeros(())
        outputs: dict[int, Tensor] = {}
        imbalances: list[Tensor] = []
        batches = list(self.batches(pack))
        for numbers, further in batches:
            rows = self._rows(pack, numbers)
            arguments = {argument: rows.join([inputs[number] for number in numbers]), **further}
            outputs |= zip(numbers, run_model(self.model, rows, arguments, until_head=finish is not None), strict=True)
            imbalances += rows.imbalances
        at_labels = torch.cat([outputs[number] for number in range(len(inputs))]).index_select(0, pack.label_places)
        for _ in range(most_calls(self, len(batches), values.device) - len(batches)):
            at_labels = at_labels + self._filler_call()

        if self._routers:
            pack.balance_losses[0] = torch.stack(imbalances).sum() / self._routers
        usual = Predictions.token_losses if per_token else Predictions.summed_loss
        return (pack.head or usual)(self._predictions(at_labels, pack.labels))

    def _predictions(self, at_labels: Tensor, labels: Tensor) -> Predictions:
        finish = self.abilities.finish
        if finish is None:
            return Predictions(at_labels, None, labels, Vocabulary(at_labels.shape[-1]))
        head = self.model.get_output_embeddings()
        hidden = at_labels.to(head.weight.dtype)
        return Predictions(hidden, head.weight, labels, Vocabulary(len(head.weight)), replace(finish, bias=head.bias))

    def _continue_rows(self, pack: Pack, argument: str, inputs: tuple[Tensor, ...]) -> None:
        assert pack.continuation is not None
        for numbers, further in self.batches(pack):
            rows = self._rows(pack, numbers)
            arguments = {
                name: pad_left(rows.split(value)) if rows.fits(value) else value for name, value in further.items()
            }
            pack.continuation(self.model, numbers, arguments | padded_inputs([inputs[n] for n in numbers], argument))
