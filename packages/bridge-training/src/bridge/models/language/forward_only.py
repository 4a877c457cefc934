"""Passes without gradients, under any layout: for references, teachers, generation and `bridge eval`."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from bridge.models.language.pack import Pack
from bridge.nn.context import summed
from bridge.nn.head import Predictions
from bridge.training.batch import LossFunction
from bridge.training.passes import run_schedule
from bridge.training.runtime.distributed import Runtime


@torch.no_grad()
def run_packs(model: nn.Module, packs: list[Pack], runtime: Runtime, use: Callable[[Pack, Predictions], None]) -> None:
    """Calls `use` with each pack on the device and the model's predictions for it, on the last pipeline stage."""
    if model.training:
        model.eval()

    def forward(stored: Pack) -> Tensor:
        pack = stored.to(runtime.device)

        def head(predictions: Predictions) -> Tensor:
            use(pack, predictions)
            return predictions.hidden.new_zeros(())

        return model(replace(pack, head=head))

    def step(remaining: Iterator[Pack], _: nn.Module) -> tuple[Tensor, LossFunction | None]:
        return forward(next(remaining)), None

    if runtime.groups.pp.size() > 1:
        run_schedule(model, step, packs, runtime, forward_only=True)
        return
    for pack in packs:
        forward(pack)


def sequence_sums(pack: Pack, per_label: Tensor, runtime: Runtime) -> Tensor:
    """Sums a value over each sequence's labels. In fp64, as preference losses are small differences of large sums."""
    zeros = per_label.new_zeros(pack.sequences - pack.shared_prompts, dtype=torch.float64)
    own_sums = zeros.index_add(0, pack.label_segments, per_label.double())
    return summed(own_sums, runtime.groups.cp)
