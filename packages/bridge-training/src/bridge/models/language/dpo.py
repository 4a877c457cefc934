"""Direct preference optimisation (Rafailov et al., 2023) with the sigmoid loss.

Before each batch, the reference model takes the same packs through a forward-only schedule, which
works under any layout. Under LoRA it is the model itself, with its adapters off or as they
started. Otherwise it is a second copy of the source.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.data.encoder import Sequence
from bridge.errors import ConfigError
from bridge.models.language.task import LanguageTask
from bridge.training.task import LOSS, Batch, LossFunction

if TYPE_CHECKING:
    from bridge.models.language.pack import Pack
    from bridge.nn.pieces import Layout
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState


def _log_probs(pack: Pack, losses: Tensor, runtime: Runtime) -> Tensor:
    """[pairs, 2]: of each chosen and rejected reply. In fp64, as the loss is a small difference of these large sums."""
    from bridge.nn.context import summed

    totals = losses.new_zeros(pack.sequences, dtype=torch.float64).index_add(0, pack.label_segments, losses.double())
    return -summed(totals, runtime.groups.cp).view(-1, 2)


@contextmanager
def _with_values(values: dict[nn.Parameter, Tensor]) -> Iterator[None]:
    """Points parameters at other memory, and leaves their own alone: a background save may be reading it."""
    own = {parameter: parameter.data for parameter in values}
    for parameter, other in values.items():
        parameter.data = other
    try:
        yield
    finally:
        for parameter, data in own.items():
            parameter.data = data


class DpoTask(LanguageTask):
    trains_on_pairs = True
    _reference: nn.Module | None = None
    _starting_values: dict[nn.Parameter, Tensor]

    @property
    def _refers_to_adapter(self) -> bool:
        return self.config.dpo.reference == "adapter"

    @property
    def model_copies(self) -> int:
        """With its adapters turned off a model is its own reference, unless some of its weights are trained too."""
        if self.adapters is None:
            return 2
        return 2 if self.adapters.whole_modules and not self._refers_to_adapter else 1

    @cached_property
    def reported(self) -> tuple[str, ...]:
        return (*super().reported, "reward_margin", "reward_accuracy")

    def check_settings(self) -> list[str]:
        if self.config.data.loss_on == "all":
            raise ConfigError("data.loss_on=all would compare prompts as well as replies. DPO takes assistant or last.")
        if self._refers_to_adapter and not (self.config.lora.adapter and self.adapters):
            raise ConfigError("dpo.reference=adapter needs lora.adapter, the adapter to start from.")
        notices = super().check_settings()
        if self.config.lora.adapter and self.config.dpo.reference is None:
            notices.append(
                "DPO's reference is model.source without lora.adapter. "
                "Set dpo.reference=adapter to stay close to that adapter, as TRL does"
            )
        return notices

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"dpo.reference": self.config.dpo.reference or "base"}

    def weight_of(self, sequence: Sequence) -> float:
        return 0.5

    def build_reference(self, runtime: Runtime) -> nn.Module:
        from bridge.assembly.line import assemble

        return assemble(self.spec.without_adapters(), self.config, runtime)[0]

    def build_model(self, runtime: Runtime) -> tuple[nn.Module, Layout]:
        if self.model_copies == 2:
            self._reference = self.build_reference(runtime).requires_grad_(False)
        model, layout = super().build_model(runtime)
        if self._refers_to_adapter:
            self._starting_values = {p: p.detach().clone() for p in model.parameters() if p.requires_grad}
        return model, layout

    def _as_reference(self, model: nn.Module) -> AbstractContextManager[None]:
        from bridge.nn.lora import adapters_disabled

        if self._reference is not None:
            return nullcontext()
        return _with_values(self._starting_values) if self._refers_to_adapter else adapters_disabled(model)

    def before_pass(self, state: GlobalState, batch: Batch) -> None:
        from bridge.training.passes import run_schedule

        def score(packs: Iterator[Pack], model: nn.Module) -> tuple[Tensor, LossFunction]:
            stored = next(packs)
            pack = stored.to(state.runtime.device)

            def keep(losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
                stored.reference_log_probs = _log_probs(pack, losses, state.runtime)
                return losses.sum(), losses.new_zeros((), dtype=torch.int32), {}

            return model(pack, per_token=True), keep

        with self._as_reference(state.model[0]):
            run_schedule(state, self._reference or state.model[0], score, batch, training=False)

    def forward_step(
        self, state: GlobalState, data_iterator: Iterator[Pack], model: nn.Module
    ) -> tuple[Tensor, LossFunction]:
        pack = next(data_iterator).to(state.runtime.device)
        output = model(pack, per_token=True)
        self.report_balance(state, pack)
        return output, partial(self._loss, pack, state.runtime)

    def _margins(self, log_probs: Tensor, reference: Tensor) -> Tensor:
        chosen, rejected = (log_probs - reference).unbind(1)
        return self.config.dpo.beta * (chosen - rejected)

    def _loss(self, pack: Pack, runtime: Runtime, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        assert pack.reference_log_probs is not None
        margins = self._margins(_log_probs(pack, losses, runtime), pack.reference_log_probs)
        sums = {
            LOSS: -F.logsigmoid(margins).sum(),
            "reward_margin": margins.sum(),
            "reward_accuracy": (margins > 0).sum(),
        }
        pairs = losses.new_full((), len(margins))
        report = {name: torch.stack([total.detach().float(), pairs]) for name, total in sums.items()}
        # Context-parallel ranks all see a pair's loss, and Megatron adds up their counts.
        return sums[LOSS].float(), (pairs * (runtime.groups.cp.rank() == 0)).int(), report

    def reference_loss(self, model: Path | None, step: int) -> float | None:
        if model is None or self.config.model.init == "random":
            return None  # a model against itself gives log 2 whatever its weights, which would test nothing
        if self._refers_to_adapter:
            return None  # transformers alone cannot load the reference
        policy, reference = (-self.sequence_losses(folder, self.rows(step)).view(-1, 2) for folder in (model, None))
        return float(-F.logsigmoid(self._margins(policy, reference)).mean())
