"""The frozen model that DPO, KTO and GRPO hold the trained one close to."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from torch import Tensor, nn

if TYPE_CHECKING:
    from bridge.models.language.pack import Pack
    from bridge.models.language.task import LanguageTask
    from bridge.nn.head import Predictions
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState

REFERENCE_LOSSES = "reference_losses"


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


class ReferenceModel:
    """The reference model. Under LoRA it is the model itself, with adapters off or as they started; else a copy."""

    def __init__(self, task: LanguageTask, has_starting_adapter: bool) -> None:
        self._task = task
        self._has_starting_adapter = has_starting_adapter
        self._copy: nn.Module | None = None
        self._starting_values: dict[nn.Parameter, Tensor] = {}

    @property
    def is_a_copy(self) -> bool:
        """Whether it needs weights of its own. Turning adapters off is not enough if other weights are trained too."""
        task = self._task
        if task.adapters is None:
            return True
        if self._has_starting_adapter:
            return False
        return bool(task.spec.trained_sizes.keys() - task.spec.adapter_shapes.keys())

    def build(self, model: nn.Module, runtime: Runtime) -> None:
        """Loads the copy, or remembers the adapter that `model` starts with."""
        if self.is_a_copy:
            self._copy = self._task.build_reference(runtime).requires_grad_(False)
        elif self._has_starting_adapter:
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            self._starting_values = {parameter: parameter.detach().clone() for parameter in trained}

    def _in_place_of(self, model: nn.Module) -> AbstractContextManager[None]:
        """A context within which `model` acts as the reference, if there is no copy."""
        from bridge.nn.lora import adapters_disabled

        if self._copy is not None:
            return nullcontext()
        return _with_values(self._starting_values) if self._has_starting_adapter else adapters_disabled(model)

    def score(self, state: GlobalState, packs: list[Pack], temperature: float = 1.0) -> None:
        """Runs the reference on the packs, and leaves each label's loss in `pack.earlier[REFERENCE_LOSSES]`."""
        from bridge.models.language.forward_only import run_packs

        def keep(pack: Pack, predictions: Predictions) -> None:
            pack.earlier[REFERENCE_LOSSES] = predictions.at_temperature(temperature).token_losses()

        model = state.model[0]
        with self._in_place_of(model):
            run_packs(model if self._copy is None else self._copy, packs, state.runtime, keep)
